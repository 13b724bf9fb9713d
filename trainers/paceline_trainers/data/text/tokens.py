"""Rows of tokens of unequal length. They are stored end to end, and each chunk is padded to its own longest row."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.streaming.records import Records, array_of
from paceline_trainers.data.streaming.source import StreamSource
from paceline_trainers.engine import Batch, Rows, Run
from paceline_trainers.engine.batches import send

TokenRow = tuple[Sequence[int], Sequence[int]]
"""Its ids, and a mark for each: the token's type for a classifier, and for a language model whether it is trained."""


@dataclass(frozen=True)
class Tokens:
    pairs: NumpyArray  # (tokens, 2): the id and the mark
    starts: NumpyArray  # (rows + 1,)

    @staticmethod
    def write(folder: Path, rows: Iterable[TokenRow]) -> None:
        starts = [0]
        with (folder / "tokens").open("wb") as file:
            for ids, marks in rows:
                file.write(np.array([ids, marks], np.int32).T.tobytes())
                starts.append(starts[-1] + len(ids))
            file.write(bytes(8))  # an empty file cannot be mapped
        np.save(folder / "starts.npy", starts)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(np.memmap(folder / "tokens", np.int32, "r").reshape(-1, 2), np.load(folder / "starts.npy"))

    @cached_property
    def lengths(self) -> NumpyArray:
        return np.diff(self.starts)

    def row(self, number: int) -> NumpyArray:
        return self.pairs[self.starts[number] : self.starts[number + 1]]


class TokenSource:
    """Some of `tokens`' rows, as `input_ids`, `attention_mask` and `marks`, with the padding on the right."""

    def __init__(
        self, tokens: Tokens, rows: NumpyArray, pad: int, place: Callable[[int], str], targets: Tensor | None = None
    ) -> None:
        self._tokens, self._rows, self._pad, self._place, self._targets = tokens, rows, pad, place, targets
        self._device = torch.device("cpu")
        self.lengths = torch.from_numpy(tokens.lengths[rows])

    def __len__(self) -> int:
        return len(self._rows)

    def name_of(self, index: int) -> str:
        return self._place(int(self._rows[index]))

    def to(self, device: torch.device) -> None:
        self._device = device

    def pairs(self, index: int) -> NumpyArray:
        return self._tokens.row(self._rows[index])

    def row(self, index: int) -> TokenRow:
        ids, marks = self.pairs(index).T.tolist()
        return ids, marks

    def fetch(self, indices: Tensor) -> Batch:
        rows = self._rows[indices.numpy()]
        lengths = self._tokens.lengths[rows]
        filled = np.arange(lengths.max()) < lengths[:, None]  # (rows, tokens)
        ids, marks = np.full(filled.shape, self._pad, np.int64), np.zeros(filled.shape, np.int64)
        ids[filled], marks[filled] = np.concatenate([self._tokens.row(each) for each in rows]).T
        arrays = {"input_ids": ids, "attention_mask": filled.astype(np.int64), "marks": marks}
        batch = {name: torch.from_numpy(each) for name, each in arrays.items()}
        batch |= {} if self._targets is None else {"targets": self._targets[torch.from_numpy(rows)]}
        return Batch({name: send(each, self._device) for name, each in batch.items()})


def token_columns(rows: Sequence[Sequence[TokenRow]]) -> dict[str, Any]:
    """For the records of a streamed block, each of which gives any number of sequences."""
    sequences = [np.array(each, np.int32).T.ravel() for row in rows for each in row]
    ends = np.cumsum([0, *map(len, sequences)])
    flat = pa.LargeListArray.from_arrays(ends, np.concatenate([np.zeros(0, np.int32), *sequences]))
    return {"tokens": pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, rows)]), flat)}


@dataclass(frozen=True)
class Padding:
    """Collates streamed records that have `token_columns`, with a row for each of their sequences."""

    pad: int

    def source(self, records: Records, place: Callable[[int], str]) -> TokenSource:
        sequences, owners = records["tokens"].flatten(), records["tokens"].value_parent_indices().to_numpy()
        starts = np.cumsum([0, *sequences.value_lengths().to_numpy() // 2])
        tokens = Tokens(sequences.flatten().to_numpy().reshape(-1, 2), starts)
        targets = torch.tensor(array_of(records["targets"])) if "targets" in records.schema.names else None
        return TokenSource(tokens, np.arange(len(sequences)), self.pad, lambda at: place(owners[at]), targets)

    def __call__(self, records: Records) -> Batch:
        source = self.source(records, str)
        return source.fetch(torch.arange(len(source)))


def by_length(tokens: Tokens, rows: NumpyArray) -> NumpyArray:
    """Rows that are only scored go longest first, so that their chunks need little padding."""
    return rows[np.argsort(-tokens.lengths[rows], kind="stable")]


def draw_by_length(run: Run) -> Rows:
    """The next batch, with rows of like length in each chunk. That changes the padding, and not the gradient."""
    drawn = run.draw()
    if isinstance(stream := drawn.source, StreamSource) and isinstance(stream.collate, Padding):
        rows = drawn.indices
        source = stream.collate.source(stream.records(rows), lambda at: stream.name_of(int(rows[at])))
        source.to(run.device)
        drawn = Rows.of(source)
    if not isinstance(drawn.source, TokenSource):
        return drawn
    lengths = drawn.source.lengths[drawn.indices]
    run.tokens_seen += int(lengths.sum())
    chunks = list(drawn.indices[lengths.argsort(descending=True, stable=True)].split(run.chunk_size))
    short = [chunks.pop()] if len(chunks[-1]) < run.chunk_size else []
    # Long and short ones take turns, as each rank gets a run of chunks.
    turns = [chunks[-(at // 2) - 1 if at % 2 else at // 2] for at in range(len(chunks))]
    return Rows(drawn.source, torch.cat([*turns, *short]))
