"""The user's own Dataset, drawn in the order of a stream, so that it needs only a few of its blocks at a time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.own import DatasetSource
from paceline_trainers.data.streaming.order import RowOrder, Windows
from paceline_trainers.engine import TrainingError
from paceline_trainers.engine.batches import Drawing, OrderedSource, OwnSampler

BLOCK_ROWS, LANES = 1024, 64
HELD_OUT_ROWS = 10_000


class OwnBlocks:
    """A Dataset may give `blocks`, the rows of each of its shards, and `lanes`, how many it can keep open."""

    def __init__(self, dataset: Any, seed: int) -> None:
        rows, lanes = len(dataset), getattr(dataset, "lanes", LANES)
        counts = np.asarray(getattr(dataset, "blocks", np.diff([*range(0, rows, BLOCK_ROWS), rows])))
        if counts.ndim != 1 or counts.dtype.kind not in "iu" or (counts < 0).any() or counts.sum() != rows:
            raise TrainingError("user_code", f"the Dataset's `blocks` must be numbers of rows that add up to {rows:,}")
        if not isinstance(lanes, int) or lanes < 1:
            raise TrainingError("user_code", f"the Dataset's `lanes` must be a whole number from 1, and is {lanes!r}")
        self.edges = np.concatenate([[0], np.cumsum(counts[counts > 0], dtype=np.int64)])
        self.windows = Windows(len(self.edges) - 1, lanes, seed)

    def in_first_window(self, rows: NumpyArray) -> NumpyArray:
        """Of these rows, which are in order."""
        cuts = np.searchsorted(rows, self.edges)
        return np.concatenate([rows[cuts[block] : cuts[block + 1]] for block in self.windows.blocks(0, 0)])

    def bounded(self, training: NumpyArray, held_out: NumpyArray) -> tuple[NumpyArray, NumpyArray]:
        """Only rows of one window stay held out, since scoring any others would open every block."""
        if not len(kept := self.in_first_window(held_out)):
            return training, held_out
        kept = kept[:: -(-len(kept) // HELD_OUT_ROWS)]
        return np.delete(np.arange(self.edges[-1]), kept), kept


class OrderedDatasetSource(DatasetSource, OrderedSource):
    def __init__(self, dataset: Any, rows: NumpyArray, targets: Tensor | None, workers: int, blocks: OwnBlocks) -> None:
        super().__init__(dataset, rows, targets, workers)
        self.sample = DatasetSource(dataset, blocks.in_first_window(rows), targets)
        self._windows, self._counts = blocks.windows, np.diff(np.searchsorted(rows, blocks.edges))

    def to(self, device: torch.device) -> None:
        super().to(device)
        self.sample.to(device)

    def sampler(self, drawing: Drawing) -> OwnSampler:
        order = RowOrder(self._counts, self._windows, drawing.seed, drawing.batch_size)
        return OwnSampler(order.batches_per_pass, lambda number: torch.from_numpy(order.rows(number)))
