"""Fills rows of `max_tokens` with whole documents. A chunk's documents then go through the model end to end."""

import heapq
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline_trainers.data.cache import Alive, NumpyArray
from paceline_trainers.data.streaming.records import Records
from paceline_trainers.data.streaming.source import StreamSource
from paceline_trainers.data.text.tokens import Padding, TokenSource
from paceline_trainers.engine import Batch, Run
from paceline_trainers.engine.batches import Drawing, OrderedSource, OwnSampler

FEWEST_ROWS = 320
"""At the default batch size, these give a small dataset's three epochs the 120 steps that tuning needs."""


def row_length(tokens: float, longest: int, most: int) -> int:
    """The default for a dataset of so many tokens. It is a power of two, or `most`, and splits no further document."""
    return min(most, 2 ** max(math.ceil(math.log2(longest)), math.floor(math.log2(tokens / FEWEST_ROWS))))


def rows_for(lengths: NumpyArray, max_tokens: int, fewest: int = 0, alive: Alive = lambda: None) -> NumpyArray:
    """Each document's row. From the longest down, each goes into the emptiest row, or else begins a new one.

    So the rows come out about equally full, and each has long documents and short ones.
    """
    count = min(len(lengths), max(fewest, math.ceil(lengths.sum() / max_tokens)))
    filled, rows = [(0, row) for row in range(count)], np.empty(len(lengths), np.int64)
    for document in np.argsort(-lengths, kind="stable"):
        length, (used, row) = int(lengths[document]), filled[0]
        if used + length <= max_tokens:
            heapq.heapreplace(filled, (used + length, row))
        else:
            heapq.heappush(filled, (length, row := len(filled)))
        rows[document] = row
        if not document % 100_000:
            alive()
    return rows


class PackedSource:
    """Its batches stay on the host. They have `tokens`, with an id and a mark for each, and the documents' `lengths`.

    Both are filled up with zeros, which `Documents` leaves out.
    """

    def __init__(self, documents: TokenSource, max_tokens: int, fewest: int = 0, alive: Alive = lambda: None) -> None:
        self.documents, self._lengths = documents, documents.lengths.numpy()
        rows = rows_for(self._lengths, max_tokens, fewest, alive)
        self._order, self._starts = np.argsort(rows, kind="stable"), np.cumsum([0, *np.bincount(rows)])
        self.lengths = np.bincount(rows, self._lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def name_of(self, index: int) -> str:
        return f"the row that begins with {self.documents.name_of(self._order[self._starts[index]])}"

    def to(self, device: torch.device) -> None:
        pass

    def fetch(self, indices: Tensor) -> Batch:
        rows = [self._order[self._starts[each] : self._starts[each + 1]] for each in indices.tolist()]
        tokens = np.zeros((len(rows), int(self.lengths[indices.numpy()].max()), 2), np.int32)
        lengths = np.zeros((len(rows), max(map(len, rows))), np.int64)
        for at, documents in enumerate(rows):
            pairs = np.concatenate([self.documents.pairs(each) for each in documents])
            tokens[at, : len(pairs)], lengths[at, : len(documents)] = pairs, self._lengths[documents]
        return Batch(tokens=torch.from_numpy(tokens), lengths=torch.from_numpy(lengths))


class Documents(NamedTuple):
    """A chunk of packed rows as one row, on the host. A document's last token is only a target."""

    input_ids: Tensor  # (tokens,)
    places: Tensor
    """Where a token that is trained is predicted."""
    targets: Tensor
    rows: Tensor
    """For each target, its row in the chunk."""
    lengths: list[int]

    @classmethod
    def of(cls, chunk: Batch) -> "Documents":
        """Longest first, so that those of one length are neighbours."""
        table, tokens = chunk.lengths.numpy(), chunk.tokens.numpy()
        rows, columns = table.nonzero()
        order = np.argsort(-table[rows, columns], kind="stable")
        rows, columns = rows[order], columns[order]
        lengths, starts = table[rows, columns] - 1, (table.cumsum(1) - table)[rows, columns]
        rows = np.repeat(rows, lengths)
        at = np.arange(len(rows)) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)
        places = np.flatnonzero(tokens[rows, at + 1, 1])
        arrays = tokens[rows, at, 0], places, tokens[rows, at + 1, 0][places], rows[places]
        ids, trained, targets, owners = (torch.from_numpy(each).long() for each in arrays)
        return cls(ids, trained, targets, owners, lengths.tolist())


def draw_packed(run: Run) -> Batch:
    drawn = run.draw()
    with run.making_data():
        batch = drawn.source.fetch(drawn.indices)
    run.tokens_seen += int(batch.lengths.sum())
    return batch


@dataclass(frozen=True)
class Packing:
    """Collates a whole batch of streamed records into `batch_size` rows, or into more if they overflow those."""

    max_tokens: int
    batch_size: int

    def __call__(self, records: Records) -> Batch:
        source = PackedSource(Padding(0).source(records, str), self.max_tokens, self.batch_size)
        return source.fetch(torch.arange(len(source)))

    def records_a_batch(self, lengths: NumpyArray) -> int:
        """The most that fit, with a standard deviation to spare. `lengths` are the tokens of some records."""
        mean, spread, room = lengths.mean(), lengths.std(), self.max_tokens * self.batch_size
        count = ((math.sqrt(spread**2 + 4 * mean * room) - spread) / (2 * mean)) ** 2
        # Documents stay whole, so like ones may leave much of each row empty.
        fitting = self.batch_size * max(1, self.max_tokens // max(1, mean - spread))
        return max(1, int(min(count + 1e-6, fitting)))


class PackedStream(OrderedSource):
    """A record's tokens are not known until it is read. So a batch has a fixed number of `records`, packed as drawn."""

    def __init__(self, stream: StreamSource, records: int) -> None:
        self._stream, self._records, self.sample = stream, records, stream.sample
        self.fetch, self.name_of, self.close = stream.fetch, stream.name_of, stream.close

    def __len__(self) -> int:
        return len(self._stream)

    def to(self, device: torch.device) -> None:
        pass

    def sampler(self, drawing: Drawing) -> OwnSampler:
        return self._stream.sampler(replace(drawing, batch_size=self._records, own_chunks=lambda batch: [batch]))
