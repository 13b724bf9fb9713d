"""Notices that the database is a restored copy, and refuses one whose objects were not all copied with it."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, starmap
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import delete, select, text, tuple_
from sqlalchemy.orm import Session

from paceline.errors import MissingObjectError, PacelineError
from paceline_control.storage import Storage
from paceline_control.store import fingerprints
from paceline_control.store.contents.datasets import file_key, is_versioned, listing_key
from paceline_control.store.database import Database
from paceline_control.store.models import Allocation, Backup, Checkpoint, CodeFile, Dataset, Input

BATCH = 200
_PLACE = "place of the database"


class _Listed(NamedTuple):
    key: str
    size: int | None


def is_admitted(database: Database) -> bool:
    with database.read() as session:
        return fingerprints.recorded(session, _PLACE) == _place(session)


def check(database: Database, storage: Storage, in_copied_home: bool) -> None:
    """Refuse a copy of a database if an object that it lists is missing, or is cut short."""
    with database.read() as session:
        recorded, was_held = fingerprints.recorded(session, _PLACE), bool(session.scalar(select(Backup.name)))
        # Before migration 0008 no place was recorded. A copy is then known by its own hold, or by its folder.
        if not (recorded != _place(session) if recorded else was_held or in_copied_home):
            return
        # Without a hold, these jobs' checkpoints may have been replaced before they were copied, which they survive.
        excused = set() if was_held else set(session.scalars(select(Allocation.job_id)))
    listed = _objects(database, storage, excused)
    with ThreadPoolExecutor(16) as pool:
        while batch := list(islice(listed, BATCH)):
            if fault := next(filter(None, pool.map(lambda each: _fault(storage, each), batch)), None):
                raise PacelineError(
                    f"this is an incomplete backup: its database lists the object {fault}. Restore one that finished, "
                    "and check that all of its objects were copied to the object store. To go on without them, run "
                    "`paceline migrate --accept-missing-objects`"
                )


def admit(database: Database) -> None:
    """Take the database as the service's own. The holds that a copy has were those of the original."""
    with database.write() as session:
        if fingerprints.recorded(session, _PLACE) != (place := _place(session)):
            session.execute(delete(Backup))
            fingerprints.record(session, _PLACE, place)


def _place(session: Session) -> str:
    """What a copy of the database does not share with it. A standby that takes over from PostgreSQL does."""
    if (engine := session.get_bind().engine).dialect.name == "sqlite":
        return str(Path(engine.url.database or "").stat().st_ino)
    query = "SELECT system_identifier, CAST(CAST('backups' AS regclass) AS oid) FROM pg_control_system()"
    return "/".join(map(str, session.execute(text(query)).one()))


def _objects(database: Database, storage: Storage, excused: set[str]) -> Iterator[_Listed]:
    for dataset in _rows(database, Dataset):
        files = dataset.files
        if is_versioned(dataset):
            yield _Listed(listing_key(dataset.id), 1)
        elif dataset.file_count > len(files):
            try:
                files = json.load(storage.open(listing_key(dataset.id)))
            except (MissingObjectError, ValueError):
                yield _Listed(listing_key(dataset.id), None)
        if not (dataset.source or dataset.by_hash):
            yield from (_Listed(file_key(dataset.id, index), file["size"]) for index, file in enumerate(files))
    yield from (_Listed(file.key, file.size) for file in _rows(database, CodeFile))
    for table in (Checkpoint, Input):
        for row in _rows(database, table):
            if table is Input or row.job_id not in excused:
                sizes = {file["key"]: file.get("pack", file["size"]) for file in row.files.values()}
                yield from starmap(_Listed, sizes.items())


def _rows(database: Database, table: Any) -> Iterator[Any]:
    """In short transactions, as PostgreSQL ends one that waits for the object store."""
    key = list(table.__table__.primary_key)
    first = query = select(table).order_by(*key).limit(BATCH)
    while True:
        with database.read() as session:
            rows = session.scalars(query).all()
        if not rows:
            return
        yield from rows
        query = first.where(tuple_(*key) > tuple(getattr(rows[-1], column.name) for column in key))


def _fault(storage: Storage, listed: _Listed) -> str | None:
    try:
        size = storage.size(listed.key)
    except MissingObjectError:
        return f"{listed.key}, which is missing"
    return f"{listed.key}, which is cut short" if listed.size is None or size < listed.size else None
