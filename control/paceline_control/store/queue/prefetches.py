"""What a worker reads and writes while it gets the image of a job that waits. Nothing of it can fail the job."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sqlalchemy import or_, select, update
from sqlalchemy.orm import Session

from paceline.plane.interface import PREFETCH, Assignment, SupersededError, Ticket
from paceline.plane.records import EventReport, Preparing, Record, row_bytes
from paceline.spec.image import IMAGE
from paceline.states import Outcome
from paceline_control.store.accounts.users import ADMIN
from paceline_control.store.database import Database
from paceline_control.store.models import Job, Json, Prefetch, Worker
from paceline_control.store.queue import attempts, lifecycle
from paceline_control.store.queue.records import note_preparing


class PrefetchClaim:
    """It has those methods of an attempt's `Claim` that a pull needs."""

    def __init__(self, database: Database, ticket: Ticket) -> None:
        self._database, self._ticket = database, ticket
        self._row = Prefetch.job_id == ticket.job_id, Prefetch.worker_id == ticket.worker_id, ~Prefetch.is_over

    def take(self) -> Assignment:
        token = self._ticket.token
        with self._database.write() as session:
            job = attempts.lock_job(session, self._ticket.job_id)
            free = or_(Prefetch.claim.is_(None), Prefetch.claim == token)
            if not session.scalar(update(Prefetch).where(*self._row, free).values(claim=token).returning(Prefetch)):
                raise SupersededError
            job.image_digest = attempts.image_digest(session, job)
            return Assignment(
                spec=self.spec_of(job),
                owner=job.owner,
                by_admin=job.owner == ADMIN,
                image_digest=job.image_digest,
                neighbours=attempts.neighbours(session, session.get_one(Worker, self._ticket.worker_id)),
            )

    @staticmethod
    def spec_of(job: Job) -> Json:
        """The worker may never run the job, so it learns only what names the image."""
        return {"command": "true"} | {key: job.spec[key] for key in (IMAGE, "image_secret") if key in job.spec}

    def check(self) -> None:
        self.job()

    def job(self) -> Job:
        with self._database.read() as session:
            held = select(Job).join(Prefetch).where(*self._row, Prefetch.claim == self._ticket.token)
            if not (job := session.scalar(held)):
                raise SupersededError
            return job

    def pin_image(self, digest: str) -> str:
        with self._fenced() as (session, job, _):
            return attempts.pin_image(session, job, digest)

    def write(self, batch: int, records: Sequence[Record]) -> bool:
        with self._fenced() as (session, job, row):
            for record in records if batch > row.batches else ():
                if isinstance(record, Preparing):
                    note_preparing(job, record)
                elif isinstance(record, EventReport):
                    lifecycle.add_event(session, job, IMAGE, record.message)
                    job.stored_bytes += row_bytes(record.message)
            row.batches, job.revision = max(batch, row.batches), job.revision + 1
            return False

    def end(self, outcome: Outcome | None, message: str | None = None, error_kind: str | None = None) -> None:
        with self._fenced() as (session, job, row):
            row.is_over, job.progress = True, job.progress | {"preparing": None}
            if outcome not in (Outcome.FINISHED, Outcome.STOPPED):
                name = session.get_one(Worker, row.worker_id).name
                cause = (message or "it gave up").removeprefix(f"{IMAGE}: ").removesuffix(".")
                told = f'The worker "{name}" could not get its image ahead of time: {cause}. An attempt will try again.'
                lifecycle.add_event(session, job, IMAGE, told)

    @contextmanager
    def _fenced(self) -> Iterator[tuple[Session, Job, Prefetch]]:
        with self._database.write() as session:
            job = attempts.lock_job(session, self._ticket.job_id)
            if not (row := session.scalar(select(Prefetch).where(*self._row, Prefetch.claim == self._ticket.token))):
                raise SupersededError
            yield session, job, row


def claim_of(database: Database, ticket: Ticket) -> attempts.Claim | PrefetchClaim:
    return (PrefetchClaim if ticket.attempt == PREFETCH else attempts.Claim)(database, ticket)
