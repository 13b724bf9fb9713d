"""Reads new rows as a trained model's training rows were read."""

import csv
import itertools
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from paceline.errors import unknown
from paceline.formats.checkpoint import CheckpointError
from paceline.formats.files.local import local_files
from paceline.formats.files.streams import DataError
from paceline.formats.roles import BUILTINS
from paceline.formats.tables.columns import column_finder
from paceline.formats.tables.frames import frame_columns, is_frame
from paceline.formats.tables.json_rows import cell_of
from paceline.spec import DataSpec
from paceline_trainers.data.arrays import read_array, read_shapes
from paceline_trainers.data.cache import Alive, Decoded, Location, NumpyArray
from paceline_trainers.data.description import Inputs
from paceline_trainers.data.fitting import conform
from paceline_trainers.data.images.decoding import Resize
from paceline_trainers.data.inputs import ArrayInputs
from paceline_trainers.data.own import DatasetSource, OwnInputs, open_dataset
from paceline_trainers.data.reading import Fitted, Reading, read_inputs
from paceline_trainers.data.tables.features import TableInputs
from paceline_trainers.data.tables.matching import Picker
from paceline_trainers.data.tables.table import Table
from paceline_trainers.engine import Source, TensorSource


class UnknownValuesWarning(UserWarning):
    """Some rows have a category that training never saw."""


class Preprocessor(Protocol):
    """A pretrained model's tokenizer or image processor."""

    @property
    def resize(self) -> Resize | None: ...

    def source(self, location: Location, reading: Reading, fitted: Fitted, encode: bool) -> Source: ...


@dataclass(frozen=True)
class Fetched:
    """A dataset that a worker has fetched for a job, in place of a path."""

    location: Location
    alive: Alive
    verbatim: Sequence[str] = ()
    """Columns whose cells are wanted as they were written. Readers that name the same ones decode a table once."""
    listed: Sequence[str] = ()
    """If `location` has only the metadata of a streamed folder of images: the names of all its files."""


@contextmanager
def open_rows(
    name: str | Fetched,
    data: DataSpec,
    inputs: Inputs,
    encode: bool,
    keep: Sequence[str] = (),
    own: Preprocessor | None = None,
) -> Iterator[tuple[Source, dict[str, NumpyArray]]]:
    """A dataset's rows, and what tells them apart: the columns in `keep` and, for image files, their names."""
    with tempfile.TemporaryDirectory() as cache:
        if isinstance(name, str):
            name = Fetched(
                Location(name, Path(cache), {} if name in BUILTINS else local_files([Path(name)])), lambda: None
            )
        location, alive = name.location, name.alive
        if data.dataset:
            if keep:
                raise DataError("the rows of data.dataset have no columns to keep")
            dataset = open_dataset(data.dataset, location, alive)
            yield DatasetSource(dataset, np.arange(len(dataset)), None), {}
        elif isinstance(inputs, OwnInputs):
            raise CheckpointError("this model was trained with no dataset, so it has no way to read one")
        else:
            verbatim = list(name.verbatim or keep)
            reading = read_inputs(location, data, inputs, verbatim, alive, own.resize if own else None)
            kept = {"file": np.array(reading.images.names)} if reading.images else {}
            kept |= dict(_kept(location, reading, each) for each in keep if each not in kept)
            yield own.source(location, reading, inputs, encode) if own else _source(inputs, reading, encode), kept


def _kept(location: Location, reading: Reading, name: str) -> tuple[str, NumpyArray]:
    if reading.images and (samples := reading.images.samples) and (names := samples.layout.columns):
        if not (found := column_finder(names)(name)):
            raise DataError(f"to keep, {location.name} has {unknown('field', name, names)}")
        return found, np.array([cell_of(row[found]) for row in samples.fields([found])], object)
    if reading.images:
        raise DataError(f'images have no column "{name}" to keep; each row has its image\'s name in "file"')
    if isinstance(table := reading.inputs, Table):
        names = [each for each, column in table.columns.items() if not column.within]
        if not (found := column_finder(names)(name)):
            raise DataError(f"to keep, {table.file} has {unknown('column', name, names)}")
        codes, words = table.words(found)
        return found, np.array(words, object)[codes]
    arrays = [each for each, shape in read_shapes(location).items() if tuple(shape) == (len(reading),)]
    if name not in arrays:
        raise DataError(f"to keep, {location.name} has {unknown('array of one value a row', name, arrays)}")
    return name, np.array(read_array(location, name, gaps=True).values)


