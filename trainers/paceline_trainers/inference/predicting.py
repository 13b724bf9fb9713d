"""Predictions for a dataset of any size: a block at a time on each rank, and written as files of a Parquet table."""

import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from paceline.formats.tables.opening import connect
from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.tables import cells
from paceline_trainers.engine import Group, Source
from paceline_trainers.families.predictor import Predictor, beside

TYPING_ROWS = 65_536


class BatchPrediction:
    """The blocks are those of `paceline predict`, so the values depend neither on the ranks nor on any restart."""

    def __init__(
        self,
        predictor: Predictor,
        source: Source,
        kept: dict[str, NumpyArray],
        group: Group,
        max_new_tokens: int | None,
    ) -> None:
        self._max_new_tokens = max_new_tokens
        self.rows = len(source)
        self._predictor, self._source, self._group = predictor, source, group
        self._kept = {name: _typed(column) for name, column in kept.items()} if group.rank == 0 else {}
        predictor.modules.to(group.device)
        source.to(group.device)

    def outputs(self, start: int, flags: Sequence[bool]) -> tuple[NumpyArray, list[bool]]:
        """The outputs of one block for each rank, from the row `start`, and which of the flags any rank has set."""
        group, size = self._group, self._predictor.block_rows
        first = start + group.rank * size
        rows = range(first, min(first + size, self.rows))
        own = self._predictor.outputs(self._source, rows, self._max_new_tokens) if rows else np.empty(0)
        if group.size == 1:
            return own, list(flags)
        np.save(packed := io.BytesIO(), own)
        news = group.gather(torch.tensor([packed.tell(), *flags], device=group.device)).cpu()
        padded = bytearray(packed.getvalue().ljust(int(news[:, 0].max())))
        everyone = group.gather(torch.frombuffer(padded, dtype=torch.uint8).to(group.device)).cpu().numpy()
        blocks = [np.load(io.BytesIO(each)) for each in everyone]
        return np.concatenate([each for each in blocks if len(each)]), news[:, 1:].any(0).tolist()

    def write(self, path: Path, start: int, outputs: NumpyArray) -> None:
        kept = {name: column[start : start + len(outputs)] for name, column in self._kept.items()}
        columns = beside(kept, self._predictor.columns(outputs))
        # DuckDB reads text from arrays of objects. With one thread it keeps the rows' order and gives the same bytes.
        arrays = (
            each.astype(object) if each.dtype.kind == "U" else np.ascontiguousarray(each) for each in columns.values()
        )
        picks = (f"c{number} AS {cells.identifier(name)}" for number, name in enumerate(columns))
        with connect(path.parent, threads=1) as connection:
            connection.register("block", {f"c{number}": each for number, each in enumerate(arrays)})
            connection.execute(f"COPY (SELECT {', '.join(picks)} FROM block) TO {cells.literal(path)} (FORMAT parquet)")


def _typed(column: NumpyArray) -> NumpyArray:
    """A kept column as numbers, if each of them is written just as its cell was. So 7 is a number, and 007 is text."""
    for dtype in (np.int64, np.float64) if column.dtype.kind in "OU" else ():
        with suppress(ValueError, OverflowError):
            blocks = np.split(numbers := column.astype(dtype), ends := range(TYPING_ROWS, len(column), TYPING_ROWS))
            if all((each.astype(str) == text).all() for each, text in zip(blocks, np.split(column, ends), strict=True)):
                return numbers
    return column
