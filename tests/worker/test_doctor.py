"""`paceline doctor` and the device probe, with real servers, and with faults that the tests set up."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import obstore
import psutil
import pytest
import torch

from paceline.errors import PacelineError
from paceline.settings import Settings
from paceline_cli import server_checks
from paceline_control.store.database import Database
from paceline_migrations import upgrade
from paceline_worker.doctor import devices, host
from paceline_worker.doctor.checks import Check, as_completed, run_checks
from paceline_worker.runtime.probe import diagnose, probe
from tests.harness.compose import s3_store
from tests.harness.processes import clean_environment, free_port, is_alive, until
from tests.harness.services import paceline

FAKE_CUDA = Path(__file__).with_name("fake_cuda")
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040)."
NO_DRIVER = "Found no NVIDIA driver on your system."
ECC = "CUDA error: uncorrectable ECC error encountered\nCUDA kernel errors might be asynchronously reported"


def doctor(*options, **settings):
    """The exit status, and each check's status and message."""
    done = paceline("doctor", "--json", *options, environment=clean_environment(**settings), check=False)
    for secret in ("PACELINE_TOKEN", "AWS_SECRET_ACCESS_KEY"):
        assert settings.get(secret, "\0") not in done.stdout + done.stderr
    return done.returncode, {each["check"]: (each["status"], each["message"]) for each in json.loads(done.stdout)}


def failure_of(name, monkeypatch, **settings):
    for variable, value in settings.items():
        monkeypatch.setenv(variable, value)
    (check,) = [check for check in server_checks.checks(Settings.load()) if check.name == name]
    with pytest.raises(PacelineError) as failure:
        check.run()
    return str(failure.value)


