"""Compares a model's predictions with always giving one answer.

On few rows a model that has learnt nothing is often ahead by luck, so its predictions must also follow the targets
more closely than chance would have them do once in a hundred times. Rows of one group are lucky together,
so each comparison takes the number of `draws`: the groups, or else the rows.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.description import some
from paceline_trainers.data.targets import Target
from paceline_trainers.families.supervised.scores import ClassCounts, macro

LUCK = 0.01
_ADVICE = "Check that the inputs can tell the target, or train for longer or on more rows."


class Comparison(NamedTuple):
    ahead: bool
    beyond_luck: bool
    figures: str
    advice: str = _ADVICE

    def event(self, rows: str) -> dict[str, str]:
        if self.ahead and self.beyond_luck:
            return {"baseline": f"On the {rows}, the best checkpoint beats the baseline: {self.figures}."}
        how = (
            "is ahead of the baseline by no more than luck could explain"
            if self.ahead
            else "is no better than the baseline"
        )
        return {"no_better_than_baseline": f"On the {rows}, the best checkpoint {how}: {self.figures}. {self.advice}"}


def compare_numbers(target: Target, actual: NumpyArray, errors: NumpyArray, draws: int) -> Comparison:
    """Both are (rows, outputs), and standardised, so that the training mean is 0."""
    ours, theirs = (math.sqrt(np.square(each * target.std).mean()) for each in (errors, actual))
    answer = f"{target.mean[0]:.6g}, the training mean," if target.outputs == 1 else "the training means"
    centred = [each - each.mean(0) for each in (actual, actual + errors)]
    spread = math.sqrt(np.square(centred[0]).sum() * np.square(centred[1]).sum())
    correlation, freedom = (centred[0] * centred[1]).sum() / spread if spread else 0.0, draws - 2
    limit = stdtrit(freedom, 1 - LUCK) if freedom > 0 else math.nan
    beyond_luck = correlation > limit / math.sqrt(limit**2 + max(freedom, 0))
    squared = np.square(errors).sum()
    figures = f"its RMSE is {ours:.4g}, and always predicting {answer} gives {theirs:.4g}"
    return Comparison(
        squared < np.square(actual).sum(), beyond_luck or squared < LUCK * np.square(actual).sum(), figures
    )


def compare_classes(target: Target, counts: ClassCounts, rebalanced: bool, draws: int) -> Comparison:
    """If it is `rebalanced`, by a threshold or by weights, the model has traded accuracy away on purpose."""
    commonest, rows = int(np.argmax(target.counts)), counts.rows
    ours, theirs = counts.both.sum() / rows, counts.actual[commonest] / rows
    figures = f'its accuracy is {ours:.3f}, and always predicting "{target.classes[commonest]}" gives {theirs:.3f}'
    if rebalanced:
        figures += (
            f"; its balanced accuracy is {macro(counts.recall):.3f}, against {1 / np.count_nonzero(counts.actual):.3f}"
        )
    actual, predicted = counts.actual / rows, counts.predicted / rows
    chance = actual @ predicted  # the test is that of Cohen's kappa
    variance = (chance + chance**2 - (actual * predicted * (actual + predicted)).sum()) / draws
    ahead = ours > (chance + 1e-12 if rebalanced else theirs)
    comparison = Comparison(ahead, (ours == 1 and draws == rows) or _is_beyond_luck(ours - chance, variance), figures)
    if never := [str(label) for label, count in zip(target.classes, counts.predicted, strict=True) if not count]:
        remedy = "trainer.threshold: auto" if target.takes_threshold else "trainer.balance_classes: true"
        advice = f"It never predicts {some(never)}. " + f"If val/auc is well above 0.5, set {remedy}. " * (
            not rebalanced
        )
        return comparison._replace(advice=advice + _ADVICE)
    return comparison


def compare_labels(counts: ClassCounts, rebalanced: bool, draws: int) -> Comparison:
    actual, predicted = counts.actual / counts.rows, counts.predicted / counts.rows
    both = counts.both / counts.rows
    ours, theirs = (1 - actual - predicted + 2 * both).mean(), np.maximum(actual, 1 - actual).mean()
    variance = (actual * (1 - actual) * predicted * (1 - predicted)).sum() / draws
    gain = (both - actual * predicted).sum()
    figures = (
        f"it is right about {ours:.3f} of the labels, and always giving each its commoner answer about {theirs:.3f}"
    )
    beyond_luck = (ours == 1 and draws == counts.rows) or _is_beyond_luck(gain, variance)
    return Comparison(gain > 0 if rebalanced else ours > theirs, beyond_luck, figures)


def _is_beyond_luck(gain: float, variance: float) -> bool:
    return gain > max(1e-12, NormalDist().inv_cdf(1 - LUCK) * math.sqrt(max(variance, 0)))
