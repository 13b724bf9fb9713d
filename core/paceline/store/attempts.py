"""What a worker reads and writes for an attempt. Every write is fenced by the worker's share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from sqlalchemy import insert, or_, select, update
from sqlalchemy.orm import Session

from paceline.errors import NotFoundError
from paceline.spec import JobSpec, validate
from paceline.store import checkpoints, garbage, lifecycle, quotas, tallies
from paceline.store.database import Database, now
from paceline.store.models import (
    Attempt,
    Checkpoint,
    Dataset,
    Epoch,
    Figure,
    Job,
    Json,
    LogLine,
    Share,
    WarmStart,
    new_id,
)
from paceline.store.states import Outcome, State, Stop
from paceline.store.users import find_user


class SupersededError(Exception):
    """The worker's share of this attempt is gone, and so it may change nothing."""


@dataclass(frozen=True)
class Assignment:
    """All that a worker needs in order to run its share."""

    spec: JobSpec
    ranks: int
    first_rank: int
    devices: list[int]
    threads: int
    datasets: dict[str, Dataset]
    checkpoints: Sequence[Checkpoint]
    warm_start: WarmStart | None


@dataclass(frozen=True)
class Ledger:
    """One fenced transaction."""

    session: Session
    job: Job
    attempt: Attempt

    def event(self, kind: str, message: str, step: int | None = None) -> None:
        lifecycle.add_event(self.session, self.job, kind, message, step)

    def log(self, rank: int, lines: Sequence[str]) -> None:
        common = {"job_id": self.job.id, "attempt": self.attempt.number, "rank": rank, "time": now(self.session)}
        self.session.execute(insert(LogLine), [common | {"line": line} for line in lines])

    def publish(self, rendezvous: Json) -> None:
        self.attempt.rendezvous = rendezvous

    def resolved(self, spec: Json) -> None:
        lifecycle.set_spec(self.job, validate(JobSpec, spec))

    def contents(self, role: str, contents: Json) -> None:
        self.session.execute(update(Dataset).where(Dataset.id == self.job.spec["data"][role]).values(contents=contents))

    def started(self, progress: Json) -> None:
        self.progress(progress)
        self.attempt.first_step = step = progress["step"]
        self.attempt.started_at = now(self.session)
        where = f"goes on from the checkpoint at step {step}" if step else "starts at step 0"
        self.event("started", f"Training {where} of {progress['total_steps']}.")

    def progress(self, progress: Json) -> None:
        self.job.progress = progress
        self.attempt.last_step = progress["step"]

    def epoch(self, epoch: int, step: int, seconds: float, values: Json) -> None:
        earlier = self.session.get(Epoch, (self.job.id, epoch))
        row = earlier or Epoch(job_id=self.job.id, epoch=epoch)
        if not earlier or (earlier.step, earlier.values) != (step, values):  # an exact replay is no news
            row.attempt = self.attempt.number
        row.step, row.seconds, row.values = step, seconds, values
        self.session.add(row)
        self.job.metrics = values

    def summary(self, values: Json) -> None:
        self.job.metrics = values

    def figure(self, name: str, step: int, data: Json) -> None:
        self.session.merge(Figure(job_id=self.job.id, name=name, step=step, data=data, created_at=now(self.session)))

    def commit_checkpoint(self, fields: Json, upload_seconds: float = 0.0) -> None:
        """List a checkpoint whose last byte is stored, and only then let go of older ones."""
        owner = {"id": new_id("ckpt"), "job_id": self.job.id, "attempt": self.attempt.number}
        self.session.add(new := Checkpoint(**owner, **fields, created_at=now(self.session)))
        self.attempt.checkpointed = True
        self.job.stored_bytes += new.size
        tallies.count(self.session, "checkpoints")
        tallies.count(self.session, "checkpoint_bytes", amount=new.size)
        tallies.observe(self.session, "checkpoint_upload", upload_seconds)
        stored = checkpoints.of_job(self.session, self.job.id)
        for old in checkpoints.surplus(stored, self.job.spec["checkpoint"]["keep_last"]):
            checkpoints.remove(self.session, self.job, old)
        training = self.job.state is State.RUNNING and new.step != self.job.progress.get("total_steps")
        if training and (fault := quotas.out_of_room(self.session, find_user(self.session, self.job.owner))):
            advice = "Delete jobs or datasets, and resume it."
            lifecycle.ask_to_stop(self.session, self.job, Stop.PAUSE, f"Pausing, as {fault}. {advice}")

    def pass_over(self, checkpoint_id: str, cause: str) -> None:
        if damaged := self.session.scalar(select(Checkpoint).where(Checkpoint.id == checkpoint_id)):
            checkpoints.remove(self.session, self.job, damaged)
            tallies.count(self.session, "checkpoints_damaged")
            self.event("checkpoint_damaged", f"Passing over the checkpoint at step {damaged.step}: {cause}.")


