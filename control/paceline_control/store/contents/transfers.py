"""Uploads and downloads in progress. Each has a row, so that every replica counts its bytes and spares its objects."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sqlalchemy import delete, func, select, update

from paceline.errors import LimitError
from paceline_control.store.accounts import quotas
from paceline_control.store.accounts.users import find_user
from paceline_control.store.contents import checkpoints
from paceline_control.store.database import Database, DatabaseDownError, now, one_at_a_time, upsert
from paceline_control.store.models import Checkpoint, Transfer
from paceline_control.store.queue.lifecycle import find_job

MAX_UPLOADS = 100
"""Of one user at a time."""
FORM_BYTES = 1 << 17
"""More than a form holds beside its files. A user's uploads in progress may together pass the quota by this much."""


class Transfers:
    def __init__(self, database: Database, seconds: float) -> None:
        """A row lapses `seconds` after it was last renewed, so an API that dies leaves nothing held."""
        self._database = database
        self._seconds = seconds
        self._open: Counter[str] = Counter()
        self._lock = threading.Lock()

    def reserve(self, upload_id: str, owner: str, needed: int, spare: int = 0) -> int:
        """Count `needed` bytes toward the owner's quota, and as many `spare` ones as fit. Returns their sum."""
        with self._database.write() as session:
            one_at_a_time(session, f"user {owner}")
            others = (Transfer.owner == owner, Transfer.job_id.is_(None), Transfer.id != upload_id)
            count, arriving = session.execute(select(func.count(), func.sum(Transfer.size)).where(*others)).one()
            if count >= MAX_UPLOADS:
                raise LimitError(f"{owner} has {MAX_UPLOADS} uploads in progress; wait for one to end")
            size, user = needed + spare, find_user(session, owner)
            if (room := quotas.room_for_uploads(session, user)) is not None:
                size = min(size, max(room, 0) - int(arriving or 0) + FORM_BYTES)
                if size < needed:
                    raise quotas.no_room_for_upload(user, room, int(arriving or 0))
            lease = {"size": size, "expires_at": now(session) + self._seconds}
            upsert(session, Transfer, lease | {"id": upload_id, "owner": owner}, lease)
        with self._lock:
            self._open[upload_id] = 1
        return size

    def release(self, upload_id: str) -> None:
        with self._lock:
            reserved = self._open.pop(upload_id, 0)
        if reserved:
            with suppress(DatabaseDownError), self._database.write() as session:  # failing that, it lapses
                session.execute(delete(Transfer).where(Transfer.id == upload_id))

    @contextmanager
    def download(self, job_id: str, which: str) -> Iterator[Checkpoint]:
        """A checkpoint whose objects stay, even if retention drops it.

        They stay a while longer afterwards, for a client that comes back for the next file or for the rest of this one.
        """
        with self._database.write() as session:
            job = find_job(session, job_id, lock=True)  # whoever removes a checkpoint holds this lock
            held = select(Transfer).where(Transfer.id == which, Transfer.job_id == job.id).with_for_update()
            if (earlier := session.scalar(held)) and earlier.checkpoint:
                found = Checkpoint(id=earlier.id, job_id=job.id, **earlier.checkpoint)
            else:
                found, _ = checkpoints.find(session, job.id, which)
            row = {"id": found.id, "owner": job.owner, "size": found.size, "job_id": job.id}
            kept = {name: getattr(found, name) for name in ("step", "files", "lineage", "created_at")}
            kept["details"] = {"links": (found.details or {}).get("links", {})}
            lease = {"expires_at": now(session) + self._seconds}
            upsert(session, Transfer, row | lease | {"checkpoint": kept}, lease)
        with self._lock:
            self._open[found.id] += 1
        try:
            yield found
        finally:
            with self._lock:
                self._open -= Counter([found.id])
            with suppress(DatabaseDownError):
                self._renew(found.id)

    def renew(self) -> None:
        """Keep the rows of the transfers that this process has open."""
        with self._lock:
            open_now = list(self._open)
        for transfer_id in open_now:
            self._renew(transfer_id)

    def _renew(self, transfer_id: str) -> None:
        with self._database.one_by_one() as connection:
            later = self._database.clock + self._seconds
            connection.execute(update(Transfer).where(Transfer.id == transfer_id).values(expires_at=later))
