"""The control plane: what a ticket reaches, that only plain data crosses it, and how it bears many reports."""

import io
import threading
from functools import cache
from typing import get_type_hints

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter
from sqlalchemy import delete, event

from paceline.errors import MissingObjectError
from paceline.formats.checkpoint import CheckpointError
from paceline.plane.interface import ControlPlane, SupersededError
from paceline.plane.records import Damaged, MetricsReport, Printed, ProgressReport
from paceline.spec import JobChanges, parse_job
from paceline.states import ENDED, Outcome
from paceline_control import plane as planes
from paceline_control.plane import StorePlane
from paceline_control.store.models import Metrics
from paceline_control.store.pages import Window
from paceline_worker.devices import Options
from paceline_worker.runtime.forkserver import ForkServer
from paceline_worker.worker import WorkerProcess
from tests.api.acting import FILES, TABLE, WINE, Running, epoch_report, stored
from tests.control.test_secret_key import embedded
from tests.harness.processes import until


@pytest.fixture
def services(tmp_path):
    return embedded(tmp_path / "service")


def submit(services, **more):
    return services.jobs.submit("admin", parse_job(WINE | more)).id


def upload(services, tmp_path, name):
    (path := tmp_path / f"{name}.npz").write_bytes(TABLE)
    with path.open("rb") as file:
        return services.datasets.add("admin", name, {path.name: file}).id


def test_a_ticket_reaches_only_its_own_jobs_objects(services, tmp_path):
    mine, other = (upload(services, tmp_path, name) for name in ("mine", "other"))
    first = submit(services)
    (earlier := Running(services)).checkpoint()
    earlier.claim.end(Outcome.FINISHED)
    (theirs,) = services.checkpoints.all(first)
    their_key = theirs.files["state.pt"]["key"]
    second = submit(services, data={"train": mine, "target": "label"})
    job = Running(services)

    (file,) = job.plane.input(job.ticket, "data.train").files.values()
    for plane in (job.plane, StorePlane(services)):  # the second is another replica
        assert plane.read(job.ticket, "data.train", file["key"], 0, file["size"]) == TABLE
        for key in (their_key, f"datasets/{other}/0", f"jobs/{second}/../{their_key.removeprefix('jobs/')}"):
            for field in (None, "data.train", "code"):
                with pytest.raises(MissingObjectError):
                    plane.read(job.ticket, field, key, 0, 1)
    with pytest.raises(CheckpointError):
        job.report(stored(1, theirs.files, 1))
    with pytest.raises(ValueError, match="no name"):
        job.plane.write(job.ticket, f"../../{first}", 0, io.BytesIO())
    job.report(Damaged(checkpoint=theirs.id, cause="spite"))
    assert [each.id for each in services.checkpoints.all(first)] == [theirs.id]


def test_a_ticket_gets_only_the_secrets_that_its_job_names_and_nothing_once_it_is_lost(services, monkeypatch):
    monkeypatch.setattr(planes, "FENCE_SECONDS", 0)
    monkeypatch.setattr(services.jobs, "_allow_user_code", True)
    for name in ("NAMED", "OTHER"):
        services.secrets.put("admin", name, name.lower())
    job_id = services.jobs.submit("admin", parse_job({"command": "true", "secrets": ["NAMED"]})).id
    (job := Running(services)).checkpoint()
    key = services.checkpoints.all(job_id)[0].files["state.pt"]["key"]
    calls = [
        lambda ticket: job.plane.secrets(ticket),
        lambda ticket: job.plane.read(ticket, None, key, 0, 5),
        lambda ticket: job.plane.rendezvous(ticket),
        lambda ticket: bool(job.plane.write(ticket, "late", 0, io.BytesIO())),
    ]
    assert [call(job.ticket) for call in calls] == [{"NAMED": "named"}, FILES["state.pt"], None, True]
    for call in calls:
        with pytest.raises(SupersededError):
            call(job.ticket._replace(token="guessed"))
    job.claim.end(Outcome.LOST)
    for call in calls:
        with pytest.raises(SupersededError):
            call(job.ticket)


class ThroughJson:
    """Stands between a worker and the plane as a network would, and sends each report twice."""

    def __init__(self, plane):
        self._plane, self.called = plane, set()

    def __getattr__(self, name):
        *parameters, result = get_type_hints(getattr(ControlPlane, name)).values()

        def call(*arguments, **named):
            self.called.add(name)
            sent = list(map(carried, parameters, [*arguments, *named.values()]))
            if name == "report":
                self._plane.report(*sent)
            return carried(result, getattr(self._plane, name)(*sent))

        return call


def carried(kind, value):
    if isinstance(value, bytes) or hasattr(value, "read"):  # these are a request's or a response's body
        return value
    return adapter(kind).validate_json(adapter(kind).dump_json(value))


@cache
def adapter(kind):
    return TypeAdapter(kind)


def test_a_worker_trains_and_resumes_through_nothing_but_json(services):
    plane = ThroughJson(StorePlane(services))
    with ForkServer([]) as server, services:
        worker = WorkerProcess(plane, services.settings, server, Options("w", 1, "cpu"), threading.Event())
        services.broker.consume(worker.info.id, worker.take)
        with worker.running():
            job_id = submit(services, epochs=2)
            for epochs in (None, 3):
                if epochs:
                    services.jobs.resume(job_id, JobChanges(epochs=epochs))
                services.scheduler.wake()
                until(lambda: services.jobs.get(job_id).state in ENDED)
    assert services.jobs.get(job_id).state == "succeeded"
    assert [(row.epoch, row.attempt) for row in metrics_of(services, job_id)] == [(1, 1), (2, 1), (3, 2)]
    assert {"claim", "heartbeat", "report", "read", "write", "end"} <= plane.called


def metrics_of(services, job_id):
    return services.jobs.history(job_id, Metrics.number, Window()).items


def test_a_batch_of_many_epochs_takes_no_more_statements_than_one_of_few(services):
    submit(services)
    job, statements = Running(services), []
    event.listen(services.database.engine, "before_cursor_execute", lambda *_: statements.append(None))

    def cost(epochs):
        statements.clear()
        each = [
            (epoch_report(n, n, 0.1, {"x": n}), Printed(rank=0, lines=["a"]), ProgressReport(step=n)) for n in epochs
        ]
        job.report(*(record for records in each for record in records))
        return len(statements)

    assert cost(range(1, 3)) == cost(range(3, 500))
    assert services.jobs.get(job.ticket.job_id).progress["step"] == 499


def test_however_reports_fall_into_batches_each_step_has_the_last_of_each_value(services):
    job_id, job = submit(services), Running(services)
    values = st.dictionaries(st.sampled_from("abc"), st.integers(0, 9), min_size=1)

    @settings(max_examples=25, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.lists(st.tuples(st.integers(0, 4), values), max_size=5), max_size=4))
    def check(batches):
        with services.database.write() as session:
            session.execute(delete(Metrics))
        before, expected = services.jobs.get(job_id).stored_bytes, {}
        for batch in batches:
            job.report(*(MetricsReport(step=step, values=each) for step, each in batch))
            for step, each in batch:
                expected[step] = expected.get(step, {}) | each
        assert {row.step: row.values for row in metrics_of(services, job_id)} == expected
        # 100 bytes a row, and 10 for each value such as `"a": 1.0, `.
        assert services.jobs.get(job_id).stored_bytes - before == sum(
            100 + 10 * len(each) for each in expected.values()
        )

    check()
