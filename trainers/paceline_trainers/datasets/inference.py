"""Reads new rows as a trained model's training rows were read."""

import csv
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from paceline.formats.checkpoint import CheckpointError
from paceline.formats.local import local_files
from paceline.formats.roles import BUILTINS
from paceline.formats.streams import DataError
from paceline.spec import DataSpec
from paceline_trainers.datasets.cache import Decoded, Location
from paceline_trainers.datasets.description import Inputs
from paceline_trainers.datasets.fitting import conform
from paceline_trainers.datasets.inputs import ArrayInputs
from paceline_trainers.datasets.own import DatasetSource, OwnInputs, open_dataset
from paceline_trainers.datasets.reading import Fitted, Reading, read_inputs
from paceline_trainers.engine import Source, TensorSource


@contextmanager
def open_rows(name: str, data: DataSpec, inputs: Inputs, encode: bool) -> Iterator[tuple[Source, list[str]]]:
    """A dataset's rows and, if they are image files, their names."""
    with tempfile.TemporaryDirectory() as cache:
        location = Location(name, Path(cache), {} if name in BUILTINS else local_files([Path(name)]))
        if data.dataset:
            own = open_dataset(data.dataset, location, lambda: None)
            yield DatasetSource(own, np.arange(len(own)), None), []
        elif isinstance(inputs, OwnInputs):
            raise CheckpointError("this model was trained with no dataset, so it has no way to read one")
        else:
            reading = read_inputs(location, inputs)
            yield _source(inputs, reading, encode), reading.images.names if reading.images else []


def array_rows(rows: Any, inputs: ArrayInputs | OwnInputs) -> Source:
    values = np.array(rows, order="C")
    if values.dtype.kind not in "biuf" or not values.ndim or not values.size or not np.isfinite(values).all():
        raise DataError("the input must be an array of finite numbers, with at least one row")
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    if isinstance(inputs, OwnInputs):
        return TensorSource({"inputs": torch.from_numpy(values).to(inputs.example().dtype)})
    return _source(inputs, Reading(Decoded(values, "the input")), encode=True)


def _source(fitted: Fitted, reading: Reading, encode: bool) -> Source:
    tensor, picker = conform(fitted, reading)
    return TensorSource({"inputs": tensor}, encoder=nn.Sequential(picker, fitted.encoder()) if encode else picker)


@contextmanager
def as_csv(columns: Any) -> Iterator[str]:
    """Columns in memory go through the reader of files, so that the two cannot disagree."""
    if not hasattr(columns, "items"):
        raise DataError("this model was trained on a table; give a DataFrame, or a dict of columns")
    names, values = zip(*columns.items(), strict=True)
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "the input")).open("w", encoding="utf-8-sig", newline="") as file:
            rows = (["NA" if cell is None else str(cell) or "NA" for cell in row] for row in zip(*values, strict=True))
            csv.writer(file, delimiter="\t").writerows([names, *rows])
        yield str(path)
