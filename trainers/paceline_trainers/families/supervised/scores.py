"""Scores of classifiers, as scikit-learn defines them. Each is exact, also for rows that come in parts.

scikit-learn's own functions take 50 times as long on a few rows, and would run for each class in each epoch.
"""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from paceline.formats.tables.opening import connect
from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.tables.table import FRUGAL
from paceline_trainers.engine import Batch

RANKED_ROWS = 1 << 19
"""Of rows in several parts, more than so many are sorted on the disk, and ranked in slices of this size."""


def total_over(parts: Sequence[Batch], value: Callable[[Batch], Tensor]) -> Tensor:
    """The sum, over all the rows, of a value that each row has."""
    return torch.stack([value(each).double().sum(0) for each in parts]).sum(0)


def mean_over(parts: Sequence[Batch], value: Callable[[Batch], Tensor]) -> Tensor:
    return total_over(parts, value) / sum(each.rows for each in parts)


@dataclass(frozen=True)
class Ranking:
    """One class's rows by falling probability. At each distinct probability, the rows that have at least that."""

    thresholds: NumpyArray
    true: NumpyArray
    false: NumpyArray
    above: tuple[int, int] = (0, 0)
    """If it is a slice of a ranking: the true and the false rows of the slices before it."""

    @classmethod
    def of(cls, probabilities: NumpyArray, actual: NumpyArray) -> "Ranking":
        ordered = probabilities[order := np.argsort(-probabilities)]
        ends = np.flatnonzero(np.append(ordered[1:] != ordered[:-1], True))
        true = np.cumsum(actual[order], dtype=np.int64)[ends]
        return cls(ordered[ends], true, ends + 1 - true)

    @classmethod
    def slices(cls, parts: Iterable[tuple[NumpyArray, NumpyArray]]) -> Iterator["Ranking"]:
        """As `of` for all these rows, in bounded memory."""
        schema = pa.schema({"probability": pa.float32(), "actual": pa.bool_()})
        batches = (pa.record_batch([each, actual.astype(bool)], schema) for each, actual in parts)
        query = "SELECT probability, count_if(actual)::BIGINT, count(*) FROM scored GROUP BY 1 ORDER BY 1 DESC"
        with tempfile.TemporaryDirectory() as folder, connect(Path(folder), **FRUGAL) as connection:
            connection.register("scored", pa.RecordBatchReader.from_batches(schema, batches))
            above, found = (0, 0), pa.RecordBatchReader.from_stream(connection.sql(query))
            for batch in (each.slice(at, RANKED_ROWS) for each in found for at in range(0, len(each), RANKED_ROWS)):
                thresholds, true, rows = (each.to_numpy(zero_copy_only=False) for each in batch.columns)
                yield (ranking := cls(thresholds, above[0] + true.cumsum(), above[1] + (rows - true).cumsum(), above))
                above = (int(ranking.true[-1]), int(ranking.false[-1]))

    @property
    def auc(self) -> float:
        return areas([self])[0]

    @property
    def precision(self) -> NumpyArray:
        return np.asarray(self.true / (self.true + self.false))

    @property
    def average_precision(self) -> float:
        return areas([self])[1]

    @property
    def best_threshold(self) -> float:
        """The one with the best F1. It lies halfway to the next probability, so that no rounding moves a row across."""
        if not self.true[-1]:
            return 0.5
        best = int((self.true / (self.true + self.false + self.true[-1])).argmax())
        lowest, below = self.thresholds[best], self.thresholds[best + 1] if best + 1 < len(self.thresholds) else 0
        return float(middle if (middle := (lowest + below) / 2) > below else lowest)


def areas(slices: Iterable[Ranking]) -> tuple[float, float]:
    """The AUC and the average precision of a ranking."""
    in_order, precision, true, false = 0, 0.0, 0, 0
    for each in slices:
        found, wrong = np.diff(each.true, prepend=each.above[0]), np.diff(each.false, prepend=each.above[1])
        in_order += int((wrong * (2 * each.true - found)).sum())
        precision += float((found * each.precision).sum())
        true, false = int(each.true[-1]), int(each.false[-1])
    return in_order / 2 / (true * false) if true * false else math.nan, precision / true if true else math.nan


@dataclass(frozen=True)
class ClassCounts:
    """For each class or label: the rows that have it, those for which it is predicted, and those that are both."""

    actual: NumpyArray
    predicted: NumpyArray
    both: NumpyArray
    rows: int

    @classmethod
    def of(cls, actual: NumpyArray, predicted: NumpyArray, classes: int) -> "ClassCounts":
        """Both are class numbers, or (rows, labels) of booleans."""
        if actual.ndim == 2:
            return cls(actual.sum(0), predicted.sum(0), (actual & predicted).sum(0), len(actual))
        have, get, both = (
            np.bincount(each, minlength=classes) for each in (actual, predicted, actual[actual == predicted])
        )
        return cls(have, get, both, len(actual))

    def __add__(self, other: "ClassCounts") -> "ClassCounts":
        return ClassCounts(
            self.actual + other.actual, self.predicted + other.predicted, self.both + other.both, self.rows + other.rows
        )

    @property
    def precision(self) -> NumpyArray:
        return _share(self.both, self.predicted)

    @property
    def recall(self) -> NumpyArray:
        return _share(self.both, self.actual)

    @property
    def specificity(self) -> NumpyArray:
        return 1 - _share(self.predicted - self.both, self.rows - self.actual)

    @property
    def f1(self) -> NumpyArray:
        return _share(2 * self.both, self.actual + self.predicted)


def _share(part: NumpyArray, whole: NumpyArray) -> NumpyArray:
    return np.asarray(part / np.where(whole > 0, whole, np.nan))


def macro(values: NumpyArray | list[float]) -> float:
    """The mean over the classes for which a score is defined."""
    known = np.asarray(values)[~np.isnan(values)]
    return float(known.mean()) if len(known) else math.nan
