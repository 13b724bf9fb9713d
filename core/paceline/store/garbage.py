"""Where objects are kept, and the removal of those that nothing refers to any more."""

from sqlalchemy import delete, exists, select, update
from sqlalchemy.orm import Session

from paceline.storage import Storage
from paceline.store.database import Database, now, upsert
from paceline.store.models import Checkpoint, Garbage, Share, WarmStart

LATER_SWEEPS = (60.0, 3600.0)
"""A worker that has lost its share may still finish an upload, and die before it says so."""


def dataset_prefix(dataset_id: str) -> str:
    return f"datasets/{dataset_id}"


def job_prefix(job_id: str) -> str:
    return f"jobs/{job_id}"


def attempt_prefix(job_id: str, attempt: int) -> str:
    return f"{job_prefix(job_id)}/attempt-{attempt}"


def discard(session: Session, prefix: str, delay: float = 0.0) -> None:
    _record(session, prefix, due_at=now(session) + delay)


def discard_attempt(session: Session, job_id: str, attempt: int) -> None:
    """Discard what an attempt has stored, except for its listed checkpoints, once it is over."""
    _record(session, attempt_prefix(job_id, attempt), job_id=job_id, attempt=attempt, due_at=now(session))


def _record(session: Session, prefix: str, **values: object) -> None:
    """In one statement, as a janitor may remove the prefix's row, or another writer add it, at any moment."""
    values |= {"sweeps": 0}
    upsert(session, Garbage, values | {"prefix": prefix}, values)


def collect(database: Database, storage: Storage) -> int:
    """Remove some of the garbage that is due, and say how much. Several callers may do so at once."""
    live = exists().where(Share.job_id == Garbage.job_id, Share.attempt == Garbage.attempt)
    with database.read() as session:
        due = session.scalars(select(Garbage).where(Garbage.due_at <= now(session), ~live).limit(100)).all()
    for entry in due:
        _sweep(storage, entry.prefix, _in_use(database, entry.prefix))
        unchanged = (Garbage.prefix == entry.prefix, Garbage.due_at == entry.due_at)
        with database.write() as session:
            if entry.attempt and entry.sweeps < len(LATER_SWEEPS):
                later = now(session) + LATER_SWEEPS[entry.sweeps]
                session.execute(update(Garbage).where(*unchanged).values(sweeps=entry.sweeps + 1, due_at=later))
            else:
                session.execute(delete(Garbage).where(*unchanged))
    return len(due)


def _in_use(database: Database, prefix: str) -> set[str]:
    """The prefixes that must stay, of the job that `prefix` belongs to."""
    owner = prefix.split("/")[1]
    with database.read() as session:
        # In this order: a warm start is committed before the checkpoint that it begins from can be removed.
        listed = set(session.scalars(select(Checkpoint.prefix).where(Checkpoint.job_id == owner)))
        return listed | set(session.scalars(select(WarmStart.prefix).where(WarmStart.source_job_id == owner)))


def _sweep(storage: Storage, prefix: str, in_use: set[str]) -> None:
    if any(each.startswith(f"{prefix}/") for each in in_use):
        for folder in storage.folders(prefix):
            _sweep(storage, folder, in_use)
    elif prefix not in in_use:
        storage.delete(prefix)
