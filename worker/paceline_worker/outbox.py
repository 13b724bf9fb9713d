"""Carries an attempt's records to the database and its checkpoints to storage, while training goes on.

Records are written in order. A checkpoint's row joins them once its last byte is stored, so it is never
listed before its files, or before the metrics that it covers. Through an outage both queues just wait.
"""

import logging
import os
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import Any

from paceline.cluster import Cluster
from paceline.errors import PacelineError
from paceline.formats.checkpoint import CheckpointError
from paceline.retries import retry
from paceline.store import garbage
from paceline.store.attempts import Assignment, Claim, Record, SupersededError
from paceline.store.checkpoints import surplus
from paceline.store.models import Checkpoint, new_id
from paceline.store.records import AttemptWriter, row_bytes
from paceline_worker.disk import open_within
from paceline_worker.lines import MAX_LOG_BYTES, MAX_LOG_LINES
from paceline_worker.messages import CheckpointReport

log = logging.getLogger(__name__)

MAX_BATCH = 500


class _AbandonedError(Exception):
    pass


class Outbox:
    def __init__(self, claim: Claim, cluster: Cluster, keep_last: int, assignment: Assignment) -> None:
        self.error: Exception | None = None
        """What stopped the deliveries, if anything has."""
        self._claim = claim
        self._cluster = cluster
        self._assignment = assignment
        self._room = room = assignment.room
        self._keys: dict[str, str] = {}
        """By their hashes, the files that the next part of a checkpoint need not store again."""
        self._log_lines = MAX_LOG_LINES
        self._log_bytes = MAX_LOG_BYTES if room is None else min(MAX_LOG_BYTES, room // 2)
        self._keep_last = keep_last
        self._changed = threading.Condition()
        self._records: list[Record] = []
        self._uploads: list[CheckpointReport] = []
        self._highest_step = -1
        self._queued = self._written = 0
        """Counts of records."""
        self._over_quota = self._flushing = False
        self._busy = 0
        self._closed = False
        for lane in (self._write_records, self._store_checkpoints):
            threading.Thread(target=copy_context().run, args=[self._guarded, lane], name="outbox", daemon=True).start()

    def record(self, method: Callable[..., None], *arguments: Any, **fields: Any) -> None:
        """Queue a call of one of Ledger's methods."""
        with self._changed:
            self._records.append(lambda writer: method(writer, *arguments, **fields))
            self._queued += 1
            self._changed.notify_all()

    def log(self, rank: int, lines: list[str]) -> None:
        if not self._log_lines:
            return
        kept = []
        for line in lines:
            self._log_lines, self._log_bytes = self._log_lines - 1, self._log_bytes - row_bytes(line)
            kept += [line] if self._log_bytes >= 0 else []
            if not self._log_lines or self._log_bytes < 0:
                limits = f"{MAX_LOG_LINES:,} lines and {MAX_LOG_BYTES >> 20} MiB from each worker"
                quota = "" if self._room is None else ", within half of the room that its owner's quota leaves"
                kept.append(f"An attempt keeps {limits}{quota}; the rest are dropped.")
                self._log_lines = 0
                break
        self.record(AttemptWriter.log, rank, kept)

    def resumed_from(self, checkpoint: Checkpoint) -> None:
        self._keys = {file["sha256"]: file["key"] for file in checkpoint.files.values() if "key" in file}

    def checkpoint(self, report: CheckpointReport, below: Path) -> None:
        """Queue a checkpoint, whose files must lie in a folder of their own directly `below` the given one."""
        folder = (below / report.folder).resolve()
        inside = all((folder / name).resolve().is_relative_to(folder) for name in report.files)
        if not (inside and below.resolve() == folder.parent):
            raise CheckpointError(f"the checkpoint at step {report.step} has files outside its own folder")
        size = sum(file.size for file in report.files.values())
        fitting = self._keep_last if self._room is None else self._room // max(size, 1)
        with self._changed:
            self._uploads.append(report.model_copy(update={"folder": folder}))
            # Those that retention or the quota would not keep never leave, which bounds the disk in use.
            dropped = self._surplus(1 if self._over_quota else max(1, min(self._keep_last, fitting)))
            self._uploads = [each for each in self._uploads if each not in dropped]
            self._changed.notify_all()
        for upload in dropped:
            shutil.rmtree(upload.folder, ignore_errors=True)

    def _surplus(self, keep_last: int) -> list[CheckpointReport]:
        return [] if self._shares_checkpoints else surplus(self._uploads, keep_last)

    @property
    def _shares_checkpoints(self) -> bool:
        """Other workers' parts are of no use without this one's."""
        return self._assignment.nodes > 1 and any(each.part for each in self._uploads)

    def flush(self, seconds: float) -> bool:
        """Once the workload has ended, wait for all to be delivered. Returns False if that takes longer."""
        with self._changed:
            if self._over_quota:
                dropped = self._surplus(1)
                self._uploads = [each for each in self._uploads if each not in dropped]
            self._flushing = True
            self._changed.notify_all()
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
            self._over_quota |= retry(partial(self._claim.write, number, batch), self._check_open)
            self._written += len(batch)
            self._done()

    def _store_checkpoints(self) -> None:
        while True:
            with self._changed:
                # Over the quota, the job is being paused. Only the checkpoints that it ends with are worth storing.
                self._await(
                    lambda: self._uploads and (self._flushing or not self._over_quota or self._shares_checkpoints)
                )
                upload = self._uploads.pop(0)
            try:
                self._store(upload)
            finally:
                if self._closed:  # the attempt's garbage may have been collected before this upload ended
                    retry(self._claim.abandon_objects)
            self._done()

    def _store(self, upload: CheckpointReport) -> None:
        began = time.monotonic()
        prefix = f"{garbage.attempt_prefix(self._claim.job_id, self._claim.attempt)}/step-{upload.step}"
        if upload.part or upload.step <= self._highest_step:  # it must not overwrite a checkpoint that may be listed
            prefix += f"-{new_id('again')}"
        self._highest_step = max(self._highest_step, upload.step)
        fields: dict[str, Any] = upload.model_dump(exclude={"type", "folder", "part"}) | {"prefix": prefix}
        if part := upload.part:
            new = {file.sha256: name for name, file in upload.files.items() if file.sha256 not in self._keys}
            keys = {sha256: garbage.lone_key(prefix, number) for number, sha256 in enumerate(new)}
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(partial(self._put, upload), new.values(), keys.values()))
            self._keys = {
                file.sha256: keys.get(file.sha256) or self._keys[file.sha256] for file in upload.files.values()
            }
            for file in fields["files"].values():
                file["key"] = self._keys[file["sha256"]]
            fields["untouched"] = part.untouched
            self.record(AttemptWriter.commit_part, self._assignment.node, part.serial, fields, time.monotonic() - began)
        else:
            for name in upload.files:
                self._put(upload, name, f"{prefix}/{name}")
            self.record(AttemptWriter.commit_checkpoint, fields, time.monotonic() - began)
        shutil.rmtree(upload.folder, ignore_errors=True)
        if self._room is not None:
            self._make_room()

    def _put(self, upload: CheckpointReport, name: str, key: str) -> None:
        with open_within(upload.folder, name) as file:
            if os.fstat(file.fileno()).st_size != upload.files[name].size:
                raise CheckpointError(f"{name} of the checkpoint at step {upload.step} changed after it was reported")
            retry(partial(self._cluster.storage.put, key, file), self._check_open, self._tell_of_outage)

    def _make_room(self) -> None:
        """Under a quota, the next checkpoint waits until this one is counted, and those that it replaces are gone."""
        with self._changed:
            queued = self._queued
            self._changed.wait_for(lambda: self._closed or self._written >= queued)
        with suppress(PacelineError):  # the janitor will try again
            garbage.collect(self._cluster.database, self._cluster.storage)

    def _tell_of_outage(self, error: Exception) -> None:
        self.record(
            AttemptWriter.event, "storage_outage", f"Checkpoints will wait on the worker's disk, because {error}"
        )
