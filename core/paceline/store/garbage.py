"""Where objects are kept, and the removal of those that nothing refers to any more."""

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from paceline.storage import Storage
from paceline.store.database import Database, now
from paceline.store.models import Checkpoint, Garbage


def dataset_prefix(dataset_id: str) -> str:
    return f"datasets/{dataset_id}"


def job_prefix(job_id: str) -> str:
    return f"jobs/{job_id}"


def attempt_prefix(job_id: str, attempt: int) -> str:
    return f"{job_prefix(job_id)}/attempt-{attempt}"


def discard(session: Session, prefix: str, *, spare_checkpoints: bool = False, delay: float = 0.0) -> None:
    session.merge(Garbage(prefix=prefix, spare_checkpoints=spare_checkpoints, due_at=now(session) + delay))


def collect(database: Database, storage: Storage) -> int:
    """Remove some of the garbage that is due, and say how much. Several callers may do so at once."""
    with database.read() as session:
        due = session.scalars(select(Garbage).where(Garbage.due_at <= now(session)).limit(100)).all()
    for entry in due:
        doomed = {entry.prefix}
        if entry.spare_checkpoints:
            doomed = set(storage.folders(entry.prefix))
            with database.read() as session:
                doomed -= set(session.scalars(select(Checkpoint.prefix).where(Checkpoint.prefix.in_(doomed))))
        for prefix in doomed:
            storage.delete(prefix)
        with database.write() as session:
            session.execute(delete(Garbage).where(Garbage.prefix == entry.prefix, Garbage.due_at == entry.due_at))
    return len(due)
