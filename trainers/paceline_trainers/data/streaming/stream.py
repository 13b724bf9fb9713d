"""A streamed dataset with its index, its windows, and the seeded sample that is read before training."""

import itertools
import json
import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from paceline.formats.files.ranged import RangedFiles
from paceline.formats.limits import Limits
from paceline.formats.shards import ShardLayout
from paceline_trainers.data.cache import Alive, Location, NumpyArray
from paceline_trainers.data.streaming.block_cache import HandedOn
from paceline_trainers.data.streaming.blocks import Decode, DecodedBlocks
from paceline_trainers.data.streaming.index import Block, Scan, index_of, patiently
from paceline_trainers.data.streaming.order import Windows
from paceline_trainers.engine.randomness import derive_seed

WINDOW_BYTES, LEAST_LANES = 1 << 30, 16
"""A window of large blocks has fewer lanes, to stay within so many stored bytes."""
RUN = 32
"""The sample takes so many rows in a run, since neighbours are what shows copies, groups and series."""

Picks = Sequence[tuple[Block, NumpyArray]]
"""Blocks in order, each with some of its rows in order."""


@dataclass(frozen=True)
class StreamFormat:
    """How one kind of file streams. A change to any of this changes the bits of jobs that resume."""

    name: str
    scan: Scan
    write: Callable[[RangedFiles, Picks, Path, Limits], Sequence[str]]
    """Writes the picked rows into a folder as an ordinary dataset, in their order, and gives its files' names."""
    block_bytes: int = 1 << 20
    lanes: int = 64
    sample_rows: int = 100_000
    least_sample_rows: int = 20_000
    """Between these two, a training set's sample is a tenth of it, so that it fits a disk that the whole does not."""
    unit: str = "row"
    """What a message calls a row's place in its file."""
    place: Callable[[RangedFiles, Block, int], str] | None = None
    """Names a row of a block, if it is no place in a file."""
    shards: ShardLayout | None = None
    """How the images lie, in shards of them."""


class Stream:
    def __init__(
        self, location: Location, form: StreamFormat, seed: int, alive: Alive, lanes: int | None = None
    ) -> None:
        """`seed` decides the windows, and with them the sample."""
        assert location.ranged
        self.name, self.files, self.form = location.name, location.ranged, form
        self.location, self._seed, self._alive = location, seed, alive
        self.index = index = index_of(location, form.name, form.scan, form.block_bytes, alive)
        self.most_lanes = min(len(index), max(LEAST_LANES, WINDOW_BYTES * len(index) // max(1, index.bytes)))
        self.lanes = lanes or min(form.lanes, self.most_lanes)
        self.windows, self.sample_rows = Windows(len(index), self.lanes, seed), form.sample_rows
        self._file = lru_cache(64)(self.files.listing.__getitem__)

    def widen(self, times: int) -> None:
        self.lanes = min(times * self.lanes, self.most_lanes)
        self.windows = Windows(len(self.index), self.lanes, self._seed)

    def name_of(self, row: int) -> str:
        (number,), (place,) = self.index.locate(np.array([row]))
        return self.place_in(self.index[number], int(place))

    def place_in(self, block: Block, row: int) -> str:
        if self.form.place:
            return self.form.place(self.files, block, row)
        return f"{self.form.unit} {block.first + row + 1} of {self._file(block.file).name}"

    def decoded(self, decode: Decode, key: object, processes: int = 0) -> DecodedBlocks:
        return DecodedBlocks(self.files, self.index, self.windows.lanes, decode, [self.form.name, key], processes)

    def sample(self, share: float = 0.1) -> tuple[Location, NumpyArray]:
        """A small dataset of rows from all over this one, and their numbers here.

        It comes from the first epoch's first windows, which are at most this share of all. So training needs the same
        bytes next, and finds them in the cache.
        """
        index, wanted, numbers = self.index, self.sample_rows, list[int]()
        for window in range(max(1, int(share * self.windows.count))):
            numbers += self.windows.blocks(0, window).tolist()
            if (seen := index.counts[numbers].sum()) >= wanted or len(numbers) >= self.most_lanes:
                break
        numbers.sort()
        picks = [(index[each], self._runs(each, wanted / seen)) for each in numbers]
        rows = np.concatenate([index.starts[each] + places for each, (_, places) in zip(numbers, picks, strict=True)])
        files = self.files if self.files.is_local else HandedOn(self.files, keeps=True)
        key = ["sample", self.form.name, self.files.listing.sha256, self._seed, numbers, wanted, bool(self.form.shards)]
        folder = patiently(lambda: self.location.decoded(key, partial(self.write_part, files, picks)), self._alive)
        name = self.name if len(rows) == index.rows else f"the sample of {self.name}"
        return replace(self.part(picks, folder), name=name, whole_rows=index.rows), rows

    def write_part(self, files: RangedFiles, picks: Picks, folder: Path) -> None:
        (folder / "files").mkdir()
        names = self.form.write(files, picks, folder / "files", self.location.limits)
        (folder / "names.json").write_text(json.dumps(list(names)))

    def part(self, picks: Picks, folder: Path) -> Location:
        """The ordinary dataset that `write_part` has made of these rows."""
        files = {name: folder / "files" / name for name in json.loads((folder / "names.json").read_text())}
        starts = list(itertools.accumulate((len(rows) for _, rows in picks), initial=0))

        def place(row: int) -> str:
            block, rows = picks[at := min(bisect_right(starts, row), len(picks)) - 1]
            return self.place_in(block, int(rows[min(row - starts[at], len(rows) - 1)]))

        return replace(self.location, cache=folder, files=files, ranged=None, place=place, shards=self.form.shards)

    def _runs(self, number: int, share: float) -> NumpyArray:
        """This share of a block's rows, in runs at even distances."""
        rows = self.index[number].rows
        if share >= 1:
            return np.arange(rows)
        length = max(1, min(RUN, int(share * rows / 8)))
        runs = math.ceil(share * rows / length)
        offset = derive_seed(self._seed, "sample", number) % max(1, rows // runs - length + 1)
        places = (np.arange(runs) * rows // runs + offset)[:, None] + np.arange(length)
        return np.unique(places[places < rows])
