"""The order of a streamed dataset's rows: a pure function of its blocks' sizes, the seed and the epoch.

The blocks are cut, in the order of the files, into *lanes* of equal length. A *window* takes one block from each lane,
at random, and its rows are shuffled. So each window is a stratified sample, even of files that are sorted by class.
"""

import math
from functools import lru_cache

import numpy as np

from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.splits.fingerprints import mixed
from paceline_trainers.engine.randomness import derive_seed, permutation


class Windows:
    """Deals so many blocks to windows of up to `lanes`, anew for each epoch."""

    def __init__(self, blocks: int, lanes: int, seed: int) -> None:
        self._blocks, self._seed = blocks, seed
        self.count = math.ceil(blocks / lanes)
        self.lanes = math.ceil(blocks / self.count)
        self.dealt = lru_cache(2)(self._deal)

    def _deal(self, epoch: int) -> NumpyArray:
        """(windows, lanes) of block numbers. Where the last lane falls short, they are past the last block."""
        numbers = np.arange(self.lanes * self.count, dtype=np.uint64).reshape(self.lanes, self.count)
        lots = mixed(numbers ^ np.uint64(derive_seed(self._seed, "windows", epoch)))
        return np.asarray((lots.argsort(1) + self.count * np.arange(self.lanes)[:, None]).T)

    def blocks(self, epoch: int, window: int) -> NumpyArray:
        numbers = self.dealt(epoch)[window]
        return np.asarray(numbers[numbers < self._blocks])


class RowOrder:
    """Maps the places of an epoch to rows. Its arrays are as long as the blocks or as one window, never as the rows."""

    def __init__(self, counts: NumpyArray, windows: Windows, seed: int, batch_size: int) -> None:
        """`counts` are the rows of each block."""
        self.windows, self._seed, self._batch_size = windows, seed, batch_size
        self._counts = np.pad(counts, (0, windows.count * windows.lanes - len(counts)))
        self._starts = np.cumsum(counts) - counts
        self._rows = int(counts.sum())
        self.batches_per_pass = math.ceil(self._rows / batch_size)
        self._edges, self._shuffled = lru_cache(2)(self._find_edges), lru_cache(2)(self._shuffle)

    def _find_edges(self, epoch: int) -> NumpyArray:
        return np.concatenate([[0], np.cumsum(self._counts[self.windows.dealt(epoch)].sum(1))])

    def _shuffle(self, epoch: int, window: int) -> NumpyArray:
        counts = self._counts[blocks := self.windows.blocks(epoch, window)]
        rows = np.arange(counts.sum()) + np.repeat(self._starts[blocks] - (np.cumsum(counts) - counts), counts)
        return np.asarray(rows[permutation(len(rows), self._seed, "order", epoch, window).numpy()])

    def _places(self, number: int) -> tuple[int, int, int]:
        """A batch's epoch, and its first place and its end. A tiny last batch takes rows from the one before."""
        epoch, index = divmod(number, self.batches_per_pass)
        size, last = self._batch_size, self.batches_per_pass - 1
        cut = max(0, min(last * size, self._rows - size // 2))
        start = cut if index == last and last else index * size
        return epoch, start, self._rows if index == last else min(cut, start + size)

    def windows_of(self, number: int) -> list[tuple[int, int]]:
        """Those that the n-th batch ever drawn takes its rows from, each with its epoch."""
        epoch, start, stop = self._places(number)
        first, last = np.searchsorted(self._edges(epoch), [start, stop - 1], "right") - 1
        return [(epoch, window) for window in range(first, last + 1)]

    def following(self, epoch: int, window: int) -> tuple[tuple[int, int], int]:
        """The next window, and the first batch that needs it."""
        epoch, window = divmod(epoch * self.windows.count + window + 1, self.windows.count)
        return (epoch, window), epoch * self.batches_per_pass + int(self._edges(epoch)[window]) // self._batch_size

    def rows(self, number: int) -> NumpyArray:
        """Of the n-th batch ever drawn."""
        epoch, start, stop = self._places(number)
        edges = self._edges(epoch)
        return np.concatenate(
            [
                self._shuffled(epoch, window)[max(0, start - edges[window]) : stop - edges[window]]
                for _, window in self.windows_of(number)
            ]
        )
