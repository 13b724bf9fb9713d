"""What a job predicts: classes, mapped to 0, 1, … and back; several labels; or numbers, scaled and scaled back."""

import re
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from paceline.formats.files.streams import DataError
from paceline_trainers.data.cache import Decoded, NumpyArray
from paceline_trainers.data.tables.categories import is_padded, label_finder

Task = Literal["classification", "regression", "multilabel"]
Label = bool | int | float | str

FEW_VALUES = 20
MAX_CLASSES = 100_000
NO_LABEL = ("", "-1", "unlabelled", "unlabeled")
UNLABELLED = -1
"""A batch's target, for a row that has none."""
_CODED = re.compile(
    r"(?i)((.*[\W_])?(class(es)?|labels?|category|code|type|id)|.*(?-i:[a-z](Class|Label|Category|Code|Type|I[dD])))"
)


def names_classes(name: str) -> bool:
    return bool(_CODED.fullmatch(name))


def _flat(array: Decoded) -> NumpyArray:
    """(rows,) for one target, and (rows, outputs) for several."""
    values = np.asarray(array.values).reshape(len(array.values), -1)
    return values[:, 0] if values.shape[1] == 1 else values


def _multi_hot(values: NumpyArray) -> bool:
    return bool(values.ndim == 2 and values.dtype.kind not in "US" and ((values == 0) | (values == 1)).all())


def _one_hot(values: NumpyArray) -> bool:
    return _multi_hot(values) and bool((values.sum(1) == 1).all())


def labels_of(array: Decoded) -> NumpyArray:
    """One label a row, the same whether it was saved as 3, 3.0 or one-hot."""
    values = _flat(array) if array.written is None else array.written
    if _one_hot(values):
        return np.asarray(np.array(array.names)[values.argmax(1)] if array.names else values.argmax(1))
    if values.ndim != 1:
        advice = "; for several, set trainer.task: multilabel" * _multi_hot(values)
        raise DataError(f"{array.origin} has the shape {array.values.shape}; classes need one label a row{advice}")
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
    return known, replace(array, values=values).only(known)


def guess_task(array: Decoded) -> Task:
    """Words are classes. So are whole numbers that take few values, that count up from 0 or 1, that are written
    with leading zeros, or that are named as codes. Several columns of 0 and 1 are labels, unless they are one-hot."""
    if array.are_classes:
        return "classification"
    if (values := _flat(array)).ndim != 1 and (array.names or not _one_hot(values)):
        return "multilabel" if _multi_hot(values) else "regression"
    if array.written is not None and not (values % 1).any():
        codes = np.unique(array.written).tolist()
        if any(map(is_padded, codes)) and len(values) >= 3 * len(codes):
            return "classification"
    labels = labels_of(replace(array, written=None))
    if labels.dtype.kind in "Ub":
        return "classification"
    if labels.dtype.kind == "f":
        return "regression"
    distinct = np.unique(labels)
    numbered = distinct[0] in (0, 1) and int(distinct[-1]) - int(distinct[0]) == len(distinct) - 1
    few = len(distinct) <= FEW_VALUES and (numbered or len(distinct) < len(labels) or len(distinct) <= 2)
    repeating = len(labels) >= 3 * len(distinct)
    return "classification" if few or (repeating and (numbered or array.coded)) else "regression"


def strata(array: Decoded, task: Task) -> NumpyArray | None:
    """What a split keeps the shares of: each row's class, or the rarest of its labels."""
    if task != "multilabel":
        return labels_of(array) if task == "classification" else None
    hot = _hot(array)
    return np.asarray(np.where(hot.any(1), hot[:, np.argsort(hot.sum(0), kind="stable")].argmax(1), -1))


