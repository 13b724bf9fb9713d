"""Reads a dataset of any built-in form: its inputs, its target, and what there is to say about it."""

from dataclasses import dataclass, field
from typing import Any

from paceline.formats.roles import Columns, check_names, choose_arrays, choose_columns, find_inputs
from paceline.formats.streams import DataError
from paceline.formats.survey import Survey
from paceline.spec import DataSpec
from paceline.spec.kind import Labels
from paceline_trainers.datasets.arrays import read_array, read_shapes
from paceline_trainers.datasets.cache import Alive, Decoded, Location
from paceline_trainers.datasets.features import TableInputs
from paceline_trainers.datasets.images import Images, read_images
from paceline_trainers.datasets.inputs import ArrayInputs
from paceline_trainers.datasets.tables import Table, TableOptions, read_table

Fitted = ArrayInputs | TableInputs


@dataclass
class Reading:
    inputs: Decoded | Table
    target: Decoded | None = None
    inputs_name: str = "x"
    target_name: str = "y"
    columns: Columns | None = None
    images: Images | None = None
    contents: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.inputs.values)


def table_options(data: DataSpec) -> TableOptions:
    return TableOptions(categories=data.categories, decimal=data.decimal, date_order=data.date_order)


def read(location: Location, data: DataSpec, role: str, labels: Labels, like: Fitted | None, alive: Alive) -> Reading:
    """For training. A validation set is read `like` the training set."""
    form, partial = location.form(), labels == "partial"
    check_names(data, role, Survey(form=form), labels)
    _check_form(location, form, like)
    if form == "table":
        options = like.options if isinstance(like, TableInputs) else table_options(data)
        table = read_table(location, options, alive)
        columns = choose_columns(list(table.columns), data, role, labels)
        reading = Reading(table, table.target(columns.target, partial) if columns.target else None, columns=columns)
        reading.target_name = columns.target or ""
        reading.contents["columns"] = {name: column.kind for name, column in table.columns.items()}
    elif form == "images":
        images = _images(location, data.image_size, like, alive)
        classes = None if labels == "unused" else images.labels(labels == "needed", partial)
        reading = Reading(images.pixels, classes, target_name="folder", images=images)
        reading.contents["not_images"] = len(images.others)
    else:
        inputs, target = choose_arrays(read_shapes(location), data, role, labels)
        reading = Reading(read_array(location, inputs, alive), inputs_name=inputs)
        if target:
            reading.target, reading.target_name = read_array(location, target, alive, gaps=partial), target
    if reading.target and isinstance(reading.inputs, Decoded) and len(reading.target.values) != len(reading):
        counts = f"{len(reading):,} rows, but {reading.target.origin} has {len(reading.target.values):,}"
        raise DataError(f"{reading.inputs.origin} has {counts}")
    reading.contents["rows"] = len(reading)
    return reading


def read_inputs(location: Location, like: Fitted) -> Reading:
    """Read only what a trained model takes."""
    _check_form(location, form := location.form(), like)
    if isinstance(like, TableInputs):
        return Reading(read_table(location, like.options))
    if form == "images":
        images = _images(location, None, like, lambda: None)
        return Reading(images.pixels, images=images)
    shapes = read_shapes(location)
    if not (name := like.array if like.array in shapes else find_inputs(shapes)):
        raise DataError(f'{location.name} has no array "{like.array}"; it has {", ".join(shapes)}')
    return Reading(read_array(location, name))


def _check_form(location: Location, form: str, like: Fitted | None) -> None:
    if like is None:
        return
    takes_images = isinstance(like, ArrayInputs) and like.layout in ("hw", "hwc") and like.dtype == "uint8"
    if form != like.form and not (form == "images" and takes_images):
        trained_on = "a table" if like.form == "table" else "images" if takes_images else "arrays"
        raise DataError(
            f"{location.name} holds {'a table' if form == 'table' else form}, but training was on {trained_on}"
        )


def _images(location: Location, size: tuple[int, int] | None, like: Fitted | None, alive: Alive) -> Images:
    if not isinstance(like, ArrayInputs):
        return read_images(location, size, None, alive)
    channels, height, width = like.network_shape
    return read_images(location, (height, width), channels, alive)
