"""What a worker sends for a job that reports faster than the service takes it."""

import threading
import time
from contextlib import closing
from types import SimpleNamespace

from paceline.formats.checkpoint import list_files
from paceline.plane.interface import Ticket
from paceline.plane.records import ArtifactReport, MetricsReport, ProgressReport, Started, StoredShard
from paceline_worker.attempt.outbox import Outbox
from paceline_worker.messages import CheckpointReport
from tests.harness.processes import until


class SlowPlane:
    seconds = 0

    def __init__(self):
        self.may_answer, self.was_asked, self.records, self.objects = threading.Event(), threading.Event(), [], []

    def report(self, ticket, batch, records):
        self.was_asked.set()
        self.may_answer.wait()
        self.records += records
        return False

    def write(self, ticket, save, number, file):
        self.objects.append(file.read())
        return f"{save}/{number}"

    def pace(self):
        return self.seconds

    def sent(self, kind):
        return [each for each in self.records if isinstance(each, kind)]


def test_every_metric_arrives_but_only_the_newest_progress_artifacts_and_checkpoints(tmp_path):
    plane, alone = SlowPlane(), SimpleNamespace(room=None, node=0, nodes=1)
    with closing(Outbox(plane, Ticket.new("w", "job", 1), 2, alone)) as outbox:
        outbox.event("note", "This holds the line.")
        plane.was_asked.wait()
        for step in range(1, 201):
            outbox.record(MetricsReport(step=step, values={"loss": 1}))
            outbox.record(ProgressReport(step=step))
            outbox.record(ArtifactReport(name="curves", step=step, data={}))
            (folder := tmp_path / str(step)).mkdir()
            (folder / "weights").write_text(str(step))
            (folder / "code").write_text("the same")
            outbox.checkpoint(CheckpointReport(folder=folder, files=list_files(folder), step=step), tmp_path)
        plane.may_answer.set()
        assert outbox.flush(60)
    assert outbox.error is None
    assert [each.step for each in plane.sent(MetricsReport)] == list(range(1, 201))
    for kind in (ProgressReport, ArtifactReport):
        assert [each.step for each in plane.sent(kind)][1:] in ([], [200])
        assert plane.sent(kind)[-1].step == 200
    assert [each.fields["step"] for each in plane.sent(StoredShard)][-2:] == [199, 200]
    assert len(plane.sent(StoredShard)) <= 3
    assert plane.objects.count(b"the same") == 1
    assert not list(tmp_path.iterdir())


def test_a_busy_service_is_sent_fewer_batches_but_hears_at_once_of_a_start_and_of_the_end():
    plane, alone = SlowPlane(), SimpleNamespace(room=None, node=0, nodes=1)
    plane.seconds = 3600
    plane.may_answer.set()
    with closing(Outbox(plane, Ticket.new("w", "job", 1), 2, alone)) as outbox:
        outbox.record(MetricsReport(step=0, values={}))
        until(lambda: plane.records)
        outbox.record(MetricsReport(step=1, values={}))
        time.sleep(0.4)
        assert len(plane.records) == 1
        outbox.record(Started(progress={"step": 1}))
        until(lambda: len(plane.records) == 3)
        outbox.record(MetricsReport(step=2, values={}))
        assert (outbox.flush(60), len(plane.records)) == (True, 4)
