"""The commands for a team, run in this process against a real server."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

from paceline import Client
from paceline.client import ApiError
from paceline.states import Outcome
from paceline_api.app import create_app
from paceline_api.server import listen, serving
from paceline_cli.main import app
from paceline_control.scheduler.rounds import place
from paceline_control.sweeps.driver import advance
from tests.api.acting import TABLE, WINE, Running, on_sqlite, post
from tests.harness.processes import free_port, until

pytestmark = on_sqlite


@pytest.fixture
def run(http):
    def invoke(*words, token="the-token"):
        environment = {"PACELINE_URL": str(http.base_url), "PACELINE_TOKEN": token}
        done = CliRunner().invoke(app, list(map(str, words)), env=environment, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    return invoke


def test_the_administrator_makes_limits_and_disables_a_user(run):
    token = run("users", "create", "ada", "--devices", 2, "--stored-bytes", "5GB").strip()
    assert " ".join(run("whoami", token=token).split()).endswith("ada active 0 of 2 0 0 bytes of 5.0 GB 0")
    limits = json.loads(run("users", "limit", "ada", "--devices", "none", "--priority", 3, "--json"))["limits"]
    assert limits == {"devices": None, "queued_jobs": None, "stored_bytes": 5 * 10**9, "priority": 3}
    with pytest.raises(ApiError, match="only the administrator"):
        run("users", token=token)
    token = run("users", "token", "ada").strip()
    run("users", "disable", "ada")
    assert [line.split()[:2] for line in run("users").splitlines()[1:]] == [["admin", "active"], ["ada", "disabled"]]
    with pytest.raises(ApiError, match="disabled"):
        run("jobs", token=token)
    run("users", "enable", "ada")
    assert run("jobs", "--json", token=token) == "[]\n"


def test_sweeps_are_listed_by_filters_with_why_they_wait(run, http, backend):
    sweep = {"name": "rates", "tags": ["grid"], "sweep": {"parameters": {"seed": [1]}}}
    http.post("/v1/sweeps", json=WINE | sweep).raise_for_status()
    advance(backend.database, backend.jobs)
    place(backend.database)
    (job, *_) = json.loads(run("jobs", "--search", "RATES-", "--json"))
    listed = " ".join(run("sweeps", "--search", "rat", "--tag", "grid", "--state", "queued").split())
    assert f"rates admin queued {job['reason'][:10]}" in listed
    assert run("sweeps", "--state", "running", "--json") == "[]\n"


def test_a_local_file_becomes_the_senders_own_dataset_even_if_the_administrator_sees_its_bytes(run, tmp_path):
    (tmp_path / "table.npz").write_bytes(TABLE)
    (spec := tmp_path / "job.json").write_text(json.dumps(WINE | {"data": {"train": "./table.npz"}}))
    token = run("users", "create", "ada").strip()
    for each in (token, token, "the-token"):
        run("submit", spec, "--dry-run", token=each)
    first, second = json.loads(run("datasets", "--json"))
    assert (first["owner"], second["owner"]) == ("admin", "ada")
    run("delete", second["id"], token=token)
    assert [line.split()[0] for line in run("datasets").splitlines()] == ["id", first["id"]]


def test_following_the_logs_prints_each_line_once_and_as_text_until_the_job_pauses(run, http, backend):
    job_id, job = post(http), Running(backend)
    job.log(0, ["before\u2028"])
    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(run, "logs", job_id, "--follow")
        until(lambda: "paceline_open_streams 1.0" in http.get("/metrics").text, 20)
        job.log(1, ["\x1b[2Jafter"])
        http.post(f"/v1/jobs/{job_id}/pause")
        job.claim.end(Outcome.STOPPED)
        assert following.result() == "[attempt 1, rank 0] before\u2028\n[attempt 1, rank 1] \ufffd[2Jafter\n"


def test_the_clients_stream_goes_on_through_a_restart_of_the_api(http, backend):
    job_id, job, port = post(http), Running(backend), free_port()
    lines = []
    with Client(f"127.0.0.1:{port}", "the-token") as client:
        events = client.stream(job_id, "log")
        for line in ("one", "two"):
            job.log(0, [line])
            with listen("127.0.0.1", port)[0] as listener, serving(create_app(backend, "the-token"), listener):
                lines.append(next(events)[1]["line"])
        events.close()
    assert lines == ["one", "two"]


def test_tensorboard_reads_the_export_and_a_second_export_replaces_the_first(run, http, backend, tmp_path):
    job_id, job = post(http), Running(backend)
    job.epoch(1, 10, 2.0, {"train/loss": 0.5, "val/r2": None})
    run("metrics", job_id, "--tensorboard", tmp_path / "runs")
    (first,) = (tmp_path / "runs").iterdir()
    first.rename(first.with_name(first.name.replace("tfevents.", "tfevents.0")))  # as if written at another time
    job.epoch(2, 20, 3.0, {"train/loss": 0.25, "val/r2": -1.5})
    run("metrics", job_id, "--tensorboard", tmp_path / "runs")

    read = EventAccumulator(str(tmp_path / "runs")).Reload()
    assert read.Tags()["scalars"] == ["train/loss", "val/r2"]
    losses, (gap, last) = read.Scalars("train/loss"), read.Scalars("val/r2")
    assert [(each.step, each.value) for each in losses] == [(10, 0.5), (20, 0.25)]
    assert (math.isnan(gap.value), last.value, last.wall_time - gap.wall_time) == (True, -1.5, pytest.approx(3.0))


def test_a_team_shares_tags_checks_and_clones_from_the_terminal(run, http, tmp_path):
    ada, bob = (run("users", "create", name).strip() for name in ("ada", "bob"))
    run("projects", "create", "team", token=ada)
    assert run("projects", "add", "team", "bob", token=ada).split()[-4:] == ["team", "ada", "ada,", "bob"]
    (tmp_path / "table.npz").write_bytes(TABLE)
    (spec := tmp_path / "job.json").write_text(json.dumps(WINE | {"data": "./table.npz", "project": "team"}))
    job_id = run("submit", spec, "--set", "tags=[a, b]", token=ada).strip()
    assert json.loads(run("edit", job_id, "--tag", "c", "--untag", "a", "--json", token=ada))["tags"] == ["b", "c"]

    spec.with_suffix(".yaml").write_text(run("spec", job_id, token=bob))
    clone = run("submit", spec.with_suffix(".yaml"), token=bob).strip()
    listed = run("jobs", "--project", "team", "--tag", "c", token=ada)
    assert [line.split()[0] for line in listed.splitlines()] == ["id", clone, job_id]
    (dataset,) = json.loads(run("datasets", "--json", token=bob))
    for each in (job_id, dataset["id"]):
        run("edit", each, "--private", token=ada)
    assert (job_id in run("jobs", token=bob), run("datasets", "--json", token=bob)) == (False, "[]\n")

    with pytest.raises(AssertionError, match="no worker offers a device"):
        run("check", spec, token=ada)
    run("channels", "create", "chat", "json://127.0.0.1:9/first")
    run("channels", "set", "chat", "json://127.0.0.1:9/hook")
    assert run("channels", token=bob).split() == ["name", "chat"]
    run("channels", "delete", "chat")
    run("projects", "remove", "team", "bob", token=bob)
    assert (run("projects", "--json", token=bob), run("channels", "--json")) == ("[]\n", "[]\n")
