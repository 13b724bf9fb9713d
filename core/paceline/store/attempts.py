"""What a worker reads and writes for an attempt. Every write is fenced by the worker's share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from sqlalchemy import or_, select, update
from sqlalchemy.orm import Session

from paceline.errors import NotFoundError
from paceline.store import checkpoints, garbage, lifecycle, quotas
from paceline.store.database import Database, now
from paceline.store.models import Attempt, Checkpoint, Dataset, Job, Json, Share, WarmStart, new_id
from paceline.store.records import Ledger
from paceline.store.states import Outcome
from paceline.store.users import find_user


class SupersededError(Exception):
    """The worker's share of this attempt is gone, and so it may change nothing."""


@dataclass(frozen=True)
class Assignment:
    """All that a worker needs in order to run its share."""

    spec: Json
    ranks: int
    first_rank: int
    devices: list[int]
    threads: int
    checkpoints: Sequence[Checkpoint]
    warm_start: WarmStart | None
    room: int | None
    """The bytes that the job's owner may yet store, if there is a limit."""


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
            return Assignment(
                spec=job.spec,
                ranks=job.ranks,
                first_rank=share.first_rank,
                devices=share.devices,
                threads=job.threads or 1,
                checkpoints=checkpoints.of_job(session, job.id),
                warm_start=session.get(WarmStart, job.id),
                room=quotas.room_left(session, find_user(session, job.owner)),
            )

    def dataset(self, dataset_id: str) -> Dataset:
        with self._database.read() as session:
            return session.scalars(select(Dataset).where(Dataset.id == dataset_id)).one()

    def rendezvous(self) -> Json | None:
        with self._database.read() as session:
            attempt = session.get(Attempt, (self.job_id, self.attempt))
            return attempt.rendezvous if attempt else None

    def write(self, batch: int, records: Sequence[Record]) -> bool:
        """Apply the records of batch number `batch`, once. Batches count up from 1.

        Returns whether they left the job's owner out of room.
        """
        with self._fenced() as (ledger, share):
            before = ledger.job.stored_bytes
            if batch > share.batches:
                share.batches = batch
                ledger.job.revision += 1
                for record in records:
                    record(ledger)
            return ledger.job.stored_bytes > before and ledger.pause_if_over_quota()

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