class Target(BaseModel):
    name: str
    task: Task
    classes: list[Label] = []
    counts: list[int] = []
    """Training rows of each class."""
    mean: list[float] = []
    std: list[float] = []
    names: list[str] = []
    """Of several numbers, if they are a table's columns."""
    separator: str | None = None
    """What stands between the labels of a row, if they come from one column."""

    @classmethod
    def fit(cls, name: str, array: Decoded, rows: NumpyArray, task: Task) -> "Target":
        if task == "regression":
            values = _numbers(array)[rows]
            std = values.std(0)
            if not np.isfinite(std).all():
                raise DataError(f"{array.origin} holds numbers that are too large to scale")
            mean, std = values.mean(0).tolist(), np.where(std > 0, std, 1.0).tolist()
            return cls(name=name, task=task, mean=mean, std=std, names=list(array.names))
        if task == "multilabel":
            counts = _hot(array)[rows].sum(0).tolist()
            return cls(name=name, task=task, classes=list(array.names or range(len(counts))), counts=counts)
        # A split by group, time or fold may leave a class with no training row.
        distinct, numbers = np.unique(labels_of(array), return_inverse=True)
        classes, counts = distinct.tolist(), np.bincount(numbers[rows], minlength=len(distinct)).tolist()
        if np.count_nonzero(counts) == 1:
            only, where = classes[int(np.argmax(counts))], " in the rows that are not held out" * (len(classes) > 1)
            raise DataError(f"{array.origin} has only one class{where}, {only!r}; there is nothing to tell apart")
        if len(classes) > MAX_CLASSES:
            raise DataError(f"{array.origin} has more than {MAX_CLASSES:,} classes; is the task regression?")
        return cls(name=name, task=task, classes=classes, counts=counts)

    @property
    def outputs(self) -> int:
        return len(self.classes or self.mean)

    @property
    def takes_threshold(self) -> bool:
        return self.task == "multilabel" or len(self.classes) == 2

    @property
    def positive(self) -> int:
        """Of two classes, the rarer in training, or else the later."""
        return int(self.counts[1] <= self.counts[0])

    def encode(self, array: Decoded) -> Tensor:
        """Class numbers of shape (rows,); or (rows, outputs) of standardised numbers, or of 0 and 1 for labels."""
        if self.task == "multilabel":
            hot = _hot(array)
            if not array.names and hot.shape[1] != self.outputs:
                raise DataError(f"{array.origin} has {hot.shape[1]} labels a row; training has {self.outputs}")
            encoded = torch.zeros(len(hot), self.outputs)
            places = self._numbers_of(list(array.names), hot.argmax(0), array) if array.names else range(self.outputs)
            encoded[:, list(places)] = torch.from_numpy(hot).float()
            return encoded
        if self.task == "regression":
            values = _numbers(array)
            if values.shape[1] != self.outputs:
                raise DataError(f"{array.origin} has {values.shape[1]} targets a row; training has {self.outputs}")
            return torch.from_numpy((values - self.mean) / self.std).float()
        distinct, first_rows, inverse = np.unique(labels_of(array), return_index=True, return_inverse=True)
        return torch.tensor(self._numbers_of(distinct.tolist(), first_rows, array))[torch.from_numpy(inverse)]

    def _numbers_of(self, labels: list[Label], first_rows: NumpyArray, array: Decoded) -> list[int]:
        # A folder's name is text, where an array's label is a number: "3" is the class 3.
        find, numbers = label_finder(list(map(str, self.classes))), []
        for label, row in zip(labels, first_rows, strict=True):
            if (number := find(str(label))) is None:
                raise DataError(
                    f"{array.origin} has the class {label!r} in {array.where(row)}, and no training row has. "
                    "Correct it, remove such rows, or add some to the training set"
                )
            numbers.append(number)
        return numbers

    def finish(self, outputs: Tensor) -> Tensor:
        """From a network's outputs, each class's or label's probability, or the numbers in the user's own units."""
        if self.task != "regression":
            return outputs.float().softmax(1) if self.task == "classification" else outputs.float().sigmoid()
        outputs = outputs.double()
        return outputs * outputs.new_tensor(self.std) + outputs.new_tensor(self.mean)


def _hot(array: Decoded) -> NumpyArray:
    """(rows, labels) of booleans."""
    if not _multi_hot(values := np.asarray(array.values).reshape(len(array.values), -1)):
        raise DataError(
            f"{array.origin} holds other values than 0 and 1. For the task multilabel, list several yes/no columns in "
            "data.target, give a multi-hot array, or set data.label_separator"
        )
    return np.asarray(values != 0)


def _numbers(array: Decoded) -> NumpyArray:
    if array.values.dtype.kind in "US":
        raise DataError(f"{array.origin} holds text, and regression needs numbers")
    return np.asarray(array.values, dtype=np.float64).reshape(len(array.values), -1)
