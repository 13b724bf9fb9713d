"""A streamed dataset's training rows, as a source. A thread has the coming batches ready before the step asks."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from paceline.formats.files.streams import DataError
from paceline_trainers.data.cache import Alive, NumpyArray
from paceline_trainers.data.streaming.blocks import THREADS, DecodedBlocks
from paceline_trainers.data.streaming.index import awaited, patiently
from paceline_trainers.data.streaming.order import RowOrder
from paceline_trainers.data.streaming.records import Records, batch_of
from paceline_trainers.data.streaming.stream import Stream
from paceline_trainers.engine import Batch, Source, TrainingError
from paceline_trainers.engine.batches import CompactSource, Drawing, OrderedSource, OwnSampler, send

STRETCH_BYTES, STRETCH_BATCHES = 1 << 21, 64
"""Batches are gathered several at a time, since each visit to a block costs as much as many rows."""

Ready = dict[bytes, Callable[[], Batch]]
"""Chunks, by their indices."""


class StreamSource(CompactSource, OrderedSource):
    """Its indices count the dataset's rows, less those that the sample showed not to be training rows.

    Another row that turns out not to be one keeps its place in the order, and its batch is shorter by it.
    """

    def __init__(
        self,
        stream: Stream,
        blocks: DecodedBlocks,
        sample: Source,
        left_out: NumpyArray,
        alive: Alive,
        encoders: Mapping[str, nn.Module] | None = None,
        collate: Callable[[Records], Batch] | None = None,
    ) -> None:
        """`left_out` are rows of the dataset, in order. `collate` runs in threads, on this rank's chunks alone."""
        super().__init__(encoders or {})
        self.sample, self._stream, self._blocks, self._alive, self.collate = sample, stream, blocks, alive, collate
        index = stream.index
        self._counts = index.counts - np.bincount(index.locate(left_out)[0], minlength=len(index))
        self._skips = left_out - np.arange(len(left_out))
        self._ahead, self._collating = ThreadPoolExecutor(1, "batches"), ThreadPoolExecutor(THREADS, "collate")
        self._stretches: dict[tuple[RowOrder, int], Future[tuple[dict[int, Tensor], Ready]]] = {}
        self._ready: list[Ready] = []
        self._in_use: list[tuple[int, int]] = []

    def __len__(self) -> int:
        return self._stream.index.rows - len(self._skips)

    @cached_property
    def widest(self) -> int:
        return int(getattr(self.sample, "widest", 0))

    def name_of(self, index: int) -> str:
        return self._stream.name_of(int(self._rows(np.array([index]))[0]))

    def to(self, device: torch.device) -> None:
        super().to(device)
        self.sample.to(device)

    def sampler(self, drawing: Drawing) -> OwnSampler:
        order = RowOrder(self._counts, self._stream.windows, drawing.seed, drawing.batch_size)
        return OwnSampler(order.batches_per_pass, partial(self._draw, order, drawing))

    def records(self, indices: Tensor) -> Records:
        """Any rows. Those of the batch that was drawn last need no reading."""
        return patiently(lambda: self._blocks.gather(self._rows(indices.cpu().numpy())), self._alive)

    def fetch_compact(self, indices: Tensor) -> Batch:
        key = indices.cpu().numpy().tobytes()
        ready = next((each[key] for each in self._ready if key in each), None)
        try:
            batch = ready() if ready else (self.collate or batch_of)(self.records(indices))
        except DataError as error:
            raise TrainingError("data", str(error)) from error
        return Batch({name: send(each.clone(), self._device) for name, each in batch.items()})

    def close(self) -> None:
        self._ahead.shutdown(wait=False, cancel_futures=True)
        self._blocks.close()
        self._ahead.shutdown()
        self._collating.shutdown(cancel_futures=True)
        getattr(self.collate, "close", lambda: None)()

    def _rows(self, indices: NumpyArray) -> NumpyArray:
        return np.asarray(indices + np.searchsorted(self._skips, indices, "right"))

    def _draw(self, order: RowOrder, drawing: Drawing, number: int) -> Tensor:
        index = self._stream.index
        row_bytes = max(1, index.bytes // index.rows, self.widest)  # an image may decode to far more than it takes
        most = STRETCH_BYTES * (8 if self.collate else 1)  # images lie in many more blocks
        length = max(1, min(STRETCH_BATCHES, most // (row_bytes * drawing.batch_size)))
        stretch, at = divmod(number, length)
        if not at or (order, stretch) not in self._stretches:
            end, earlier = max(drawing.expected(), number + 1), self._stretches
            self._stretches = {
                (order, each): earlier.get((order, each))
                or self._ahead.submit(self._prepare, order, drawing, range(max(number, each * length), stop), end)
                for each in (stretch, stretch + 1)
                if (stop := min(end, (each + 1) * length)) > each * length
            }
        try:
            batches, ready = awaited(self._stretches[order, stretch], self._alive)
        except DataError as error:
            raise TrainingError("data", str(error)) from error
        if number not in batches:  # the job draws more than was expected
            del self._stretches[order, stretch]
            return self._draw(order, drawing, number)
        if not self._ready or self._ready[0] is not ready:
            self._ready = [ready, *self._ready[:1]]
        return batches[number]

    def _prepare(self, order: RowOrder, drawing: Drawing, numbers: range, end: int) -> tuple[dict[int, Tensor], Ready]:
        windows = list(dict.fromkeys(each for number in numbers for each in order.windows_of(number)))
        following, first_use = order.following(*windows[-1])
        # The stretch before is still being trained on, and `records` may be asked for its rows.
        behind, self._in_use = [each for each in self._in_use if each not in windows], list(windows)
        windows += behind or [following] * (first_use < end)
        self._blocks.hold(*(order.windows.blocks(*each).tolist() for each in windows))
        drawn = [order.rows(number) for number in numbers]
        kept = np.split(self._blocks.kept(self._rows(np.concatenate(drawn))), _cuts(drawn))
        batches = {
            number: torch.from_numpy(rows[mask] if mask.any() else self._stand_in(order, number))
            for number, rows, mask in zip(numbers, drawn, kept, strict=True)
        }
        chunks = [chunk.numpy() for batch in batches.values() for chunk in drawing.own_chunks(batch)]
        records = self._blocks.gather(self._rows(np.concatenate(chunks)))
        whole, ready = None if self.collate else batch_of(records), Ready()
        for chunk, start in zip(chunks, [0, *_cuts(chunks)], strict=True):
            if self.collate:
                ready[chunk.tobytes()] = self._collating.submit(self.collate, records.slice(start, len(chunk))).result
            elif whole is not None:
                ready[chunk.tobytes()] = partial(whole.chunk, start, start + len(chunk))
        return batches, ready

    def _stand_in(self, order: RowOrder, number: int) -> NumpyArray:
        """A step needs a row. If all of a batch's are dropped, it borrows the next one that is not."""
        for later in range(number + 1, number + 2 * order.batches_per_pass):
            if (kept := self._blocks.kept(self._rows(rows := order.rows(later)))).any():
                return np.asarray(rows[kept][:1])
        raise DataError(f"{self._stream.name} has no row to train on")


def _cuts(pieces: Sequence[NumpyArray]) -> list[int]:
    return list(itertools.accumulate(map(len, pieces)))[:-1]
