"""Applies what a worker reports of an attempt: its progress, log, metrics, events, artifacts and checkpoints."""

from collections.abc import Sequence
from functools import cached_property

from sqlalchemy import delete, insert, select, update
from sqlalchemy.orm import Session

from paceline.plane import records
from paceline.plane.records import MAX_TRACKER_RUNS, READY, Record, row_bytes
from paceline.spec.decisions import joined, laid_over
from paceline.states import State, Stop, reaches
from paceline_control.scheduler.platforms import platform_of
from paceline_control.store import counters, system
from paceline_control.store.accounts import quotas
from paceline_control.store.accounts.users import find_user
from paceline_control.store.contents import checkpoints, compiled_steps, ranking, shards
from paceline_control.store.database import now
from paceline_control.store.models import (
    Allocation,
    Attempt,
    Checkpoint,
    Dataset,
    Figure,
    Input,
    Job,
    Json,
    LogLine,
    Worker,
    new_id,
)
from paceline_control.store.queue import lifecycle, metrics
from paceline_control.store.registry import lineage


def note_preparing(job: Job, work: records.Preparing) -> None:
    is_done = work.done_bytes >= work.total_bytes
    job.progress = job.progress | {"preparing": None if is_done else work.model_dump(exclude={"type"})}


class AttemptWriter:
    """One fenced transaction. All that it stores without a bound counts toward the quota of the job's owner."""

    def __init__(self, session: Session, job: Job, attempt: Attempt, allocation: Allocation) -> None:
        self.session, self.job, self.attempt, self.allocation = session, job, attempt, allocation
        self._metrics: list[records.MetricsReport] = []
        self._lines: list[tuple[int, str]] = []
        self._samples: list[records.SystemSample] = []

    def apply(self, batch: Sequence[Record]) -> None:
        """In their order. The metrics and the lines between two other records take one statement each."""
        for record in batch:
            match record:
                case records.MetricsReport():
                    self._metrics.append(record)
                case records.Printed():
                    self._lines += [(record.rank, line) for line in record.lines]
                case records.SystemSample():
                    self._samples.append(record)
                case records.ProgressReport():
                    self._progress(record)
                case _:
                    self._flush()
                    self._apply(record)
        self._flush()
        if self._samples:
            system.add_to_job(self.session, self.job, self.allocation, self._samples)

    def _apply(self, record: Record) -> None:
        job, attempt = self.job, self.attempt
        match record:
            case records.Started():
                self._started(record)
            case records.EventReport():
                self._event(record.kind, record.message, record.step)
            case records.LogCut() if self._may_log:
                self._cut_log(record)
            case records.SummaryReport():
                job.metrics = record.values
            case records.ArtifactReport():
                self._figure(record)
            case records.DecisionsReport():
                decided = record.model_dump(mode="json")["decided"]
                job.spec, job.decided = laid_over(job.spec, record.decided), joined(job.decided, decided)
                job.accelerator = job.spec["resources"]["accelerator"]
                self._charge(decided)
            case records.Preparing():
                note_preparing(job, record)
            case records.Meeting():
                known = attempt.rendezvous or {}
                attempt.rendezvous = known | (record.rendezvous or {READY: [*known.get(READY, []), record.node]})
            case records.Pinned():
                job.pins = record.pins
            case records.Found():
                read = select(Input.dataset_id).where(Input.job_id == job.id, Input.field == record.field)
                own = (Dataset.id.in_(read), Dataset.owner == job.owner)  # a job's own code can send anything
                self.session.execute(update(Dataset).where(*own).values(contents=record.contents))
            case records.StoredShard():
                if whole := shards.add(self.session, job, record):
                    self._list_checkpoint(whole, record.upload_seconds)
            case records.StoredStep():
                worker = self.session.get_one(Worker, self.allocation.worker_id)
                compiled_steps.add(self.session, job, worker, platform_of(worker, self.allocation.devices), record)
            case records.TrackerRun() if (run := record.model_dump(exclude={"type"})) not in job.tracker_runs:
                job.tracker_runs = [*job.tracker_runs, run][-MAX_TRACKER_RUNS:]
            case records.Damaged():
                self._pass_over(record)

    def _flush(self) -> None:
        reports, lines, self._metrics, self._lines = self._metrics, self._lines, [], []
        if lines and self._may_log:
            shared = {"job_id": self.job.id, "attempt": self.attempt.number, "time": now(self.session)}
            self.session.execute(insert(LogLine), [shared | {"rank": rank, "line": line} for rank, line in lines])
            self._charge(*(line for _, line in lines))
        if reports:
            rows = metrics.write(self.session, self.job, reports)
            ranking.score(self.session, self.job, {row["step"]: row["values"] for row in rows})
            for report, row in zip(reports, rows, strict=True):
                self._pause_at_rung(row["epoch"], report.values)

    def _event(self, kind: str, message: str, step: int | None = None) -> None:
        lifecycle.add_event(self.session, self.job, kind, message, step)
        self._charge(message)

    def _cut_log(self, cut: records.LogCut) -> None:
        theirs = (LogLine.job_id == self.job.id, LogLine.attempt == self.attempt.number, LogLine.rank.in_(cut.ranks))
        query = select(LogLine.number, LogLine.line).where(*theirs).order_by(LogLine.number.desc())
        if stale := self.session.execute(query.offset(cut.keep).limit(cut.drop)).all():
            first, last = stale[-1].number, stale[0].number
            self.job.stored_bytes -= sum(row_bytes(each.line) for each in stale)
            if cut.notice:
                self.session.execute(update(LogLine).where(LogLine.number == first).values(line=cut.notice))
                self._charge(cut.notice)
            self.session.execute(delete(LogLine).where(*theirs, LogLine.number.between(first + bool(cut.notice), last)))
        elif cut.notice:
            self._lines.append((cut.ranks[0], cut.notice))

    def _started(self, started: records.Started) -> None:
        self._progress(progress := started.progress)
        self.attempt.first_step = step = progress.step
        self.attempt.started_at = now(self.session)
        where = f"goes on from the checkpoint at step {step}" if step else "starts at step 0"
        if self.job.kind == "script":  # nobody knows yet whether it will read its checkpoint
            where = f"starts, with its checkpoint from step {step} put back" if step else "starts"
        total = f" of {progress.total_steps}" if progress.total_steps else ""
        lifecycle.add_event(self.session, self.job, "started", f"{started.subject} {where}{total}.")

    def _progress(self, progress: records.ProgressReport) -> None:
        self.job.progress = progress.model_dump(exclude={"type"})
        self.attempt.last_step = progress.step

    def _pause_at_rung(self, epoch: int | None, values: Json) -> None:
        if (rung := self.job.pause_at) and reaches(rung, epoch, values) and self.job.stop is not Stop.CANCEL:
            lifecycle.pause(
                self.session, self.job, f"Pausing after epoch {epoch}, to be compared with the other trials."
            )

    def _figure(self, artifact: records.ArtifactReport) -> None:
        if earlier := self.session.get(Figure, (self.job.id, artifact.name)):
            self.job.stored_bytes = max(0, self.job.stored_bytes - row_bytes(earlier.data))
        figure = Figure(job_id=self.job.id, name=artifact.name, step=artifact.step, data=artifact.data)
        figure.created_at = now(self.session)
        self.session.merge(figure)
        self._charge(artifact.data)

    def _list_checkpoint(self, fields: Json, upload_seconds: float) -> None:
        owner = {"id": new_id("ckpt"), "job_id": self.job.id, "attempt": self.attempt.number}
        new = Checkpoint(**owner, **fields, created_at=now(self.session))
        new.lineage = lineage.for_next_checkpoint(self.session, self.job)
        ranking.rank(self.session, self.job, new)
        checkpoints.add(self.session, self.job, new)
        self.attempt.checkpointed |= new.details.get("new", True)  # a longer log is no progress
        counters.count(self.session, "checkpoints")
        counters.count(self.session, "checkpoint_bytes", amount=new.size)
        counters.observe(self.session, "checkpoint_upload", upload_seconds)

    def _pass_over(self, fault: records.Damaged) -> None:
        named = select(Checkpoint).where(Checkpoint.id == fault.checkpoint, Checkpoint.job_id == self.job.id)
        if damaged := self.session.scalar(named):
            checkpoints.remove(self.session, self.job, [damaged])
            counters.count(self.session, "checkpoints_damaged")
            self._event("checkpoint_damaged", f"Passing over the checkpoint at step {damaged.step}: {fault.cause}.")

    def pause_if_over_quota(self) -> bool:
        """Say whether the job's owner is out of room. A job that has taken its last step is left to finish."""
        fault, job = self._over_quota(), self.job
        if fault and job.state is State.RUNNING and job.progress.get("step", 0) != job.progress.get("total_steps"):
            advice = "Delete jobs or datasets, and resume it."
            lifecycle.ask_to_stop(self.session, job, Stop.PAUSE, f"Pausing, as {fault}. {advice}")
        return bool(fault)

    def _over_quota(self) -> str | None:
        return quotas.out_of_room(self.session, find_user(self.session, self.job.owner))

    @cached_property
    def _may_log(self) -> bool:
        return not self._over_quota()

    def _charge(self, *rows: str | Json) -> None:
        self.job.stored_bytes += sum(map(row_bytes, rows))
