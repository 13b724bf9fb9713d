"""The commands, as a user types them."""

import csv
import gzip
import hashlib
import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.e2e.specs import WINE, digits
from tests.harness.compose import ROOT, NotInstalledError, program
from tests.harness.folders import files_now
from tests.harness.processes import Process, clean_environment, is_alive, until
from tests.harness.scripts import Script
from tests.harness.services import HOOKS, Embedded, paceline

FASHION = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture
def run(service, tmp_path):
    """Runs a command that finds the service through PACELINE_HOME alone."""
    return lambda *words, **options: paceline(*words, environment=service.environment, cwd=tmp_path, **options)


def write(path, spec):
    path.write_text(json.dumps(spec))
    return path


@pytest.mark.thorough
def test_fashion_mnist_as_debian_ships_it_trains_and_predict_gives_the_reported_accuracy(run, client, tmp_path):
    if not FASHION.exists():
        raise NotInstalledError("Fashion-MNIST is not installed: apt-get install dataset-fashion-mnist")
    images, labels = FASHION / "t10k-images-idx3-ubyte.gz", FASHION / "t10k-labels-idx1-ubyte.gz"
    run("upload", images, labels, "--name", "fashion-test")
    data = {"train": f"{FASHION}/train-*", "validation": "fashion-test"}
    spec = write(tmp_path / "job.yaml", {"trainer": "supervised", "data": data})
    changes = ["--set", "epochs=1e-1", "--set", "resources.devices=2"]

    job = json.loads(run("run", spec, *changes, "--out", "model", "--json").stdout)
    assert (job["spec"]["epochs"], job["ranks"]) == (0.1, 2)
    run("predict", "model", images, "--out", "predictions.csv")

    with (tmp_path / "predictions.csv").open() as file:
        predicted = np.array([int(row["prediction"]) for row in csv.DictReader(file)])
    truth = np.frombuffer(gzip.decompress(labels.read_bytes()), np.uint8, offset=8)
    assert (predicted == truth).mean() == pytest.approx(job["metrics"]["val/accuracy"], abs=1e-4)
    assert job["metrics"]["val/accuracy"] > 0.7
    datasets = client.datasets()
    client.dry_run(tmp_path / "job.yaml")
    assert client.datasets() == datasets  # the server has those bytes


def test_the_client_commands_follow_a_job_from_submit_to_download(run, tmp_path):
    script = Script(tmp_path, action="hold", at=30)
    job_id = run("submit", write(tmp_path / "job.json", digits()), "--set", f"name={script.name}").stdout.strip()
    script.await_hold()
    assert job_id in run("workers").stdout
    assert json.loads(run("pause", job_id, "--json").stdout)["state"] == "paused"
    assert "step 31/204" in run("status", job_id).stdout
    listed = json.loads(run("jobs", "--state", "paused", "--json").stdout)  # other tests share the service
    assert (listed[0]["id"], {job["state"] for job in listed}) == (job_id, {"paused"})
    assert json.loads(run("resume", job_id, "--epochs", 2, "--json").stdout)["spec"]["epochs"] == 2
    assert "succeeded" in run("watch", job_id).stdout
    assert [row["epoch"] for row in csv.DictReader(run("metrics", job_id, "--csv").stdout.splitlines())] == ["1", "2"]
    assert "[attempt 2, rank 0] epoch 2" in run("logs", job_id).stdout
    assert "Paused. It will go on from step 31." in run("events", job_id).stdout
    folder = tmp_path / run("download", job_id).stdout.strip()
    assert {path.name for path in folder.iterdir()} == {"model.safetensors", "state.pt", "manifest.json"}
    refused = run("cancel", job_id, check=False)
    assert (refused.returncode, refused.stderr) == (1, "error: the job has already ended: it is succeeded\n")


def test_watch_draws_a_bar_with_the_time_left_and_a_users_text_stays_text(service, run, tmp_path):
    name, text = "[bold]x[/oops] :smile:", "\x1b]0;title\x07 [red]"
    job_id = service.client.submit(WINE | {"name": name})["id"]
    assert name in run("status", job_id).stdout
    job_id = service.client.submit(digits(name=Script(tmp_path, sleep=0.02, action="print", at=0, text=text).name))[
        "id"
    ]
    ours, theirs = pty.openpty()
    environment = service.environment | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen([program("paceline"), "watch", job_id], env=environment, stdout=theirs, stderr=theirs):
        os.close(theirs)
        screen = b""
        with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
            while data := terminal.read(4096):
                screen += data
    for shown in ("━", "rows/s", " left", "val/accuracy"):
        assert shown in screen.decode()
    assert "\ufffd]0;title\ufffd [red]" in run("logs", job_id).stdout