def test_a_fresh_machine_with_no_gpu_and_no_compiler_passes_and_is_left_as_it_was(tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    environment = clean_environment(PACELINE_HOME=tmp_path / "home", PATH=tmp_path, CUDA_VISIBLE_DEVICES="")
    lines = paceline("doctor", environment=environment).stdout.splitlines()
    statuses = {line[9:22].strip(): line.split()[0] for line in lines}
    assert statuses.pop("/dev/shm") in ("ok", "warning")
    assert statuses == dict.fromkeys(["torch", "driver", "cpu", "collective", "disk", "limits"], "ok") | {
        "C++ compiler": "warning"
    }
    assert any("C++ compiler" in line and "Install g++" in line for line in lines)
    assert not list(tmp_path.iterdir())


@pytest.mark.thorough
def test_a_clusters_services_pass_beside_one_bad_gpu_and_no_object_is_left(compose, tmp_path):
    compose.server("redis")
    settings = compose.settings("worker") | compose.new_storage() | {"PACELINE_DATABASE_URL": compose.new_database()}
    upgrade(database := Database(settings["PACELINE_DATABASE_URL"]))
    database.engine.dispose()
    settings |= {"PACELINE_HOME": tmp_path, "PYTHONPATH": FAKE_CUDA, "FAKE_GPUS": json.dumps([None, ECC])}
    status, found = doctor(**settings)

    assert status == 1
    assert [name for name, (status, _) in found.items() if status == "failed" and name != "/dev/shm"] == ["cuda:1"]
    assert {"cuda:0", "collective", "C compiler", "database", "broker", "object store"} < found.keys()
    assert "nvidia-smi --gpu-reset" in found["cuda:1"][1]
    assert obstore.list(s3_store(settings)).collect() == []


@pytest.mark.slow
def test_each_fault_of_a_broken_machine_is_named_with_its_remedy(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 550.54.14\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    (tmp_path / "file").touch()
    status, found = doctor(
        PATH=tmp_path,
        PYTHONPATH=FAKE_CUDA,
        FAKE_GPUS="[null]",
        FAKE_CUDA_ERROR=OLD_DRIVER,
        GLOO_SOCKET_IFNAME="nowhere0",
        CXX="/bin/false",
        PACELINE_HOME=tmp_path / "file" / "home",
        PACELINE_URL=f"http://127.0.0.1:{free_port()}",
        PACELINE_TOKEN="a-long-secret",
    )
    failed = {name: message for name, (status, message) in found.items() if status == "failed"}
    expected = {
        "driver": ("CUDA 13.0", "driver 580 or later", "550.54.14"),
        "collective": ("nowhere0", "GLOO_SOCKET_IFNAME"),
        "disk": ("cannot be written", "PACELINE_HOME"),
        "C++ compiler": ("/bin/false", "CXX"),
        "API": ("no answer", "PACELINE_URL"),
    }
    assert (status, failed.keys()) == (1, expected.keys())
    assert [word for name, words in expected.items() for word in words if word not in failed[name]] == []


@pytest.mark.parametrize(
    ("cuda", "driver", "error", "required", "status"),
    [
        ("13.0", None, NO_DRIVER, False, "ok"),
        ("13.0", None, NO_DRIVER, True, "failed"),
        ("13.0", "550.54.14", OLD_DRIVER, False, "failed"),
        (None, "580.65.06", "Torch not compiled with CUDA enabled", False, "warning"),
    ],
)
def test_having_no_usable_gpu_is_a_failure_only_if_one_is_asked_for_or_is_there_for_this_torch(
    cuda, driver, error, required, status, monkeypatch
):
    def init():
        raise RuntimeError(error)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(devices, "_driver_version", lambda: driver)
    finding, gpus = devices._check_driver(required)
    assert (finding.status, gpus) == (status, 0)


def test_a_check_that_hangs_or_crashes_fails_alone_and_leaves_no_process(tmp_path):
    def hang():
        (tmp_path / "pid").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        (tmp_path / "started").touch()
        time.sleep(600)

    def crash():
        os.kill(os.getpid(), signal.SIGKILL)

    checks = [Check("crashes", crash, "Reinstall.", required=False), Check("fine", lambda: "Yes.", "")]
    assert list(run_checks(checks)) == [
        ("crashes", "warning", "The check's process crashed. Reinstall."),
        ("fine", "ok", "Yes."),
    ]
    (hung,) = run_checks([Check("hangs", lambda: time.sleep(600), "Reboot.")], seconds=0.1)
    assert hung == ("hangs", "failed", "The check did not end within 0.1 s. Reboot.")
    with closing(as_completed([hang, lambda: until((tmp_path / "started").exists)])) as results:
        assert next(results) == (1, True)
        sleeper = psutil.Process(int((tmp_path / "pid").read_text()))
    until(lambda: not is_alive(sleeper), 20)


@pytest.mark.parametrize(("gpus", "status"), [(1, "warning"), (2, "failed")])
def test_too_little_shared_memory_matters_only_between_gpus(gpus, status, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "MIN_FREE_BYTES", 10**18)
    shared, disk = run_checks(host.checks(tmp_path, gpus)[:2])
    assert (shared.status, disk.status) == (status, "failed")
    assert "--shm-size" in shared.message


def test_a_database_with_no_schema_is_told_from_one_that_refuses_the_password(compose, monkeypatch):
    url = compose.new_database()
    assert "run `paceline migrate`" in failure_of("database", monkeypatch, PACELINE_DATABASE_URL=url)
    url = url.replace(compose.secrets["POSTGRES_PASSWORD"], "hunter2")
    assert "password authentication failed" in failure_of("database", monkeypatch, PACELINE_DATABASE_URL=url)


def test_a_broker_and_an_object_store_with_wrong_secrets_fail(compose, monkeypatch):
    compose.server("redis")
    url = compose.settings("worker")["PACELINE_BROKER_URL"].replace(compose.secrets["REDIS_PASSWORD"], "hunter2")
    assert "password" in failure_of("broker", monkeypatch, PACELINE_BROKER_URL=url)
    storage = compose.new_storage() | {"AWS_SECRET_ACCESS_KEY": "hunter2"}
    assert "hunter2" not in failure_of("object store", monkeypatch, **storage)


@pytest.mark.parametrize(
    ("name", "variable", "url"),
    [
        ("broker", "PACELINE_BROKER_URL", "redis://:hunter/two@127.0.0.1:{port}"),
        ("API", "PACELINE_URL", "http://ada:hunter@127.0.0.1:{port}"),
        ("API", "PACELINE_URL", "ada:hunter@127.0.0.1:{port}"),
    ],
)
def test_no_piece_of_a_password_is_shown_even_if_the_url_is_malformed(name, variable, url, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        message = failure_of(name, monkeypatch, **{variable: url.format(port=closed.getsockname()[1])})
    assert "***" in message
    assert "hunter" not in message


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (OLD_DRIVER, "too old for this torch, which is built for CUDA 13.0. Install driver 580 or later"),
        (NO_DRIVER, "No NVIDIA driver is loaded. Install driver 580 or later"),
        ("CUDA error: no kernel image is available for execution on the device", "CUDA 12.6 covers"),
        (ECC, "--gpu-reset"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "exclusive compute mode"),
        ("CUDA error: unspecified launch failure", "fallen off the bus"),
        ("No CUDA GPUs are available", "CUDA_VISIBLE_DEVICES"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "no free memory"),
        ("something {new}\nwith a second line", "RuntimeError: something {new}."),
    ],
)
def test_each_of_cudas_errors_gets_its_own_remedy_on_one_line(error, advice, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    (line,) = diagnose(RuntimeError(error)).splitlines()
    assert advice in line


def test_the_probe_notices_one_wrong_number(monkeypatch):
    def flip(tensor):
        tensor[3, 5] += 1
        return tensor

    assert probe("cpu") is None
    monkeypatch.setattr(torch.Tensor, "cpu", flip)
    assert "wrong matrix product" in probe("cpu")


def test_the_probe_exits_with_one_and_one_line_for_a_gpu_that_is_not_there():
    command = [sys.executable, "-m", "paceline_worker.runtime.probe", "cuda:99"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, len(done.stdout.splitlines())) == (1, 1)


@pytest.mark.gpu
def test_a_machine_with_working_gpus_passes(tmp_path):
    status, found = doctor("--accelerator", "cuda", PACELINE_HOME=tmp_path)
    assert (status, found["cuda:0"][0]) == (0, "ok")
    assert ("NCCL" in found["collective"][1]) == (torch.cuda.device_count() > 1)
