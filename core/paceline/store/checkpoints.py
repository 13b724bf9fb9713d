"""The checkpoints that have been committed, and which of them are kept."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from sqlalchemy import select
from sqlalchemy.orm import Session

from paceline.errors import NotFoundError
from paceline.spec.fields import unknown
from paceline.store import garbage
from paceline.store.database import Database
from paceline.store.lifecycle import find_job
from paceline.store.models import Checkpoint, Job


class Ranked(Protocol):
    @property
    def improved(self) -> bool: ...


Kept = TypeVar("Kept", bound=Ranked)


def best_of(checkpoints: Sequence[Kept]) -> Kept | None:
    """Of checkpoints in the order of their steps, the best; the latest, if none has been scored."""
    return next((each for each in reversed(checkpoints) if each.improved), checkpoints[-1] if checkpoints else None)


def surplus(checkpoints: Sequence[Kept], keep_last: int) -> list[Kept]:
    best = best_of(checkpoints)
    return [each for each in checkpoints[:-keep_last] if each is not best]


def of_job(session: Session, job_id: str) -> Sequence[Checkpoint]:
    query = select(Checkpoint).where(Checkpoint.job_id == job_id).order_by(Checkpoint.step, Checkpoint.number)
    return session.scalars(query).all()


def find(session: Session, job_id: str, which: str) -> tuple[Checkpoint, bool]:
    """The checkpoint called `latest`, `best` or by its id, and whether it is the best."""
    checkpoints = of_job(session, find_job(session, job_id).id)
    if not (best := best_of(checkpoints)):
        raise NotFoundError(f"the job {job_id} has no checkpoint")
    named = {"best": best, "latest": checkpoints[-1]} | {each.id: each for each in checkpoints}
    if which not in named:
        raise NotFoundError(f"the job {job_id} has {unknown('checkpoint', which, named)}")
    return named[which], named[which] is best


def add(session: Session, job: Job, checkpoint: Checkpoint) -> None:
    """List a checkpoint, and only then let go of those that retention no longer keeps."""
    session.add(checkpoint)
    job.stored_bytes += checkpoint.size
    remove(session, job, surplus(of_job(session, job.id), job.spec["checkpoint"]["keep_last"]))


def remove(session: Session, job: Job, checkpoints: Sequence[Checkpoint]) -> None:
    for checkpoint in checkpoints:
        job.stored_bytes = max(0, job.stored_bytes - checkpoint.size)
        session.delete(checkpoint)
        garbage.discard(session, checkpoint.prefix)
    job.best_metrics = best.metrics if (best := best_of(of_job(session, job.id))) else {}


class Checkpoints:
    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self, job_id: str) -> Sequence[Checkpoint]:
        with self._database.read() as session:
            return of_job(session, find_job(session, job_id).id)

    def find(self, job_id: str, which: str) -> tuple[Checkpoint, bool]:
        with self._database.read() as session:
            return find(session, job_id, which)