@contextmanager
def rows_in_memory(
    rows: Any, data: DataSpec, inputs: Inputs, encode: bool, keep: Sequence[str], own: Preprocessor | None = None
) -> Iterator[tuple[Source, dict[str, Any]]]:
    """As `open_rows`, for an array or a table's columns. Those that are kept stay as they are."""
    columns = columns_of(rows) if keep or isinstance(inputs, TableInputs) else {}
    kept = kept_columns(columns, keep)
    if isinstance(inputs, TableInputs):
        with _as_csv(columns, inputs) as path, open_rows(path, data, inputs, encode, (), own) as (source, _):
            yield source, kept
    elif own and isinstance(inputs, ArrayInputs):
        with tempfile.TemporaryDirectory() as cache:
            reading = Reading(Decoded(np.asarray(rows), "the input"))
            yield own.source(Location("the input", Path(cache)), reading, inputs, encode), kept
    else:
        yield _array_rows(rows, inputs, encode), kept


def kept_columns(columns: Mapping[str, Any], keep: Sequence[str]) -> dict[str, Any]:
    find, kept = column_finder(columns), {}
    for name in keep:
        if not (found := find(name)):
            raise DataError(f"to keep, the input has {unknown('column', name, columns)}")
        kept[found] = columns[found]
    return kept


def _array_rows(rows: Any, inputs: ArrayInputs | OwnInputs, encode: bool) -> Source:
    values = np.array(rows, order="C")
    if values.dtype.kind not in "biuf" or not values.ndim or not values.size or not np.isfinite(values).all():
        raise DataError("the input must be an array of finite numbers, with at least one row")
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    if isinstance(inputs, OwnInputs):
        return TensorSource({"inputs": torch.from_numpy(values).to(inputs.example().dtype)})
    return _source(inputs, Reading(Decoded(values, "the input")), encode)


def _source(fitted: Fitted, reading: Reading, encode: bool) -> Source:
    tensor, picker = conform(fitted, reading)
    for message in picker.warnings(share=0) if isinstance(picker, Picker) else ():
        warnings.warn(message, UnknownValuesWarning, stacklevel=2)
    return TensorSource({"inputs": tensor}, encoder=nn.Sequential(picker, fitted.encoder()) if encode else picker)


def columns_of(rows: Any) -> dict[str, Any]:
    """Of a pandas or Polars frame, a dict of columns, a list of dicts, or an array of records."""
    if is_frame(rows):
        return frame_columns(rows)
    if names := getattr(getattr(rows, "dtype", None), "names", None):
        return {name: rows[name] for name in names}
    if isinstance(rows, list | tuple) and rows and all(isinstance(row, Mapping) for row in rows):
        return {str(name): [row.get(name) for row in rows] for name in {name: None for row in rows for name in row}}
    if not isinstance(rows, Mapping):
        raise DataError("to match columns by name, give a DataFrame, a dict of columns, or a list of dicts")
    one_row = all(isinstance(values, str) or not isinstance(values, Sized) for values in rows.values())
    columns = {str(name): [values] if one_row else values for name, values in rows.items()}
    if (
        len({len(each) if isinstance(each, Sized) and not isinstance(each, str) else -1 for each in columns.values()})
        != 1
    ):
        raise DataError("the input's columns must all have the same number of rows")
    return columns


@contextmanager
def _as_csv(columns: dict[str, Any], inputs: TableInputs) -> Iterator[str]:
    """Columns in memory go through the reader of files, so that the two cannot disagree."""
    find, options = column_finder(columns), inputs.options
    if options.columns and not any(map(find, inputs.columns)):  # pandas numbers the columns of a file with no header
        fitting = (options.columns, [name for name in options.columns if name not in options.dispensable])
        names = next((each for each in fitting if len(each) == len(columns)), list(columns))
        find = column_finder(columns := dict(zip(names, columns.values(), strict=True)))
    for name in inputs.columns:
        if not find(name):
            raise DataError(f"the input has {unknown('column', name, columns)}")
    # The training file's separator and decimal mark, so that text is read as it was there, and floats still fit.
    separator, mark = next(iter(options.marks.items()), ("\t", options.decimal or "."))
    marks = {each.name: mark for each in inputs.features if each.kind == "number"}
    marks |= {name: each.mark for name, each in options.writings.items() if each.mark}
    cells = (map(partial(_cell, marks.get(name, ".")), columns[find(name) or ""]) for name in inputs.columns)
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "the input")).open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.writer(file, delimiter=separator)
            counter = next(name for number in itertools.count() if not find(name := f"row {number}"))
            writer.writerow([counter, *inputs.columns])  # with its number, no row is empty
            writer.writerows(zip(itertools.count(), *cells))
        yield str(path)


def _cell(mark: str, value: Any) -> str:
    if isinstance(value, np.ndarray | list | tuple):
        return str(np.asarray(value).tolist())
    if isinstance(value, np.timedelta64):
        value = value.astype("timedelta64[us]").item()
    if value is None or (not isinstance(value, str) and str(value) in ("nan", "NaT", "<NA>")):
        return ""
    if isinstance(value, float | np.floating | Decimal):
        return str(value).replace(".", mark)
    return str(value)
