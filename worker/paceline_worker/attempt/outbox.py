"""Carries an attempt's records to the database and its checkpoints to storage, while training goes on.

Records are written in order. A checkpoint's row joins them once its last byte is stored, so it is never
listed before its files, or before the metrics that it covers. Through an outage both queues just wait.
"""

import hashlib
import io
import itertools
import logging
import os
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import IO, Any

from paceline.errors import PacelineError
from paceline.formats.checkpoint import CheckpointError
from paceline.plane.interface import Assignment, ControlPlane, Json, SupersededError, Ticket
from paceline.plane.records import (
    MAX_STEP_BYTES,
    MAX_STEPS,
    ArtifactReport,
    EventReport,
    LogCut,
    MetricsReport,
    Printed,
    ProgressReport,
    Record,
    StoredShard,
    StoredStep,
    SystemSample,
)
from paceline.plane.retention import surplus, surplus_of_shards
from paceline.retries import retry
from paceline_worker.attempt import packs
from paceline_worker.attempt.leaks import SecretFinder
from paceline_worker.attempt.log import AttemptLog
from paceline_worker.disk import open_within
from paceline_worker.lines import MASK
from paceline_worker.messages import CheckpointReport

log = logging.getLogger(__name__)

MAX_BATCH = 2000
REST = 4
"""After a batch or a checkpoint, its lane rests so many times as long as it took. That leaves the servers to others."""
MAX_RECORDS_REST, MAX_CHECKPOINTS_REST = 0.25, 1.0
_PLACE = ("key", "offset", "pack")


class _AbandonedError(Exception):
    pass


