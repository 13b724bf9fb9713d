"""The checkpoints that have been committed, and which of them are kept."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from paceline.errors import NotFoundError, unknown
from paceline.plane.retention import best_of, surplus
from paceline_control.store.contents import garbage
from paceline_control.store.database import Database
from paceline_control.store.models import Checkpoint, Job
from paceline_control.store.queue.lifecycle import find_job
from paceline_control.store.registry import holds


def of_job(session: Session, job_id: str) -> Sequence[Checkpoint]:
    """Oldest first. That is also the order of their steps, unless a script has started its count again."""
    query = select(Checkpoint.number).where(Checkpoint.job_id == job_id).order_by(Checkpoint.number)
    found = list(filter(None, (session.get(Checkpoint, number) for number in session.scalars(query).all())))
    # A row may list 200,000 files. While the session refers to it, it is not read and parsed again.
    session.info.setdefault("checkpoints", set()).update(found)
    return found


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
    earlier = of_job(session, job.id)
    session.add(checkpoint)
    job.stored_bytes += stored_bytes([checkpoint], beside=earlier)
    remove(session, job, surplus([*earlier, checkpoint], job.spec["checkpoint"]["keep_last"]))


def stored_bytes(checkpoints: Sequence[Checkpoint], beside: Sequence[Checkpoint] = ()) -> int:
    """A file that several of them share counts once, and one that they share with those `beside` them does not."""
    objects = {file["key"]: file.get("pack", file["size"]) for each in checkpoints for file in each.files.values()}
    shared = {file["key"] for each in beside for file in each.files.values()} if objects else set()
    return sum(size for key, size in objects.items() if key not in shared)


def remove(session: Session, job: Job, checkpoints: Sequence[Checkpoint]) -> None:
    """But for those that a named model was made from."""
    spared = holds.held(session, [each.id for each in checkpoints])
    checkpoints = [each for each in checkpoints if each.id not in spared]
    kept = [each for each in of_job(session, job.id) if each not in checkpoints]
    job.stored_bytes = max(0, job.stored_bytes - stored_bytes(checkpoints, beside=kept))
    for checkpoint in checkpoints:
        session.delete(checkpoint)
        garbage.discard_files(session, checkpoint.files, [each.files for each in kept])
    job.best_metrics = best.metrics if (best := best_of(kept)) else {}


class Checkpoints:
    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self, job_id: str) -> Sequence[Checkpoint]:
        with self._database.read() as session:
            return of_job(session, find_job(session, job_id).id)

    def find(self, job_id: str, which: str) -> tuple[Checkpoint, bool]:
        with self._database.read() as session:
            return find(session, job_id, which)
