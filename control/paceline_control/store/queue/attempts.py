"""What a worker reads and writes for an attempt. Every write is fenced by the worker's allocation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from sqlalchemy import or_, select, update
from sqlalchemy.orm import Session

from paceline.errors import NotFoundError
from paceline.states import Outcome
from paceline_control.store.accounts import quotas
from paceline_control.store.accounts.projects import seen_by
from paceline_control.store.accounts.users import find_user
from paceline_control.store.contents import checkpoints, garbage, warm_starts
from paceline_control.store.database import Database, now
from paceline_control.store.models import Allocation, Attempt, Checkpoint, Dataset, Job, Json, WarmStart, Worker, new_id
from paceline_control.store.queue import lifecycle
from paceline_control.store.queue.records import AttemptWriter


class SupersededError(Exception):
    """The worker's allocation of this attempt is gone, and so it may change nothing."""


@dataclass(frozen=True)
class Assignment:
    """All that a worker needs in order to run its allocation."""

    spec: Json
    owner: str
    pins: Json | None
    pause_at: Json | None
    nodes: int
    """The number of the attempt's workers."""
    node: int
    """This worker's place among them, from 0."""
    ranks: int
    first_rank: int
    devices: list[int]
    threads: int
    checkpoints: Sequence[Checkpoint]
    warm_start: WarmStart | None
    room: int | None
    """The bytes that the job's owner may yet store, if there is a limit."""


Record = Callable[[AttemptWriter], None]


class Claim:
    """A worker's hold on its allocation of one attempt. Each method is safe to call again after an outage."""

    def __init__(self, database: Database, worker_id: str, job_id: str, attempt: int) -> None:
        self.job_id = job_id
        self.attempt = attempt
        self._database = database
        self._worker_id = worker_id
        self._token = new_id("claim")
        self._allocation = (
            Allocation.job_id == job_id,
            Allocation.attempt == attempt,
            Allocation.worker_id == worker_id,
        )

    def take(self) -> Assignment:
        """Of all who try for one allocation, exactly one gets it. The others get SupersededError."""
        with self._database.write() as session:
            job = self._lock_job(session)
            free = or_(Allocation.claim.is_(None), Allocation.claim == self._token)
            allocation = session.scalar(
                update(Allocation).where(*self._allocation, free).values(claim=self._token).returning(Allocation)
            )
            if not allocation:
                raise SupersededError
            job.started_at = job.started_at or now(session)
            return Assignment(
                spec=job.spec,
                owner=job.owner,
                pins=job.pins,
                pause_at=job.pause_at,
                nodes=len(job.workers),
                node=job.workers.index(session.get_one(Worker, self._worker_id).name),
                ranks=job.ranks,
                first_rank=allocation.first_rank,
                devices=allocation.devices,
                threads=job.threads or 1,
                checkpoints=checkpoints.of_job(session, job.id),
                warm_start=warm_starts.of_job(session, job.id),
                room=quotas.room_left(session, find_user(session, job.owner)),
            )

    def dataset(self, dataset_id: str, owner: str) -> Dataset | None:
        """None if it is no longer shared with the job's `owner`."""
        with self._database.read() as session:
            return session.scalar(select(Dataset).where(Dataset.id == dataset_id, seen_by(session, owner, Dataset)))

    def rendezvous(self) -> Json | None:
        with self._database.read() as session:
            attempt = session.get(Attempt, (self.job_id, self.attempt))
            return attempt.rendezvous if attempt else None

    def write(self, batch: int, records: Sequence[Record]) -> bool:
        """Apply the records of batch number `batch`, once. Batches count up from 1.

        Returns whether they left the job's owner out of room.
        """
        with self._fenced() as (writer, allocation):
            before = writer.job.stored_bytes
            if batch > allocation.batches:
                allocation.batches = batch
                writer.job.revision += 1
                for record in records:
                    record(writer)
            return writer.job.stored_bytes > before and writer.pause_if_over_quota()

    def end(self, outcome: Outcome | None, message: str | None = None, error_kind: str | None = None) -> None:
        with self._fenced() as (writer, _):
            lifecycle.end_allocation(writer.session, writer.job, self._worker_id, outcome, message, error_kind)

    def abandon_objects(self) -> None:
        """Have whatever this attempt stored and could not commit removed."""
        with self._database.write() as session:
            garbage.discard_attempt(session, self.job_id, self.attempt)

    @contextmanager
    def _fenced(self) -> Iterator[tuple[AttemptWriter, Allocation]]:
        with self._database.write() as session:
            job = self._lock_job(session)
            if not (
                allocation := session.scalar(
                    select(Allocation).where(*self._allocation, Allocation.claim == self._token)
                )
            ):
                raise SupersededError
            yield AttemptWriter(session, job, session.get_one(Attempt, (self.job_id, self.attempt))), allocation

    def _lock_job(self, session: Session) -> Job:
        try:
            return lifecycle.find_job(session, self.job_id, lock=True)
        except NotFoundError:
            raise SupersededError from None
