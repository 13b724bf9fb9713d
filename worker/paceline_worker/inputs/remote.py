"""A dataset that this worker reads through the control plane."""

import hashlib
import io
import itertools
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from paceline.errors import LimitError, MissingObjectError
from paceline.formats.files.ranged import FileListing, ListedFile, as_listed
from paceline.formats.files.streams import DataError
from paceline.plane.interface import ControlPlane, Json, ListedInput, Ticket
from paceline.plane.records import Preparing
from paceline.retries import retry
from paceline_worker.attempt.outbox import Outbox
from paceline_worker.attempt.ranges import RANGE_BYTES, in_ranges
from paceline_worker.inputs.in_place import folder_of

SMALL_FILES_AT_ONCE, LARGE_FILES_AT_ONCE = 32, 2
METER_SECONDS = 0.5
OUTAGE_EVENT_SECONDS = 60.0

Result = TypeVar("Result")


class Meter:
    """Reports the progress of work that takes long enough for someone to wonder."""

    def __init__(self, outbox: Outbox, activity: str, field: str, total: int = 0) -> None:
        self._outbox, self._about = outbox, {"activity": activity, "field": field}
        self._done, self._total = 0, total
        self._due_at, self._is_shown = time.monotonic() + METER_SECONDS, False

    def add(self, count: int) -> None:
        self._done += count
        self.set(self._done, self._total)

    def set(self, done: int, total: int) -> None:
        if self._is_shown if done >= total else time.monotonic() > self._due_at:
            self._due_at, self._is_shown = time.monotonic() + METER_SECONDS, done < total
            self._outbox.record(Preparing.model_validate(self._about | {"done_bytes": done, "total_bytes": total}))


class RemoteDataset:
    def __init__(
        self,
        plane: ControlPlane,
        ticket: Ticket,
        field: str,
        listed: ListedInput,
        outbox: Outbox,
        check: Callable[[], None],
    ) -> None:
        """Each call waits out an outage, until `check` raises."""
        self.field, self.listed = field, listed
        self._plane, self._address, self._outbox, self._check = plane, (ticket, field), outbox, check
        self._may_tell_at = 0.0

    @cached_property
    def listing(self) -> FileListing:
        """A file's version is its hash, unless the dataset was listed with versions."""
        if not (key := self.listed.listing):
            return FileListing.of(
                ListedFile(name, each["size"], each["sha256"]) for name, each in self.listed.files.items()
            )
        size = self._patiently(partial(self._plane.size, *self._address, key))
        read = partial(self._plane.read, *self._address, key)
        return FileListing(b"".join(in_ranges(lambda *span: self._patiently(partial(read, *span)), size)))

    def read(self, file: ListedFile, start: int, stop: int) -> bytes:
        """Raises DataError for a registered file that is not as listed, and MissingObjectError for an uploaded one."""
        if (stop := min(stop, file.size)) <= start:
            return b""
        stored: Json = {"key": file.name} if self.listed.listing else self.listed.files[file.name]
        at, version = stored.get("offset", 0), file.version if self.listed.listing else None  # in a checkpoint's pack
        call = partial(self._plane.read, *self._address, stored["key"], at + start, at + stop, version)
        read = partial(self._patiently, call)
        if self.listed.source:
            with as_listed(self._place(file)):
                data = read()
        else:
            data = read()
        if len(data) != stop - start:
            raise self._differs(file)
        return data

    def _place(self, file: ListedFile) -> str:
        return f"{folder_of(self.listed.source) or self.listed.source}/{file.name}"

    def _differs(self, file: ListedFile) -> DataError:
        fault = "has changed since it was registered" if self.listed.source else "is damaged in the object store"
        return DataError(f"{file.name} {fault}")

    def check(self, files: Iterable[ListedFile]) -> None:
        """Raise DataError if one of these files is not as listed."""
        _each(lambda file: self.read(file, 0, 1), files, SMALL_FILES_AT_ONCE)

    def copy(self, paths: Mapping[str, Path]) -> None:
        """Download each file to its path, unless it is there."""
        missing = {paths[file.name]: file for file in self.listing if not paths[file.name].exists()}.values()
        meter = Meter(self._outbox, "downloading", self.field, sum(file.size for file in missing))
        for are_large, threads in ((False, SMALL_FILES_AT_ONCE), (True, LARGE_FILES_AT_ONCE)):
            files = (file for file in missing if (file.size > RANGE_BYTES) == are_large)
            _each(lambda file: self._download(file, paths[file.name], meter), files, threads)
        meter.set(0, 0)

    def _download(self, file: ListedFile, path: Path, meter: Meter) -> None:
        # A draft of its own, as another attempt may be fetching the same file into the cache.
        draft, digest = path.with_name(f"draft-{secrets.token_hex(6)}"), hashlib.sha256()
        try:
            with draft.open("wb") as target:
                for block in in_ranges(partial(self.read, file), file.size):
                    self._check()
                    target.write(block)
                    digest.update(b"" if self.listed.listing else block)
                    meter.add(len(block))
            if not self.listed.listing and digest.hexdigest() != file.version:
                raise self._differs(file)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def stored_index(self, name: str) -> bytes:
        """Empty if there is none."""
        with suppress(MissingObjectError):
            index = io.BytesIO()
            while block := self._patiently(partial(self._plane.read_index, *self._address, name, index.tell())):
                index.write(block)
            return index.getvalue()
        return b""

    def store_index(self, name: str, index: bytes) -> None:
        with suppress(LimitError):  # then each worker makes its own
            self._patiently(lambda: self._plane.write_index(*self._address, name, io.BytesIO(index)))

    def _patiently(self, call: Callable[[], Result]) -> Result:
        return retry(call, self._check, self._tell_of_outage)

    def _tell_of_outage(self, error: Exception) -> None:
        if (clock := time.monotonic()) >= self._may_tell_at:
            self._may_tell_at = clock + OUTAGE_EVENT_SECONDS
            self._outbox.event("storage_outage", f"Waiting for {self.field}, because {error}")


def _each(work: Callable[[ListedFile], object], files: Iterable[ListedFile], threads: int) -> None:
    """In batches, as a million futures would take gigabytes."""
    files = iter(files)
    with ThreadPoolExecutor(threads, thread_name_prefix="download") as pool:
        while list(pool.map(work, itertools.islice(files, 64 * threads))):
            pass
