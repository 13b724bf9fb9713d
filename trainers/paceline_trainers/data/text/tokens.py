"""Rows of tokens of unequal length. They are stored end to end, and each chunk is padded to its own longest row."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from paceline_trainers.data.cache import NumpyArray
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

    def row(self, index: int) -> TokenRow:
        ids, marks = self._tokens.row(self._rows[index]).T.tolist()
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


def by_length(tokens: Tokens, rows: NumpyArray) -> NumpyArray:
    """Rows that are only scored go longest first, so that their chunks need little padding."""
    return rows[np.argsort(-tokens.lengths[rows], kind="stable")]


def draw_by_length(run: Run) -> Rows:
    """The next batch, with rows of like length in each chunk. That changes the padding, and not the gradient."""
    drawn = run.draw()
    if not isinstance(drawn.source, TokenSource):
        return drawn
    lengths = drawn.source.lengths[drawn.indices]
    run.tokens_seen += int(lengths.sum())
    chunks = list(drawn.indices[lengths.argsort(descending=True, stable=True)].split(run.chunk_size))
    short = [chunks.pop()] if len(chunks[-1]) < run.chunk_size else []
    # Long and short ones take turns, as each rank gets a run of chunks.
    turns = [chunks[-(at // 2) - 1 if at % 2 else at // 2] for at in range(len(chunks))]
    return Rows(drawn.source, torch.cat([*turns, *short]))
