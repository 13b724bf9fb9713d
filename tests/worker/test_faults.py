"""The worker's side of faults that cannot be had for real here: a failing GPU, its driver, and a broken ending."""

import json
import os
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from sqlalchemy import event

from paceline.errors import PacelineError
from paceline.plane.interface import WorkerInfo
from paceline.settings import Settings
from paceline.spec import parse_job
from paceline.states import Outcome, State
from paceline_control.plane import StorePlane
from paceline_control.scheduler.rounds import place
from paceline_control.services import Services
from paceline_migrations import upgrade
from paceline_worker.attempt.supervisor import Supervisor
from paceline_worker.devices import Options, describe_worker
from paceline_worker.health import DeviceHealth
from paceline_worker.messages import CheckpointReport, Ended, EventReport, MetricsReport, decode
from paceline_worker.runtime.forkserver import ForkServer
from paceline_worker.status import ExitStatus

OLD_DRIVER = """
import os, torch
def name(index):
    {}
torch.cuda.device_count, torch.cuda.get_device_name = lambda: 2, name
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("behaviour", "cause"),
    [
        (
            'raise RuntimeError("The NVIDIA driver on your system is too old.")',
            "driver is too old",
        ),
        ("os.kill(os.getpid(), 9)", "CUDA crashed"),
    ],
)
def test_a_broken_driver_costs_a_worker_only_its_gpus(behaviour, cause, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(OLD_DRIVER.format(behaviour))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with ForkServer([]) as server:
        hardware = server.hardware()
    assert [describe_worker(Options(accelerator=each), hardware, 15).accelerator for each in ("cpu", "auto")] == [
        "cpu"
    ] * 2
    with pytest.raises(PacelineError, match=cause):
        describe_worker(Options(accelerator="cuda"), hardware, 15)


@pytest.mark.parametrize(("accelerator", "outcome"), [("cuda", Outcome.DEVICE_FAULT), ("cpu", Outcome.FAILED)])
def test_an_error_that_a_job_could_cause_is_the_devices_only_if_the_device_fails_its_test(accelerator, outcome):
    published, text = [], "AcceleratorError: CUDA error: unspecified launch failure"
    health = DeviceHealth(accelerator, os.environ | {"CUDA_VISIBLE_DEVICES": ""}, 60, published.append)
    ended = Ended(outcome="failed", error_kind="internal", message=text)
    assert health.review(ExitStatus(Outcome.FAILED, text, "internal"), {1: ended}).outcome is outcome
    assert [list(each) for each in published] == ([[1]] if accelerator == "cuda" else [])


def test_a_job_ends_though_its_worker_breaks_and_the_database_refuses_the_first_account(database_url, tmp_path):
    cluster = Services(Settings(home=tmp_path, database_url=database_url), timers=False)
    upgrade(cluster.database)
    cluster.workers.register(offer := WorkerInfo("w-1", "w", "cpu", 1, "p", 1, 60))
    job = cluster.jobs.submit("admin", parse_job({"trainer": "supervised", "data": "builtin:wine"}))
    (delivery,) = place(cluster.database)

    @event.listens_for(cluster.database.engine, "before_cursor_execute")
    def refuse(_connection, _cursor, _statement, parameters, *_):
        if "AttributeError" in str(parameters):
            raise ValueError("not storable")

    broken = SimpleNamespace(plane=StorePlane(cluster), info=offer)
    (thread := threading.Thread(target=Supervisor(broken, *delivery[1:]).run, args=[False], daemon=True)).start()
    thread.join(60)

    job = cluster.jobs.get(job.id)
    assert (job.state, job.error["kind"]) == (State.FAILED, "internal")
    assert "could not record" in job.error["message"]
    assert [each.allocations for each in cluster.workers.listed()] == [[]]
    cluster.database.engine.dispose()


@given(st.text(st.characters() | st.characters(categories=["Cs"]) | st.just("\0")), st.floats())
def test_any_text_and_number_cross_the_pipe_in_a_form_that_a_database_stores(text, number):
    for message in (EventReport(kind="note", message=text), MetricsReport(step=1, values={text: number})):
        arrived = decode(message.model_dump_json().encode())
        assert arrived == message
        json.dumps(arrived.model_dump(), allow_nan=False, ensure_ascii=False).encode()
    arrived = EventReport(kind="note", message=text).message
    assert "\0" not in arrived
    assert arrived == text or not text.isprintable()


@pytest.mark.parametrize("name", ["../x", "/etc/passwd", "a//b", "a/./b", "a/", "", "a\\b", "a\nb", "x" * 801])
def test_a_checkpoints_files_have_plain_relative_names(name):
    file = {"size": 0, "sha256": ""}
    assert CheckpointReport(folder="1", step=1, files={"a b/größe.bin": file})
    with pytest.raises(ValidationError):
        CheckpointReport(folder="1", step=1, files={name: file})
