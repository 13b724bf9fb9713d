"""What a job predicts: classes, mapped to 0, 1, … and back, or numbers, scaled and scaled back."""

from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from paceline.formats.streams import DataError
from paceline_trainers.datasets.cache import Decoded, NumpyArray
from paceline_trainers.datasets.cells import spelling

Task = Literal["classification", "regression"]
Label = bool | int | float | str

FEW_VALUES = 20
MAX_CLASSES = 100_000
NO_LABEL = ("", "-1", "unlabelled", "unlabeled")
UNLABELLED = -1
"""A batch's target, for a row that has none."""


def _flat(array: Decoded) -> NumpyArray:
    """(rows,) for one target, and (rows, outputs) for several."""
    values = np.asarray(array.values).reshape(len(array.values), -1)
    return values[:, 0] if values.shape[1] == 1 else values


def _one_hot(values: NumpyArray) -> bool:
    numeric = values.ndim == 2 and values.dtype.kind not in "US"
    return bool(numeric and ((values == 0) | (values == 1)).all() and (values.sum(1) == 1).all())


def labels_of(array: Decoded) -> NumpyArray:
    """One label a row, the same whether it was saved as 3, 3.0 or one-hot."""
    values = _flat(array)
    if _one_hot(values):
        return np.asarray(values.argmax(1))
    if values.ndim != 1:
        raise DataError(f"{array.origin} has the shape {array.values.shape}; classes need one label a row")
    if values.dtype.kind == "S":
        return np.char.decode(values, "utf-8", "backslashreplace")
    whole = values.dtype.kind == "f" and (values % 1 == 0).all() and np.abs(values).max() < 2**53
    return values.astype(np.int64) if whole else values


def labelled(array: Decoded) -> tuple[NumpyArray, Decoded]:
    """Of a partial target: which rows have one, and theirs. -1 marks a gap, unless it is one of just two classes."""
    values = _flat(array)
    if values.dtype.kind in "US":
        known = ~np.isin(np.char.lower(labels_of(array)), NO_LABEL)
    elif values.ndim > 1:
        known = np.asarray(np.nan_to_num(values).any(1))
    else:
        known = ~np.isnan(values)
        if np.unique(values[known]).tolist() != [-1, 1]:
            known &= values != -1
    return known, Decoded(values[known], array.origin)


def guess_task(array: Decoded) -> Task:
    """Words are classes. So are whole numbers that take few values, or that count up from 0 or 1."""
    if _flat(array).ndim != 1 and not _one_hot(_flat(array)):
        return "regression"
    labels = labels_of(array)
    if labels.dtype.kind in "Ub":
        return "classification"
    if labels.dtype.kind == "f":
        return "regression"
    distinct = np.unique(labels)
    numbered = distinct[0] in (0, 1) and int(distinct[-1]) - int(distinct[0]) == len(distinct) - 1
    few = len(distinct) <= FEW_VALUES and (numbered or len(distinct) < len(labels) or len(distinct) <= 2)
    return "classification" if few or (numbered and len(labels) >= 3 * len(distinct)) else "regression"


class Target(BaseModel):
    name: str
    task: Task
    classes: list[Label] = []
    counts: list[int] = []
    """Training rows of each class."""
    mean: list[float] = []
    std: list[float] = []

    @classmethod
    def fit(cls, name: str, array: Decoded, rows: NumpyArray, task: Task) -> "Target":
        if task == "regression":
            values = _numbers(array)[rows]
            std = values.std(0)
            if not np.isfinite(std).all():
                raise DataError(f"{array.origin} holds numbers that are too large to scale")
            return cls(name=name, task=task, mean=values.mean(0).tolist(), std=np.where(std > 0, std, 1.0).tolist())
        classes, counts = (each.tolist() for each in np.unique(labels_of(array)[rows], return_counts=True))
        if len(classes) == 1:
            raise DataError(f"{array.origin} has only one class, {classes[0]!r}; there is nothing to tell apart")
        if len(classes) > MAX_CLASSES:
            raise DataError(f"{array.origin} has more than {MAX_CLASSES:,} classes; is the task regression?")
        return cls(name=name, task=task, classes=classes, counts=counts)

    @property
    def outputs(self) -> int:
        return len(self.classes or self.mean)

    def encode(self, array: Decoded) -> Tensor:
        """Class numbers of shape (rows,), or standardised numbers of shape (rows, outputs)."""
        if self.task == "regression":
            values = _numbers(array)
            if values.shape[1] != self.outputs:
                raise DataError(f"{array.origin} has {values.shape[1]} targets a row; training has {self.outputs}")
            return torch.from_numpy((values - self.mean) / self.std).float()
        distinct, first_rows, inverse = np.unique(labels_of(array), return_index=True, return_inverse=True)
        numbers: dict[Label, int] = {label: number for number, label in enumerate(self.classes)}
        # A folder's name is text, where an array's label is a number: "3" is the class 3.
        numbers = {spelling(str(label)): number for label, number in numbers.items()} | numbers
        labels = [label if label in numbers else spelling(str(label)) for label in distinct.tolist()]
        for label, own, row in zip(labels, distinct.tolist(), first_rows, strict=True):
            if label not in numbers:
                raise DataError(
                    f"{array.origin} has the class {own!r} in row {row} (counting from 0), and no training row has"
                )
        return torch.tensor([numbers[label] for label in labels])[torch.from_numpy(inverse)]

    def finish(self, outputs: Tensor) -> Tensor:
        """From a network's outputs, each class's probability, or the numbers in the user's own units."""
        if self.task == "classification":
            return outputs.float().softmax(1)
        outputs = outputs.double()
        return outputs * outputs.new_tensor(self.std) + outputs.new_tensor(self.mean)


def _numbers(array: Decoded) -> NumpyArray:
    if array.values.dtype.kind in "US":
        raise DataError(f"{array.origin} holds text, and regression needs numbers")
    return np.asarray(array.values, dtype=np.float64).reshape(len(array.values), -1)
