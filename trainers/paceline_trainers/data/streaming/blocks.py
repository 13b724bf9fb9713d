"""Decodes blocks ahead of their use, once for all of a worker's ranks."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa

from paceline.formats.files.ranged import RangedFiles
from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.forked import Forked
from paceline_trainers.data.streaming.block_cache import HandedOn, key_of
from paceline_trainers.data.streaming.index import Block, Index
from paceline_trainers.data.streaming.records import KEPT, Records, array_of, deserialized, serialized

Decode = Callable[[RangedFiles, Block], Records]
"""Gives a record for each of the block's rows, with the same columns for every block. It must draw nothing random."""
THREADS = 4
MAPPED_WINDOWS = 3
"""With a cache of fewer windows, a rank holds its blocks in its own memory."""


class DecodedBlocks:
    """The blocks that a rank holds, and those that are on their way. Any thread may call it."""

    def __init__(
        self, files: RangedFiles, index: Index, lanes: int, decode: Decode, key: object, processes: int = 0
    ) -> None:
        """`key` is JSON that stands for all that decides what `decode` gives. `processes` suit Python-bound work."""
        self.index, self._files, self._decode = index, HandedOn(files, keeps=False), decode
        self._key, self._mapped = key_of(files.listing.sha256, key), files.cache_bytes // (MAPPED_WINDOWS * lanes)
        self._processes = Forked(partial(decode, self._files), processes) if processes else None
        self._threads = ThreadPoolExecutor(max(THREADS, processes), "blocks")
        self._held: dict[int, Future[tuple[Records, NumpyArray | None]]] = {}
        self._lock = threading.Lock()

    def hold(self, *windows: Sequence[int]) -> None:
        """Start on these blocks, the first window first, and let go of all others."""
        with self._lock:
            earlier, self._held = self._held, {}
            for numbers in windows:
                # Each rank begins elsewhere, so that they share the work and do not queue for each block.
                for number in np.roll(numbers, hash((os.getpid(), 0)) % len(numbers)).tolist():
                    if number not in self._held:
                        known = earlier.pop(number, None)
                        self._held[number] = known or self._threads.submit(self._load, number)
        for future in earlier.values():
            future.cancel()

    def records(self, number: int) -> Records:
        return self._get(number)[0]

    def kept(self, rows: NumpyArray) -> NumpyArray:
        """For each of these rows of the dataset, whether it is trained on."""
        blocks, places = self.index.locate(rows)
        kept = np.ones(len(rows), bool)
        for number in np.unique(blocks).tolist():
            if (mask := self._get(number)[1]) is not None:
                kept[blocks == number] = mask[places[blocks == number]]
        return kept

    def gather(self, rows: NumpyArray) -> Records:
        """These rows of the dataset, in this order."""
        blocks, places = self.index.locate(rows[order := np.argsort(rows)])
        numbers, starts = np.unique(blocks, return_index=True)
        pieces = zip(numbers.tolist(), np.split(places, starts[1:]), strict=True)
        return pa.concat_batches([self.records(number).take(each) for number, each in pieces]).take(np.argsort(order))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        if self._processes:
            self._processes.close()
        self._held = {}

    def _get(self, number: int) -> tuple[Records, NumpyArray | None]:
        future = self._held.get(number)
        return future.result() if future and not future.cancelled() else self._load(number)

    def _load(self, number: int) -> tuple[Records, NumpyArray | None]:
        block, cache = self.index[number], self._files.blocks
        with cache.making(key := key_of(self._key, block)):
            if (stored := cache.get(key, self._mapped)) is None:
                made = self._processes(block) if self._processes else self._decode(self._files, block)
                assert made.num_rows == block.rows
                cache.put(key, stored := serialized(made))
                stored = (len(stored) <= self._mapped and cache.get(key, self._mapped)) or stored
        records = deserialized(stored)
        kept = array_of(records[KEPT]) if KEPT in records.schema.names else None
        return records, None if kept is None or kept.all() else kept