def test_download_refuses_a_file_that_fails_its_hash_and_spares_what_was_there(service, run, tmp_path):
    job_id = service.client.wait(service.client.submit(WINE)["id"])["id"]
    sha256 = service.client.checkpoints(job_id)[-1]["files"]["state.pt"]["sha256"]
    objects = files_now(service.home / "objects" / "jobs" / job_id)
    (stored,) = (path for path, content in objects.items() if hashlib.sha256(content).hexdigest() == sha256)
    stored.write_bytes(stored.read_bytes()[::-1])
    (tmp_path / "model.safetensors").write_text("an earlier download")
    refused = run("download", job_id, "--out", ".", "--force", check=False)
    assert refused.returncode == 1
    assert "state.pt" in refused.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["an earlier download"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (WINE | {"epoch": 3}, 'error: epoch: unknown key; did you mean "epochs"?'),
        (WINE | {"data": {"train": "./nowhere.npz"}}, "error: no file at"),
        (WINE | {"epochs": 30, "optimizer": {"name": "SGD", "lr": 1e12}}, "Failed (diverged)"),
    ],
)
def test_run_exits_with_one_and_a_plain_message_unless_the_job_succeeds(run, tmp_path, spec, message):
    done = run("run", write(tmp_path / "job.yaml", spec), check=False)
    assert done.returncode == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_ctrl_c_on_a_run_with_its_own_service_pauses_the_job_and_leaves_no_process(tmp_path):
    script = Script(tmp_path, action="hold", at=30)
    environment = clean_environment(PACELINE_HOME=tmp_path / "home", PYTHONPATH=HOOKS)
    command = [program("paceline"), "run", write(tmp_path / "job.yaml", digits(name=script.name))]
    process = Process(command, environment, tmp_path / "run.log").start()
    try:
        script.await_hold()
        children = process.descendants()
        assert process.stop(signal.SIGINT) == 130
    finally:
        process.kill()
    until(lambda: not any(map(is_alive, children)), 10)
    assert "paceline resume job-" in process.log.read_text()
    assert list((tmp_path / "home" / "objects").rglob("step-31-*/*/data"))
    assert "no service is running" in paceline("jobs", environment=environment, check=False).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "settings", "message"),
    [
        ("api", {}, "set PACELINE_TOKEN"),
        ("worker", {}, "set PACELINE_URL"),
        ("worker", {"PACELINE_BROKER_URL": "memory://"}, "memory:// is only for `paceline up`"),
        ("worker", {"PACELINE_BROKER_URL": "redis://127.0.0.1:1"}, "run `paceline migrate`"),
        ("migrate", {"PACELINE_LEASE_SECONDS": "soon"}, "PACELINE_LEASE_SECONDS"),
    ],
)
def test_a_server_with_a_wrong_setting_says_which(command, settings, message, tmp_path):
    done = paceline(command, environment=clean_environment(PACELINE_HOME=tmp_path, **settings), check=False)
    assert done.returncode == 1
    assert message in done.stderr


@pytest.mark.slow
def test_a_server_stops_when_a_thread_other_than_its_first_is_handed_the_signal(tmp_path):
    """Linux may choose any thread, and does so for a process that is just being continued. Here it is told which."""
    with Embedded(tmp_path) as service:
        process = psutil.Process(service.process.popen.pid)
        until(lambda: "Ctrl-C" in service.process.log.read_text() and process.status() == psutil.STATUS_SLEEPING)
        os.kill(process.threads()[1].id, signal.SIGTERM)
        assert service.process.popen.wait(30) == 0


def test_help_loads_none_of_the_slow_libraries():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "paceline_cli", "--help"], capture_output=True, text=True, check=True
    )
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"httpx", "pydantic", "yaml"}


def test_the_command_the_api_and_the_worker_load_without_torch():
    modules = "paceline_cli.main, paceline_api.app, paceline_worker.worker"
    code = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT).stdout == "False\n"
