"""A dataset whose files are read where they lie, a range of bytes at a time."""

import hashlib
import io
import json
import os
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import IO, NamedTuple, Self

from paceline.errors import ChangedObjectError, MissingObjectError
from paceline.formats.files.folders import read_version, version_of
from paceline.formats.files.streams import DataError, seekable

_PAGE_BYTES = 1 << 20


class ListedFile(NamedTuple):
    name: str
    size: int
    version: str
    """It changes with the file's bytes: a time of change, an ETag or a hash."""


class FileListing:
    """Files in the order of their names, as lines of JSON. A million take about 60 MB, far less than objects."""

    def __init__(self, lines: bytes) -> None:
        self.lines = lines

    @classmethod
    def of(cls, files: Iterable[ListedFile]) -> Self:
        quoted, lines = json.JSONEncoder().encode, io.BytesIO()
        lines.writelines(
            f"[{quoted(name)},{size},{quoted(version)}]\n".encode() for name, size, version in sorted(files)
        )
        return cls(lines.getvalue())

    @cached_property
    def _ends(self) -> memoryview:
        import numpy as np  # the light client has no use for it

        return np.flatnonzero(np.frombuffer(self.lines, np.uint8) == ord("\n")).data

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.lines).hexdigest()

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> ListedFile:
        index = range(len(self))[index]
        return ListedFile(*json.loads(self.lines[self._ends[index - 1] if index else 0 : self._ends[index]]))

    def __iter__(self) -> Iterator[ListedFile]:
        start = 0
        while start < len(self.lines):
            stop = self.lines.find(b"\n", start + _PAGE_BYTES) + 1 or len(self.lines)
            yield from map(ListedFile._make, json.loads(b"[%b]" % self.lines[start : stop - 1].replace(b"\n", b",")))
            start = stop

    def find(self, name: str) -> ListedFile | None:
        index = bisect_left(self, name, key=lambda file: file.name)
        return file if index < len(self) and (file := self[index]).name == name else None


def changed(place: str, is_gone: bool) -> DataError:
    fault = "is gone" if is_gone else "has changed"
    return DataError(f"{place} {fault} since its dataset was made; register or upload it again, for a new job")


@contextmanager
def as_listed(place: str) -> Iterator[None]:
    """Turn the errors of a file that is no longer as its dataset lists it into one that names it."""
    try:
        yield
    except (MissingObjectError, FileNotFoundError, NotADirectoryError) as error:
        raise changed(place, is_gone=not isinstance(error, ChangedObjectError)) from None
    except PermissionError:
        raise DataError(f"permission is denied for {place}") from None


class RangedFiles(ABC):
    """Any thread may call it, and any process that was forked from its own."""

    listing: FileListing
    is_local: bool
    """Whether the files are on this machine's file system, so that a copy of their bytes would gain nothing."""
    cache: Path
    """A folder for blocks, which the ranks on this machine share. So do the job's other datasets."""
    cache_bytes: int
    """The most that `cache` may hold."""

    @abstractmethod
    def read(self, file: ListedFile, start: int, stop: int) -> bytes:
        """It waits out any outage. Raises DataError, naming the file, if that has changed or is gone."""

    def open(self, file: ListedFile, buffer: int = 1 << 16) -> IO[bytes]:
        return seekable(partial(self.read, file), file.size, buffer)

    def stored_index(self, key: str) -> bytes | None:
        """What an earlier job of the same user stored for this version of the dataset, on any worker."""
        return None

    def store_index(self, key: str, index: bytes) -> None:  # noqa: B027 - with no service, there is nowhere to
        """`key` must stand for all that decides the index, beside the files."""

    def indexing(self, done: int, total: int) -> None:  # noqa: B027
        """Say how many of the files' bytes the index covers so far. It may be called often."""


class PlainFiles(RangedFiles):
    """Files on this machine, as they are now."""

    is_local = True

    def __init__(self, paths: Mapping[str, Path], cache: Path, cache_bytes: int = 1 << 30) -> None:
        self.cache, self.cache_bytes = cache, cache_bytes
        self._paths = {name: os.path.realpath(path) for name, path in paths.items()}
        found = ((name, path.stat()) for name, path in paths.items())
        self.listing = FileListing.of(ListedFile(name, status.st_size, version_of(status)) for name, status in found)

    def read(self, file: ListedFile, start: int, stop: int) -> bytes:
        with as_listed(path := self._paths[file.name]):
            return read_version(path, file.version, start, stop)
