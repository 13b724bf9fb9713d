"""Scores of classifiers, as scikit-learn defines them. Each is computed from all the rows at once, and so is exact.

scikit-learn's own functions take 50 times as long on a few rows, and would run for each class in each epoch.
"""

import math
from dataclasses import dataclass

import numpy as np

from paceline_trainers.data.cache import NumpyArray


@dataclass(frozen=True)
class Ranking:
    """One class's rows by falling probability. At each distinct probability, the rows that have at least that."""

    thresholds: NumpyArray
    true: NumpyArray
    false: NumpyArray

    @classmethod
    def of(cls, probabilities: NumpyArray, actual: NumpyArray) -> "Ranking":
        ordered = probabilities[order := np.argsort(-probabilities)]
        ends = np.flatnonzero(np.append(ordered[1:] != ordered[:-1], True))
        true = np.cumsum(actual[order], dtype=np.int64)[ends]
        return cls(ordered[ends], true, ends + 1 - true)

    @property
    def auc(self) -> float:
        if not (pairs := int(self.true[-1]) * int(self.false[-1])):
            return math.nan
        return int((np.diff(self.false, prepend=0) * (2 * self.true - np.diff(self.true, prepend=0))).sum()) / 2 / pairs

    @property
    def precision(self) -> NumpyArray:
        return np.asarray(self.true / (self.true + self.false))

    @property
    def average_precision(self) -> float:
        found = np.diff(self.true, prepend=0)
        return float((found * self.precision).sum() / self.true[-1]) if self.true[-1] else math.nan

    @property
    def best_threshold(self) -> float:
        """The one with the best F1. It lies halfway to the next probability, so that no rounding moves a row across."""
        if not self.true[-1]:
            return 0.5
        best = int((self.true / (self.true + self.false + self.true[-1])).argmax())
        lowest, below = self.thresholds[best], self.thresholds[best + 1] if best + 1 < len(self.thresholds) else 0
        return float(middle if (middle := (lowest + below) / 2) > below else lowest)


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
