"""What a worker may record about an attempt: its progress, log, metrics, events, artifacts and checkpoints."""

import json
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from operator import itemgetter

from sqlalchemy import delete, func, insert, or_, select, update
from sqlalchemy.orm import Session

from paceline.spec import WorkloadSpec
from paceline.states import State, Stop, reaches
from paceline_control.store import counters
from paceline_control.store.accounts import quotas
from paceline_control.store.accounts.users import find_user
from paceline_control.store.contents import checkpoints, ranking, shards
from paceline_control.store.database import now
from paceline_control.store.models import Attempt, Checkpoint, Dataset, Figure, Job, Json, LogLine, Metrics, new_id
from paceline_control.store.queue import lifecycle

ROW_BYTES = 100
"""What a row costs its owner's quota, beside its text."""


def row_bytes(content: str | Json) -> int:
    return ROW_BYTES + len((content if isinstance(content, str) else json.dumps(content)).encode())


class AttemptWriter:
    """One fenced transaction. All that it stores counts toward the quota of the job's owner."""

    def __init__(self, session: Session, job: Job, attempt: Attempt) -> None:
        self.session, self.job, self.attempt = session, job, attempt

    def event(self, kind: str, message: str, step: int | None = None) -> None:
        lifecycle.add_event(self.session, self.job, kind, message, step)
        self._charge(message)

    def log(self, rank: int, lines: Sequence[str]) -> None:
        if self._may_log:
            shared = {"job_id": self.job.id, "attempt": self.attempt.number, "rank": rank, "time": now(self.session)}
            self.session.execute(insert(LogLine), [shared | {"line": line} for line in lines])
            self._charge(*lines)

    def roll_log(
        self, ranks: Sequence[int], keep: int, drop: int, notice: str | None, lines: Sequence[tuple[int, str]]
    ) -> None:
        """Of these ranks' lines, drop so many before the last `keep`, and add new ones. `notice` marks the gap."""
        if not self._may_log:
            return
        theirs = (LogLine.job_id == self.job.id, LogLine.attempt == self.attempt.number, LogLine.rank.in_(ranks))
        query = select(LogLine.number, LogLine.line).where(*theirs).order_by(LogLine.number.desc())
        if stale := self.session.execute(query.offset(keep).limit(drop)).all():
            first, last = stale[-1].number, stale[0].number
            self.job.stored_bytes -= sum(row_bytes(each.line) for each in stale)
            if notice:
                self.session.execute(update(LogLine).where(LogLine.number == first).values(line=notice))
                self._charge(notice)
            self.session.execute(delete(LogLine).where(*theirs, LogLine.number.between(first + bool(notice), last)))
        elif notice:
            self.log(ranks[0], [notice])
        for rank, group in groupby(lines, key=itemgetter(0)):
            self.log(rank, [line for _, line in group])

    def publish(self, rendezvous: Json) -> None:
        self.attempt.rendezvous = rendezvous

    def resolved(self, spec: WorkloadSpec) -> None:
        lifecycle.set_spec(self.job, spec)

    def contents(self, dataset_id: str, contents: Json) -> None:
        own = (Dataset.id == dataset_id, Dataset.owner == self.job.owner)  # a job's own code can send anything
        self.session.execute(update(Dataset).where(*own).values(contents=contents))

    def pinned(self, pins: Json) -> None:
        self.job.pins = pins

    def started(self, progress: Json, subject: str = "Training") -> None:
        self.progress(progress)
        self.attempt.first_step = step = progress["step"]
        self.attempt.started_at = now(self.session)
        where = f"goes on from the checkpoint at step {step}" if step else "starts at step 0"
        if self.job.kind == "script":  # nobody knows yet whether it will read its checkpoint
            where = f"starts, with its checkpoint from step {step} put back" if step else "starts"
        total = f" of {progress['total_steps']}" if progress.get("total_steps") else ""
        lifecycle.add_event(self.session, self.job, "started", f"{subject} {where}{total}.")

    def progress(self, progress: Json) -> None:
        self.job.progress = progress
        self.attempt.last_step = progress["step"]

    def metrics(self, step: int, values: Json, epoch: int | None = None, seconds: float = 0.0) -> None:
        """Values at a step. They join those that were reported for that step before, and replace their namesakes."""
        this_attempt = (Metrics.job_id == self.job.id, Metrics.attempt == self.attempt.number)
        change = (self.session.scalar(select(func.max(Metrics.change)).where(*this_attempt)) or 0) + 1
        if row := self.session.get(Metrics, (self.job.id, step)):
            self._refund(row.values)
            row.seconds = seconds + (row.seconds if row.attempt == self.attempt.number else 0)
        else:
            self.session.add(row := Metrics(job_id=self.job.id, step=step, number=step + 1, seconds=seconds, values={}))
        row.values, row.attempt, row.change = row.values | values, self.attempt.number, change
        row.epoch = row.epoch if epoch is None else epoch
        self._charge(row.values)
        self.job.metrics = self.job.metrics | values
        ranking.score_at(self.session, self.job, step, values)
        self._pause_at_rung(row.epoch, values)

    def epoch(self, epoch: int, step: int, seconds: float, values: Json) -> None:
        """For a job with one row an epoch. The values also replace those of a part of that epoch."""
        attempt, same = self.attempt.number, or_(Metrics.step == step, Metrics.number == epoch)
        for earlier in self.session.scalars(select(Metrics).where(Metrics.job_id == self.job.id, same)).all():
            if (earlier.step, earlier.values) == (step, values):  # followers are not sent an exact replay again
                attempt = earlier.attempt
            self._refund(earlier.values)
            self.session.delete(earlier)
            self.session.flush()
        key = {"job_id": self.job.id, "step": step, "number": epoch, "change": epoch}
        self.session.add(Metrics(**key, epoch=epoch, attempt=attempt, seconds=seconds, values=values))
        self._charge(values)
        self.job.metrics = values
        self._pause_at_rung(epoch, values)

    def _pause_at_rung(self, epoch: int | None, values: Json) -> None:
        if (rung := self.job.pause_at) and reaches(rung, epoch, values) and self.job.stop is not Stop.CANCEL:
            lifecycle.pause(
                self.session, self.job, f"Pausing after epoch {epoch}, to be compared with the other trials."
            )

    def summary(self, values: Json) -> None:
        self.job.metrics = values

    def figure(self, name: str, step: int, data: Json) -> None:
        if earlier := self.session.get(Figure, (self.job.id, name)):
            self._refund(earlier.data)
        self.session.merge(Figure(job_id=self.job.id, name=name, step=step, data=data, created_at=now(self.session)))
        self._charge(data)

    def commit_checkpoint(self, fields: Json, upload_seconds: float = 0.0) -> None:
        """List a checkpoint whose last byte is stored."""
        owner = {"id": new_id("ckpt"), "job_id": self.job.id, "attempt": self.attempt.number}
        new = Checkpoint(**owner, **fields, created_at=now(self.session))
        ranking.rank(self.session, self.job, new)
        checkpoints.add(self.session, self.job, new)
        self.attempt.checkpointed |= new.details.get("new", True)  # a longer log is no progress
        counters.count(self.session, "checkpoints")
        counters.count(self.session, "checkpoint_bytes", amount=new.size)
        counters.observe(self.session, "checkpoint_upload", upload_seconds)

    def commit_part(self, node: int, serial: int, fields: Json, upload_seconds: float) -> None:
        """Record this worker's part of a checkpoint. The last part lists it."""
        if whole := shards.add(self.session, self.job, node, serial, fields):
            self.commit_checkpoint(whole, upload_seconds)

    def pass_over(self, checkpoint_id: str, cause: str) -> None:
        if damaged := self.session.scalar(select(Checkpoint).where(Checkpoint.id == checkpoint_id)):
            checkpoints.remove(self.session, self.job, [damaged])
            counters.count(self.session, "checkpoints_damaged")
            self.event("checkpoint_damaged", f"Passing over the checkpoint at step {damaged.step}: {cause}.")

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

    def _refund(self, row: Json) -> None:
        # Rows from before migration 0003 were never charged.
        self.job.stored_bytes = max(0, self.job.stored_bytes - row_bytes(row))
