"""Where objects are kept, and the removal of those that nothing refers to any more."""

import logging
from collections.abc import Iterable
from functools import cache
from itertools import chain
from typing import Any

from sqlalchemy import Double, Select, bindparam, delete, exists, func, select, update
from sqlalchemy.orm import Session

from paceline_control.storage import Storage, StorageError
from paceline_control.store.database import Database, now, upsert
from paceline_control.store.models import (
    Allocation,
    Backup,
    Checkpoint,
    CheckpointShard,
    CompiledStep,
    Garbage,
    Input,
    Json,
    Transfer,
)

log = logging.getLogger(__name__)

LATER_SWEEPS = (60.0, 3600.0)
"""A worker that has lost its allocation may still finish an upload, and die before it says so."""
RETRY_SECONDS = (1.0, 600.0)
"""A prefix that cannot be deleted waits as long again as it has been overdue, within these bounds."""


def dataset_prefix(dataset_id: str) -> str:
    return f"datasets/{dataset_id}"


def job_prefix(job_id: str) -> str:
    return f"jobs/{job_id}"


def attempt_prefix(job_id: str, attempt: int) -> str:
    return f"{job_prefix(job_id)}/attempt-{attempt}"


def is_of_job(key: str, job_id: str) -> bool:
    return key.startswith(f"{job_prefix(job_id)}/") and ".." not in key


def lone_key(prefix: str, label: object) -> str:
    """For a file that may outlive those that were stored with it. It has a folder of its own, as garbage is folders."""
    return f"{prefix}/{label}/data"


def folder_of(key: str) -> str:
    return key.rpartition("/")[0]


def discard_files(session: Session, files: Json, kept: Iterable[Json] = ()) -> None:
    """Discard a checkpoint's files, but for those that it shares with the `kept` ones.

    The sweep also spares those that anything else still has.
    """
    spared = {file["key"] for each in kept for file in each.values()}
    for save in {folder_of(folder_of(file["key"])) for file in files.values() if file["key"] not in spared}:
        discard(session, save)


def discard(session: Session, prefix: str, delay: float = 0.0) -> None:
    _record(session, prefix, due_at=now(session) + delay)


def discard_attempt(session: Session, job_id: str, attempt: int) -> None:
    """Discard what an attempt has stored, except for its listed checkpoints, once it is over."""
    _record(session, attempt_prefix(job_id, attempt), job_id=job_id, attempt=attempt, due_at=now(session))


def _record(session: Session, prefix: str, **values: object) -> None:
    """In one statement, as a janitor may remove the prefix's row, or another writer add it, at any moment."""
    values |= {"sweeps": 0, "retry_at": None}
    upsert(session, Garbage, values | {"prefix": prefix}, values)


def hold(database: Database, backup: str, seconds: float) -> None:
    """Delete no object for so long, so that a copy of the database finds all of its own in a later copy of them."""
    with database.write() as session:
        lease = {"expires_at": now(session) + seconds}
        upsert(session, Backup, lease | {"name": backup}, lease)
        session.execute(delete(Backup).where(Backup.expires_at <= now(session)))


def collect(database: Database, storage: Storage) -> int:
    """Try to remove some of the garbage that is due, and say how much. Several callers may do so at once."""
    _end_lapsed_transfers(database)
    with database.read() as session:
        due = session.scalars(_due(), {"time": now(session)}).all()
    faults = []
    for entry in due:
        in_use = _in_use(database, entry.prefix)
        above = {each[:at] for each in in_use for at, character in enumerate(each) if character == "/"}
        faults += (failed := _sweep(storage, entry.prefix, in_use, above))
        unchanged = (Garbage.prefix == entry.prefix, Garbage.due_at == entry.due_at)
        with database.write() as session:
            change = update(Garbage).where(*unchanged)
            if failed:
                pause = min(max(now(session) - entry.due_at, RETRY_SECONDS[0]), RETRY_SECONDS[1])
                session.execute(change.values(retry_at=now(session) + pause))
            elif entry.attempt and entry.sweeps < len(LATER_SWEEPS):
                later = now(session) + LATER_SWEEPS[entry.sweeps]
                session.execute(change.values(sweeps=entry.sweeps + 1, due_at=later, retry_at=None))
            else:
                session.execute(delete(Garbage).where(*unchanged))
    if faults:
        log.warning("Could not delete %d prefixes, and will try again. The first is %s", len(faults), faults[0])
    return len(due)


@cache
def _due() -> Select[Any]:
    """What has never failed goes first, however much is stuck."""
    time, ready = bindparam("time", type_=Double), func.coalesce(Garbage.retry_at, Garbage.due_at)
    live = exists().where(Allocation.job_id == Garbage.job_id, Allocation.attempt == Garbage.attempt)
    query = select(Garbage).where(Garbage.due_at <= time, ready <= time, ~live)
    query = query.where(~exists().where(Backup.expires_at > time))
    return query.order_by(Garbage.retry_at.is_not(None), ready).limit(100)


def _end_lapsed_transfers(database: Database) -> None:
    lapsed = Transfer.expires_at <= database.clock
    with database.read() as session:
        found = session.scalars(select(Transfer.id).where(lapsed)).all()
    for transfer_id in found:
        with database.write() as session:
            ending = delete(Transfer).where(Transfer.id == transfer_id, lapsed).returning(Transfer)
            if (ended := session.scalar(ending)) and ended.checkpoint:
                discard_files(session, ended.checkpoint["files"])


def _in_use(database: Database, prefix: str) -> set[str]:
    """The prefixes that must stay, of the job that `prefix` belongs to."""
    job_id = prefix.split("/")[1]
    # In this order: a shard becomes a checkpoint, and an input or a download is committed before its checkpoint can
    # be removed.
    users = (
        select(CheckpointShard.fields["files"]).where(CheckpointShard.job_id == job_id),
        select(Checkpoint.files).where(Checkpoint.job_id == job_id),
        select(Input.files).where(Input.source_job_id == job_id),
        select(Transfer.checkpoint["files"]).where(Transfer.job_id == job_id),
    )
    with database.read() as session:
        listings = (files for query in users for files in session.scalars(query))
        steps = session.scalars(select(CompiledStep.file).where(CompiledStep.job_id == job_id)).all()
        return {folder_of(file["key"]) for files in chain(map(dict.values, listings), [steps]) for file in files}


def _sweep(storage: Storage, prefix: str, in_use: set[str], above: set[str]) -> list[str]:
    """Delete all that can be, and describe each failure. `above` has the folders that those in use lie in."""
    try:
        if prefix in above:
            return [fault for folder in storage.folders(prefix) for fault in _sweep(storage, folder, in_use, above)]
        if prefix not in in_use:
            storage.delete(prefix)
    except StorageError as error:
        return [f"{prefix}: {error}"]
    return []
