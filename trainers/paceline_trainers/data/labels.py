"""A dataset's targets as a family wants them: they decide the split, are fitted on it, and are encoded."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.formats.files.streams import DataError
from paceline.spec import JobSpec
from paceline_trainers.data.cache import Decoded, NumpyArray
from paceline_trainers.data.description import Description
from paceline_trainers.data.loading import DataContext
from paceline_trainers.data.splits.holdout import hold_out
from paceline_trainers.data.splits.ties import Ties
from paceline_trainers.data.targets import UNLABELLED, Target, Task, guess_task, labelled, labels_of, strata


def split_and_fit(
    spec: JobSpec,
    rows: int,
    targets: Decoded | None,
    name: str,
    context: DataContext,
    data: Description,
    ties: Ties | None,
    by: Decoded | None = None,
) -> tuple[NumpyArray, NumpyArray, Target | None]:
    """The training rows, the held-out rows, and the target as fitted on the first. `by` has groups or times."""
    if targets is None or spec.trainer.labels == "partial":  # whose labels must not change the model, even by the split
        sides = hold_out(spec, rows, None, by, context, ties, data)
        return *sides, _fit_partial(targets, name, context) if targets else None
    task = _task_of(spec, targets, context)
    if task != "classification" and spec.trainer.unsupervised:
        advice = "if its numbers are classes, list it in data.categories"
        held = f"quantities; {advice}" if task == "regression" else "several labels a row"
        raise DataError(f"a conditional model needs classes, and {targets.origin} holds {held}")
    if by and targets.rows is not None:
        by = by.only(np.isin(np.arange(rows), targets.rows))
    if ties and targets.rows is not None:
        ties = ties.only(targets.rows)
    training, held_out = hold_out(spec, len(targets.values), strata(targets, task), by, context, ties, data)
    target = (context.resumed and context.resumed.target) or Target.fit(name, targets, training, task)
    target.separator = spec.data.label_separator
    earlier = context.warm and context.warm.target
    if earlier and (earlier.task, earlier.name, earlier.outputs) == (task, name, target.outputs):
        target.mean, target.std = earlier.mean, earlier.std
    return (
        (training, held_out, target)
        if targets.rows is None
        else (targets.rows[training], targets.rows[held_out], target)
    )


def _task_of(spec: JobSpec, targets: Decoded, context: DataContext) -> Task:
    if context.resumed and context.resumed.target:
        return context.resumed.target.task
    given: Any = getattr(spec.trainer, "task", "auto")
    return given if given != "auto" else "multilabel" if spec.data.label_separator else guess_task(targets)


def _fit_partial(targets: Decoded, name: str, context: DataContext) -> Target | None:
    _, known = labelled(targets)
    if len(known.values) and guess_task(known) == "classification" and len(np.unique(labels_of(known))) > 1:
        return Target.fit(name, known, np.arange(len(known.values)), "classification")
    context.event(f"There is no probe, as {targets.origin} does not hold two or more classes.")
    return None


def encode_targets(spec: JobSpec, target: Target | None, targets: Decoded | None, rows: int) -> Tensor | None:
    """For each of the dataset's `rows`, including those that are left out."""
    if not (target and targets):
        return None
    if spec.trainer.labels == "partial":
        has_one, known = labelled(targets)
        encoded = torch.full([rows], UNLABELLED)
        return encoded.masked_scatter(torch.from_numpy(has_one), target.encode(known)) if has_one.any() else encoded
    encoded = target.encode(targets)
    if targets.rows is None:
        return encoded
    return encoded.new_zeros(rows, *encoded.shape[1:]).index_copy(0, torch.from_numpy(targets.rows), encoded)
