"""A dataset's targets as a family wants them: they decide the split, are fitted on it, and are encoded."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.formats.streams import DataError
from paceline.spec import JobSpec
from paceline_trainers.datasets.cache import Decoded, NumpyArray
from paceline_trainers.datasets.loading import DataContext
from paceline_trainers.datasets.splits import split_rows
from paceline_trainers.datasets.targets import UNLABELLED, Target, guess_task, labelled, labels_of


def split_and_fit(
    spec: JobSpec, rows: int, targets: Decoded | None, name: str, context: DataContext
) -> tuple[NumpyArray, NumpyArray, Target | None]:
    """The training rows, the held-out rows, and the target as fitted on the first."""
    fraction = spec.data.validation_fraction or 0.0
    if targets is None or spec.trainer.labels == "partial":  # whose labels must not change the model, even by the split
        return *split_rows(rows, fraction, spec.seed, None), _fit_partial(targets, name, context) if targets else None
    given: Any = getattr(spec.trainer, "task", "auto")
    task = guess_task(targets) if given == "auto" else given
    if task == "regression" and spec.trainer.unsupervised:
        advice = "if its numbers are classes, list it in data.categories"
        raise DataError(f"a conditional model needs classes, and {targets.origin} holds quantities; {advice}")
    training, held_out = split_rows(rows, fraction, spec.seed, labels_of(targets) if task == "classification" else None)
    target = (context.resumed and context.resumed.target) or Target.fit(name, targets, training, task)
    earlier = context.warm and context.warm.target
    if earlier and (earlier.task, earlier.name, earlier.outputs) == (task, name, target.outputs):
        target.mean, target.std = earlier.mean, earlier.std
    return training, held_out, target


def _fit_partial(targets: Decoded, name: str, context: DataContext) -> Target | None:
    _, known = labelled(targets)
    if len(known.values) and guess_task(known) == "classification" and len(np.unique(labels_of(known))) > 1:
        return Target.fit(name, known, np.arange(len(known.values)), "classification")
    context.event(f"There is no probe, as {targets.origin} does not hold two or more classes.")
    return None


def encode_targets(spec: JobSpec, target: Target | None, targets: Decoded | None) -> Tensor | None:
    if not (target and targets):
        return None
    if spec.trainer.labels != "partial":
        return target.encode(targets)
    rows, known = labelled(targets)
    encoded = torch.full([len(rows)], UNLABELLED)
    return encoded.masked_scatter(torch.from_numpy(rows), target.encode(known)) if rows.any() else encoded
