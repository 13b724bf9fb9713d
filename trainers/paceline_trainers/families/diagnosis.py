"""The figures that show where a model's predictions go wrong."""

import math

import torch
from torch import Tensor

from paceline.formats.figures import Confusion, Mistake, Mistakes, Predictions
from paceline_trainers.datasets.description import Description
from paceline_trainers.datasets.inputs import ArrayInputs
from paceline_trainers.datasets.targets import Target
from paceline_trainers.engine import Batch, Source
from paceline_trainers.families.pictures import as_text, tiled

MAX_CLASSES = 40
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
    return Predictions(target=target.name, actual=in_units[0], predicted=in_units[1])