class Outbox:
    def __init__(self, plane: ControlPlane, ticket: Ticket, keep_last: int, assignment: Assignment) -> None:
        self.error: Exception | None = None
        """What stopped the deliveries, if anything has."""
        self._plane, self._ticket = plane, ticket
        self._assignment = assignment
        self._room = room = assignment.room
        self._places: dict[str, Json] = {}
        """By their hashes, the files that the next checkpoint need not store again."""
        self._finder = SecretFinder({})
        self._secrets_in: dict[str, str | None] = {}
        """By their hashes, the files that have been searched, each with the secret that it holds."""
        self._private_before: Json = {}
        """The private files of the checkpoint that the attempt resumes from."""
        self._told_of_secret = False
        self._log = AttemptLog(self.record, room)
        self._keep_last = keep_last
        self._changed = threading.Condition()
        self._records: list[Record] = []
        self._uploads: list[CheckpointReport] = []
        self._steps: list[tuple[str, bytes]] = []
        self._step_sizes: dict[str, int] = {}
        """Of the compiled steps that have been queued."""
        self._newest: dict[str | None, Record] = {}
        self._stored = self._listed = 0
        """Counts of checkpoints."""
        self._over_quota = self._flushing = False
        self._awaited = False
        """Another worker, a checkpoint or the job's start waits for one of the records."""
        self._busy = 0
        self._closed = False
        for lane in (self._write_records, self._store_checkpoints, self._store_steps):
            threading.Thread(target=copy_context().run, args=[self._guarded, lane], name="outbox", daemon=True).start()

    def record(self, record: Record) -> None:
        """Between two events or checkpoints, only the newest progress is kept, and the newest of each artifact."""
        with self._changed:
            if isinstance(record, ProgressReport | ArtifactReport):
                self._newest[getattr(record, "name", None)] = record
            elif isinstance(record, MetricsReport | Printed | SystemSample):
                self._records.append(record)
            else:
                self._records += [*self._newest.values(), record]
                self._newest = {}
                self._awaited |= not isinstance(record, EventReport | LogCut)
            self._changed.notify_all()

    def event(self, kind: str, message: str, step: int | None = None) -> None:
        self.record(EventReport(kind=kind, message=message, step=step))

    def log(self, rank: int, lines: list[str]) -> None:
        self._log.add(rank, lines)

    def resumed_from(self, files: Json) -> None:
        self._places = {file["sha256"]: {key: file[key] for key in _PLACE if key in file} for file in files.values()}
        self._secrets_in = {file["sha256"]: None for file in files.values() if file.get("private") is False}
        self._private_before = {name: file for name, file in files.items() if file.get("private")}

    def watch_for(self, secrets: Mapping[str, str], resumed: Path) -> None:
        """Mark the files that hold one of these as private. `resumed` has the files of `resumed_from`, if any."""
        self._finder = SecretFinder(secrets)
        # A file that lacks them holds a value that has been replaced since, and may keep it however it is changed.
        before = self._private_before.items()
        self._private_before = {
            name: file for name, file in before if file["private"] != name or not self._search(resumed, name)
        }

    def checkpoint(self, report: CheckpointReport, below: Path) -> None:
        """Queue a checkpoint, whose files must lie in a folder of their own directly `below` the given one."""
        folder = (below / report.folder).resolve()
        names = () if report.shard and report.shard.by_hash else report.files  # each is checked when it is opened, too
        inside = all((folder / name).resolve().is_relative_to(folder) for name in names)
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

    def compiled_step(self, name: str, folder: Path) -> None:
        """Queue one for the job's later attempts, if it fits. Several ranks may name the same."""
        if name in self._step_sizes or len(self._step_sizes) >= MAX_STEPS:
            return
        most = MAX_STEP_BYTES if self._room is None else min(MAX_STEP_BYTES, self._room)
        room = most - sum(self._step_sizes.values())
        self._step_sizes[name] = 0
        with suppress(OSError), open_within(folder, name) as file:
            if (size := os.fstat(file.fileno()).st_size) <= room:
                self._step_sizes[name], code = size, file.read(size)
                with self._changed:
                    self._steps.append((name, code))
                    self._changed.notify_all()

    def _surplus(self, keep_last: int) -> list[CheckpointReport]:
        if not self._shares_checkpoints:
            return surplus(self._uploads, keep_last)
        serials = [each.shard.serial for each in self._uploads if each.shard and each.shard.of_ranks]
        return surplus_of_shards(self._uploads, serials, keep_last) if len(serials) == len(self._uploads) else []

    @property
    def _shares_checkpoints(self) -> bool:
        """Other workers' shards are of no use without this one's."""
        return self._assignment.nodes > 1 and any(each.shard for each in self._uploads)

    def flush(self, seconds: float) -> bool:
        """Once the workload has ended, wait for all to be delivered. Returns False if that takes longer."""
        self._log.flush()
        with self._changed:
            if self._over_quota:
                dropped = self._surplus(1)
                self._uploads = [each for each in self._uploads if each not in dropped]
            self._flushing = True
            self._changed.notify_all()
            return self._changed.wait_for(
                lambda: (
                    bool(self.error)
                    or not (self._records or self._newest or self._uploads or self._steps or self._busy)
                ),
                seconds,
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
                log.exception("Could not deliver for %s", self._ticket.job_id)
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
        for number in itertools.count(1):
            with self._changed:
                self._await(lambda: self._records or self._newest)
                self._records, self._newest = [*self._records, *self._newest.values()], {}
                batch, self._records = self._records[:MAX_BATCH], self._records[MAX_BATCH:]
                self._awaited &= bool(self._records)
            began = time.monotonic()
            self._over_quota |= retry(partial(self._plane.report, self._ticket, number, batch), self._check_open)
            self._listed += sum(isinstance(each, StoredShard) for each in batch)
            self._done()
            self._rest(began, MAX_RECORDS_REST, lambda: len(self._records) >= MAX_BATCH)

    def _rest(self, began: float, longest: float, is_urgent: Callable[[], bool]) -> None:
        with self._changed:
            pause = min(REST * (time.monotonic() - began), longest)
            if not self._changed.wait_for(lambda: self._closed or self._flushing or is_urgent(), pause):
                pause = self._plane.pace() - pause
                self._changed.wait_for(lambda: self._closed or self._flushing or is_urgent() or self._awaited, pause)

    def _store_steps(self) -> None:
        for number in itertools.count():
            with self._changed:
                self._await(lambda: self._steps)
                name, code = self._steps.pop(0)
            save = f"compiled-{self._assignment.node}-{number}"
            with suppress(PacelineError):  # the job can do without
                key = retry(partial(self._plane.write, self._ticket, save, 0, io.BytesIO(code)), self._check_open)
                self.record(StoredStep(name=name, size=len(code), sha256=hashlib.sha256(code).hexdigest(), key=key))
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
                    retry(partial(self._plane.abandon, self._ticket))
            self._done()

    def _store(self, upload: CheckpointReport) -> None:
        began, node, shard = time.monotonic(), self._assignment.node, upload.shard
        self._stored += 1
        fields: dict[str, Any] = upload.model_dump(exclude={"type", "folder", "shard"})
        if self._finder:
            self._mark_private(upload, fields["files"])
        self._store_new_files(upload, f"step-{upload.step}-{node}-{self._stored}")
        for file in fields["files"].values():
            file |= self._places[file["sha256"]]
        record = StoredShard(
            serial=shard.serial if shard else self._stored,
            node=node,
            shards=self._assignment.nodes if shard else 1,
            fields=fields | {"untouched": shard.untouched if shard else []},
            if_changed=bool(shard and not shard.of_ranks),
            upload_seconds=time.monotonic() - began,
        )
        self.record(record)
        shutil.rmtree(upload.folder, ignore_errors=True)
        self._await_listing(began)

    def _store_new_files(self, upload: CheckpointReport, save: str) -> None:
        names = {file.sha256: name for name, file in upload.files.items()}
        sizes = {sha256: upload.files[name].size for sha256, name in names.items()}
        at_hand = not upload.shard or upload.shard.by_hash or upload.shard.of_ranks
        places = packs.still_useful(self._places, sizes) if at_hand else dict(self._places)
        objects = list(packs.objects({sha256: size for sha256, size in sizes.items() if sha256 not in places}))

        def put(number: int, hashes: list[str]) -> str:
            first, *others = (names[sha256] for sha256 in hashes)
            with _joined(upload, [first, *others]) if others else _opened(upload, first) as file:
                write = partial(self._plane.write, self._ticket, save, number, file)
                return retry(write, self._check_open, self._tell_of_outage)

        with ThreadPoolExecutor(4) as pool:
            keys = list(pool.map(put, itertools.count(), objects))
        for key, hashes in zip(keys, objects, strict=True):
            *offsets, total = itertools.accumulate(map(sizes.__getitem__, hashes), initial=0)
            for sha256, offset in zip(hashes, offsets, strict=True):
                places[sha256] = {"key": key} | ({"offset": offset, "pack": total} if len(hashes) > 1 else {})
        self._places = places

    def _mark_private(self, upload: CheckpointReport, files: Json) -> None:
        """`private` is False, or the name that others than the owner see in the file's place."""
        known, self._secrets_in = self._secrets_in, {}
        older = {file["sha256"] for name, file in self._private_before.items() if file["private"] == name}
        for name, file in files.items():
            if (sha256 := file["sha256"]) not in known:
                self._check_open()
                known[sha256] = self._search(upload.folder, upload.local_name(name))
            secret = self._secrets_in[sha256] = known[sha256]
            if self._finder.in_bytes(name.encode()):
                file["private"] = MASK
            elif before := self._private_before.get(name):
                file["private"] = before["private"]
            else:
                file["private"] = name if secret or sha256 in older else False
            if secret and not self._told_of_secret:
                self._told_of_secret = True
                message = f"{file['private']} holds the secret {secret}. Only the job's owner gets such files."
                self.event("private", message)

    def _search(self, folder: Path, name: str) -> str | None:
        """A prediction job's folder lacks the files that were stored before."""
        with suppress(FileNotFoundError), open_within(folder, name) as file:
            return self._finder.in_file(file)
        return None

    def _await_listing(self, began: float) -> None:
        """A job may save faster than checkpoints can be listed. Those that wait here are dropped if they are surplus.

        Under a quota, the next one also waits until those that this one replaces are gone.
        """
        has_quota = self._room is not None
        with self._changed:
            self._changed.wait_for(
                lambda: self._closed or self._listed >= self._stored or (self._flushing and not has_quota)
            )
        if has_quota:
            with suppress(PacelineError):  # the janitor will try again
                self._plane.make_room(self._ticket)
        self._rest(began, MAX_CHECKPOINTS_REST, lambda: self._shares_checkpoints)

    def _tell_of_outage(self, error: Exception) -> None:
        self.event("storage_outage", f"Checkpoints will wait on the worker's disk, because {error}")


def _opened(upload: CheckpointReport, name: str) -> IO[bytes]:
    file = open_within(upload.folder, upload.local_name(name))
    if os.fstat(file.fileno()).st_size != upload.files[name].size:
        file.close()
        raise CheckpointError(f"{name} of the checkpoint at step {upload.step} changed after it was reported")
    return file


def _joined(upload: CheckpointReport, names: list[str]) -> IO[bytes]:
    pack = io.BytesIO()
    for name in names:
        with _opened(upload, name) as file:
            pack.write(file.read(upload.files[name].size))
    return pack
