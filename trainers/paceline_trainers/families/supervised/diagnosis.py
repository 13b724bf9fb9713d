"""The figures that show where a model's predictions go wrong."""

import math
from collections.abc import Iterable, Mapping
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from paceline.formats.figures import (
    ClassCurve,
    ClassCurves,
    ClassReport,
    ClassScores,
    Confusion,
    Mistake,
    Mistakes,
    Predictions,
    Residuals,
)
from paceline_trainers.data.description import Description
from paceline_trainers.data.inputs import ArrayInputs
from paceline_trainers.data.targets import Target
from paceline_trainers.engine import Batch, Source
from paceline_trainers.families.pictures import as_text, tiled
from paceline_trainers.families.supervised.scores import ClassCounts, Ranking

MAX_CLASSES = 40
MAX_REPORTED = 1000
MAX_CURVES = 10
CURVE_POINTS = 200
MISTAKES = 24
MAX_POINTS = 2000
MAX_OUTPUTS = 4
THUMBNAIL = (96, 96)


def confusion(target: Target, actual: Tensor, predicted: Tensor) -> Confusion:
    """With too many classes to draw, those in the most mistakes are kept, and the rest become one."""
    actual, predicted, labels = actual.cpu(), predicted.cpu(), [str(label) for label in target.classes]
    if len(labels) > MAX_CLASSES:
        involved = torch.stack([actual, predicted])[:, actual != predicted].flatten().bincount(minlength=len(labels))
        kept = involved.argsort(descending=True, stable=True)[: MAX_CLASSES - 1].sort().values
        numbers = torch.full([len(labels)], len(kept)).scatter(0, kept, torch.arange(len(kept)))
        actual, predicted = numbers[actual], numbers[predicted]
        labels = [*(labels[index] for index in kept.tolist()), f"({len(labels) - len(kept):,} others)"]
    counts = (actual * len(labels) + predicted).bincount(minlength=len(labels) ** 2)
    return Confusion(classes=labels, counts=counts.view(len(labels), -1).tolist())


def mistakes(data: Description, outputs: Batch, source: Source) -> Mistakes:
    """`outputs` has each row's `loss`, its `target` and `predicted` class, and the latter's `probability`."""
    assert data.target
    wrong = (outputs.predicted != outputs.target).nonzero()[:, 0]
    worst = wrong[outputs.loss[wrong].argsort(descending=True, stable=True)[:MISTAKES]].cpu()
    images = _thumbnails(data, source.fetch(worst).inputs) if data.has_images and len(worst) else [None] * len(worst)
    items = [
        Mistake(
            row=source.name_of(row),
            actual=str(data.target.classes[outputs.target[row]]),
            predicted=str(data.target.classes[outputs.predicted[row]]),
            probability=outputs.probability[row].item(),
            image=image,
        )
        for row, image in zip(worst.tolist(), images, strict=True)
    ]
    return Mistakes(items=items)


def _thumbnails(data: Description, images: Tensor) -> list[str]:
    images = images.float().cpu()  # (rows, channels, height, width)
    if isinstance(data.inputs, ArrayInputs):
        images = images * torch.tensor(data.inputs.std).view(-1, 1, 1) + torch.tensor(data.inputs.mean).view(-1, 1, 1)
    low, high = images.min().clamp(max=0), images.max()
    return [as_text(tiled(each[None], 1), THUMBNAIL) for each in (images - low) / (high - low).clamp(min=1e-30) * 2 - 1]


def predictions(target: Target, actual: Tensor, predicted: Tensor) -> Predictions:
    """Both are standardised, (rows, outputs). Of a large set, evenly spaced rows are taken."""
    stride = math.ceil(len(actual) / MAX_POINTS)
    in_units = [target.finish(each[::stride])[:, :MAX_OUTPUTS].T.tolist() for each in (actual, predicted)]
    return Predictions(target=target.name, actual=in_units[0], predicted=in_units[1], names=target.names[:MAX_OUTPUTS])


def residuals(drawn: Predictions) -> Residuals:
    errors = np.array(drawn.actual, np.float64) - np.array(drawn.predicted, np.float64)
    return Residuals(target=drawn.target, names=drawn.names, predicted=drawn.predicted, residuals=errors.tolist())


def hardest(counts: ClassCounts, most: int) -> list[int]:
    """All the classes or, if they are too many, those in the most mistakes. They keep their order."""
    mistakes = counts.actual + counts.predicted - 2 * counts.both
    return sorted(np.argsort(-mistakes, kind="stable")[:most].tolist())


def report(
    target: Target, counts: ClassCounts, listed: list[int], rankings: Iterable[Ranking], thresholds: Mapping[int, float]
) -> ClassReport:
    """There are `rankings` for all the `listed` classes, or for none."""
    precision, recall, f1 = counts.precision, counts.recall, counts.f1
    classes = [
        ClassScores(
            label=str(target.classes[at]),
            rows=counts.actual[at],
            predicted=counts.predicted[at],
            precision=precision[at],
            recall=recall[at],
            f1=f1[at],
            auc=ranking and ranking.auc,
            average_precision=ranking and ranking.average_precision,
            threshold=thresholds.get(at),
        )
        for at, ranking in zip_longest(listed, rankings)
    ]
    return ClassReport(classes=classes, left_out=target.outputs - len(listed))


def curves(target: Target, counts: ClassCounts, rankings: Mapping[int, Ranking]) -> dict[str, ClassCurves]:
    """The ROC and the precision-recall curves of those classes that some rows have, and some lack."""
    roc, precision_recall = [], []
    for at, ranking in rankings.items():
        if math.isnan(ranking.auc):
            continue
        recall, fallout = ranking.true / ranking.true[-1], ranking.false / ranking.false[-1]
        kept = np.unique(np.searchsorted(recall + fallout, np.linspace(0, 2, CURVE_POINTS)))  # evenly along the curve
        xs, ys, precisions = (each[kept].round(5).tolist() for each in (fallout, recall, ranking.precision))
        label, share = str(target.classes[at]), counts.actual[at] / counts.rows
        point = (1 - counts.specificity[at], counts.recall[at])
        roc.append(ClassCurve(label=label, x=[0, *xs], y=[0, *ys], area=ranking.auc, point=point, share=share))
        point, area = (counts.recall[at], counts.precision[at]), ranking.average_precision
        precision_recall.append(
            ClassCurve(label=label, x=[0, *ys], y=[precisions[0], *precisions], area=area, point=point, share=share)
        )
    both = ClassCurves(plot="roc", curves=roc), ClassCurves(plot="precision-recall", curves=precision_recall)
    return {each.plot: each for each in both if each.curves}