Record = Callable[[Ledger], None]


class Claim:
    """A worker's hold on its share of one attempt. Each method is safe to call again after an outage."""

    def __init__(self, database: Database, worker_id: str, job_id: str, attempt: int) -> None:
        self.job_id = job_id
        self.attempt = attempt
        self._database = database
        self._worker_id = worker_id
        self._token = new_id("claim")
        self._share = (Share.job_id == job_id, Share.attempt == attempt, Share.worker_id == worker_id)

    def take(self) -> Assignment:
        """Of all who try for one share, exactly one gets it. The others get SupersededError."""
        with self._database.write() as session:
            job = self._lock_job(session)
            free = or_(Share.claim.is_(None), Share.claim == self._token)
            share = session.scalar(update(Share).where(*self._share, free).values(claim=self._token).returning(Share))
            if not share:
                raise SupersededError
            job.started_at = job.started_at or now(session)
            spec = validate(JobSpec, job.spec)
            datasets = session.scalars(select(Dataset).where(Dataset.id.in_(spec.uploads().values())))
            return Assignment(
                spec=spec,
                ranks=job.ranks,
                first_rank=share.first_rank,
                devices=share.devices,
                threads=job.threads or 1,
                datasets={dataset.id: dataset for dataset in datasets},
                checkpoints=checkpoints.of_job(session, job.id),
                warm_start=session.get(WarmStart, job.id),
            )

    def rendezvous(self) -> Json | None:
        with self._database.read() as session:
            attempt = session.get(Attempt, (self.job_id, self.attempt))
            return attempt.rendezvous if attempt else None

    def write(self, batch: int, records: Sequence[Record]) -> None:
        """Apply the records of batch number `batch`, once. Batches count up from 1."""
        with self._fenced() as (ledger, share):
            if batch > share.batches:
                share.batches = batch
                ledger.job.revision += 1
                for record in records:
                    record(ledger)

    def end(self, outcome: Outcome | None, message: str | None = None, error_kind: str | None = None) -> None:
        with self._fenced() as (ledger, _):
            lifecycle.end_share(ledger.session, ledger.job, self._worker_id, outcome, message, error_kind)

    def abandon_objects(self) -> None:
        """Have whatever this attempt stored and could not commit removed."""
        with self._database.write() as session:
            garbage.discard_attempt(session, self.job_id, self.attempt)

    @contextmanager
    def _fenced(self) -> Iterator[tuple[Ledger, Share]]:
        with self._database.write() as session:
            job = self._lock_job(session)
            if not (share := session.scalar(select(Share).where(*self._share, Share.claim == self._token))):
                raise SupersededError
            yield Ledger(session, job, session.get_one(Attempt, (self.job_id, self.attempt))), share

    def _lock_job(self, session: Session) -> Job:
        try:
            return lifecycle.find_job(session, self.job_id, lock=True)
        except NotFoundError:
            raise SupersededError from None
