"""Where a dataset's blocks lie. It is made once for each version of a dataset."""

import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from paceline.formats.files.ranged import ListedFile, RangedFiles
from paceline.formats.files.streams import DataError
from paceline_trainers.data.cache import Alive, Location, NumpyArray

T = TypeVar("T")
MOST_BLOCKS = 1 << 20
"""Blocks grow so that a dataset has about this many at most, unless its files are smaller still."""
READERS = 8
"""Threads that wait for bytes."""


class Block(NamedTuple):
    """A run of rows that can be read by itself."""

    file: int
    """Its place in the dataset's listing."""
    start: int
    stop: int
    """The bytes that it takes."""
    first: int
    """The number of rows that come before it in its file."""
    rows: int


Scan = Callable[[RangedFiles, int, dict[str, Any]], Iterable[Block]]
"""Finds the blocks, in order and of about so many bytes. What it puts in the dict becomes the index's `extra`."""
_BLOCK = np.dtype([(name, "<i8") for name in Block._fields])


class Index:
    """The rows of the whole dataset are numbered through its blocks, from 0."""

    def __init__(self, blocks: NumpyArray, extra: dict[str, Any]) -> None:
        self._blocks, self.extra = blocks, extra
        self.counts: NumpyArray = blocks["rows"]
        self.starts = np.concatenate([[0], np.cumsum(self.counts)])
        self.rows, self.bytes = int(self.starts[-1]), int((blocks["stop"] - blocks["start"]).sum())

    @classmethod
    def of(cls, blocks: Iterable[Block], extra: dict[str, Any]) -> "Index":
        return cls(np.fromiter((tuple(each) for each in blocks if each.rows), _BLOCK), extra)

    @classmethod
    def from_bytes(cls, stored: bytes) -> "Index":
        with np.load(io.BytesIO(stored)) as arrays:
            return cls(arrays["blocks"], json.loads(arrays["extra"].tobytes()))

    def to_bytes(self) -> bytes:
        extra = np.frombuffer(json.dumps(self.extra).encode(), np.uint8)
        np.savez_compressed(stored := io.BytesIO(), blocks=self._blocks, extra=extra)
        return stored.getvalue()

    def __len__(self) -> int:
        return len(self._blocks)

    def __getitem__(self, number: int) -> Block:
        return Block(*self._blocks[number].tolist())

    def locate(self, rows: NumpyArray) -> tuple[NumpyArray, NumpyArray]:
        """Each row's block, and its place in that block."""
        blocks = np.searchsorted(self.starts, rows, "right") - 1
        return blocks, rows - self.starts[blocks]


def index_of(location: Location, name: str, scan: Scan, block_bytes: int, alive: Alive) -> Index:
    """`name` stands for `scan`, and must change when its result would."""
    files = location.ranged
    assert files

    def make() -> bytes:
        size, extra = max(block_bytes, sum(each.size for each in files.listing) // MOST_BLOCKS), dict[str, Any]()
        return Index.of(scan(files, size, extra), extra).to_bytes()

    if not len(index := Index.from_bytes(stored_once(location, f"{name}-{block_bytes}", make, alive))):
        raise DataError(f"{location.name} has no rows")
    return index


def stored_once(location: Location, key: str, make: Callable[[], bytes], alive: Alive) -> bytes:
    """What `make` gave to this or an earlier job for this version of the dataset. One rank on a worker calls it."""
    files = location.ranged
    assert files

    def write(folder: Path) -> None:
        if (stored := files.stored_index(key)) is None:
            files.store_index(key, stored := make())
        (folder / "index").write_bytes(stored)

    folder = patiently(lambda: location.decoded(["index", key, files.listing.sha256], write), alive)
    return (folder / "index").read_bytes()


def scan_files(
    files: RangedFiles, numbers: Sequence[int], scan: Callable[[int, ListedFile], Iterable[Block]]
) -> Iterator[Block]:
    """The blocks of these files of the listing. Several are scanned at once."""
    done, total = 0, sum(files.listing[number].size for number in numbers)
    with ThreadPoolExecutor(READERS, "index") as pool:
        for at in range(0, len(numbers), 64 * READERS):
            some = numbers[at : at + 64 * READERS]
            found = pool.map(lambda number: list(scan(number, files.listing[number])), some)
            for number, blocks in zip(some, found, strict=True):
                yield from blocks
                files.indexing(done := done + files.listing[number].size, total)


def awaited(future: "Future[T]", alive: Alive) -> T:
    """Waiting for data is no hang, however slow the store is."""
    while not future.done():
        wait([future], timeout=0.25)
        alive()
    return future.result()


def patiently(work: Callable[[], T], alive: Alive) -> T:
    with ThreadPoolExecutor(1, "reading") as pool:
        return awaited(pool.submit(work), alive)
