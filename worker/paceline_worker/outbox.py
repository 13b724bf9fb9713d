"""Carries an attempt's records to the database and its checkpoints to storage, while training goes on.

Records are written in order. A checkpoint's row joins them once its last byte is stored, so it is never
listed before its files, or before the metrics that it covers. Through an outage both queues just wait.
"""

import logging
import shutil
import threading
import time
from collections.abc import Callable
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from paceline.formats.checkpoint import FILES, MANIFEST, CheckpointError, StoredFile, read_manifest
from paceline.patience import patiently
from paceline.storage import Storage
from paceline.store.attempts import Claim, Ledger, Record, SupersededError
from paceline.store.checkpoints import surplus
from paceline.store.garbage import attempt_prefix

log = logging.getLogger(__name__)

MAX_BATCH = 500


@dataclass(frozen=True)
class _Upload:
    folder: Path
    improved: bool
    fields: dict[str, Any]


class _AbandonedError(Exception):
    pass


class Outbox:
    def __init__(self, claim: Claim, storage: Storage, keep_last: int) -> None:
        self.error: Exception | None = None
        """What stopped the deliveries, if anything has."""
        self._claim = claim
        self._storage = storage
        self._keep_last = keep_last
        self._changed = threading.Condition()
        self._records: list[Record] = []
        self._uploads: list[_Upload] = []
        self._busy = 0
        self._closed = False
        for lane in (self._write_records, self._store_checkpoints):
            threading.Thread(target=copy_context().run, args=[self._guarded, lane], name="outbox", daemon=True).start()

    def record(self, method: Callable[..., None], *arguments: Any, **fields: Any) -> None:
        """Queue a call of one of Ledger's methods."""
        with self._changed:
            self._records.append(lambda ledger: method(ledger, *arguments, **fields))
            self._changed.notify_all()

    def checkpoint(self, folder: Path, fields: dict[str, Any]) -> None:
        with self._changed:
            self._uploads.append(_Upload(folder, fields["improved"], fields))
            # Those that would be deleted as soon as they were stored never leave, which bounds the disk in use.
            dropped = surplus(self._uploads, self._keep_last)
            self._uploads = [each for each in self._uploads if each not in dropped]
            self._changed.notify_all()
        for upload in dropped:
            shutil.rmtree(upload.folder, ignore_errors=True)

    def wait_until_empty(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(
                lambda: bool(self.error) or not (self._records or self._uploads or self._busy), seconds
            )

    def close(self) -> None:
        """Give up whatever has not been delivered."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _check_open(self) -> None:
        if self._closed:
            raise _AbandonedError

    def _guarded(self, lane: Callable[[], None]) -> None:
        try:
            lane()
        except _AbandonedError:
            pass
        except Exception as error:
            if not (self._closed or isinstance(error, SupersededError)):
                log.exception("Could not deliver for %s", self._claim.job_id)
            with self._changed:
                self.error = self.error or error
                self._changed.notify_all()

    def _await(self, work: Callable[[], object]) -> None:
        self._changed.wait_for(lambda: self._closed or work())
        self._check_open()
        self._busy += 1

    def _done(self) -> None:
        with self._changed:
            self._busy -= 1
            self._changed.notify_all()

    def _write_records(self) -> None:
        number = 0
        while True:
            with self._changed:
                self._await(lambda: self._records)
                batch, self._records = self._records[:MAX_BATCH], self._records[MAX_BATCH:]
            number += 1
            patiently(partial(self._claim.write, number, batch), self._check_open)
            self._done()

    def _store_checkpoints(self) -> None:
        while True:
            with self._changed:
                self._await(lambda: self._uploads)
                upload = self._uploads.pop(0)
            try:
                self._store(upload)
            finally:
                if self._closed:  # the attempt's garbage may have been collected before this upload ended
                    patiently(self._claim.abandon_objects)
            self._done()

    def _store(self, upload: _Upload) -> None:
        prefix = f"{attempt_prefix(self._claim.job_id, self._claim.attempt)}/step-{upload.fields['step']}"
        files = read_manifest(upload.folder, needed=()).files | {MANIFEST: StoredFile.of(upload.folder / MANIFEST)}
        if not set(files) <= set(FILES):  # own code can write what it likes into a manifest
            raise CheckpointError(f"a checkpoint may hold only {', '.join(FILES)}")
        began = time.monotonic()
        for name in files:
            with (upload.folder / name).open("rb") as file:
                patiently(partial(self._storage.put, f"{prefix}/{name}", file), self._check_open, self._tell_of_outage)
        listing = {name: file.model_dump() for name, file in files.items()}
        self.record(
            Ledger.commit_checkpoint, upload.fields | {"prefix": prefix, "files": listing}, time.monotonic() - began
        )
        shutil.rmtree(upload.folder, ignore_errors=True)

    def _tell_of_outage(self, error: Exception) -> None:
        self.record(Ledger.event, "storage_outage", f"Checkpoints will wait on the worker's disk, because {error}")
