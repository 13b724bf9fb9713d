"""Reads a dataset of any built-in form: its inputs, its target, and what there is to say about it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from paceline.errors import unknown
from paceline.formats.files.streams import DataError
from paceline.formats.inspection import Form, Inspection, shards_of
from paceline.formats.roles import (
    TARGET_NAMES,
    Columns,
    check_names,
    choose_arrays,
    choose_columns,
    choose_fields,
    find_inputs,
    is_table_after_all,
)
from paceline.formats.rules import Since
from paceline.formats.shards import FILE_NAME, ShardLayout
from paceline.formats.tables.columns import column_finder
from paceline.formats.trained_on import is_pixels, wrong_form
from paceline.spec import DataSpec
from paceline.spec.families.kind import Labels
from paceline_trainers.data.arrays import read_array, read_shapes
from paceline_trainers.data.cache import Alive, Decoded, Location
from paceline_trainers.data.images.decoding import Images, Resize, Window, read_images
from paceline_trainers.data.images.labels import (
    by_image,
    field_classes,
    holds_classes,
    metadata_among,
    rows_of_images,
)
from paceline_trainers.data.images.shards import Samples, fields_as_table, read_samples
from paceline_trainers.data.inputs import ArrayInputs
from paceline_trainers.data.splits.holdout import split_column
from paceline_trainers.data.tables.features import TableInputs
from paceline_trainers.data.tables.options import table_options
from paceline_trainers.data.tables.selection import prose_among
from paceline_trainers.data.tables.table import Table, read_table
from paceline_trainers.data.tables.targets import NoTargetError, read_target
from paceline_trainers.data.targets import names_classes

Fitted = ArrayInputs | TableInputs


@dataclass
class Reading:
    inputs: Decoded | Table
    target: Decoded | None = None
    inputs_name: str = "x"
    target_names: list[str] = field(default_factory=list)
    """The columns or the array that the target comes from. There are none if it is the images' folders."""
    split_by: Decoded | None = None
    """Each row's group or time, for `data.split`."""
    columns: Columns | None = None
    images: Images | None = None
    contents: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.inputs.values)

    @property
    def target_name(self) -> str:
        return ", ".join(self.target_names) or "folder"


@dataclass(frozen=True)
class DatasetReader:
    """Reads the dataset that `data` names as `role`, for training. A validation set is read `like` the training set."""

    location: Location
    data: DataSpec
    role: str
    labels: Labels
    like: Fitted | None
    rules: int
    window: Window | Literal["auto"] | None
    alive: Alive
    whole_text: bool = False
    resize: Resize | None = None
    """These two are for a pretrained model, which has a tokenizer or an image processor of its own."""

    def read(self) -> Reading:
        form, layout = form_for(self.location, self.data, self.like)
        check_names(self.data, self.role, Inspection(form=form, shards=layout), self.labels)
        _check_form(self.location, form, self.like)
        if form == "images":
            reading = self._images(read_samples(self.location, layout, self.data, self.rules, self.alive))
        else:
            reading = self._table() if form == "table" else self._arrays()
        if reading.target and self._strict and names_classes(reading.target_name):
            reading.target = replace(reading.target, coded=True)
        reading.contents["rows"] = len(reading)
        return reading

    @property
    def _strict(self) -> bool:
        return self.rules >= Since.STRICT_TABLES

    def _table(self) -> Reading:
        like, data = self.like, self.data
        options = like.reading(data.targets) if isinstance(like, TableInputs) else table_options(data, self.rules)
        options.whole_text = self.whole_text
        reading = Reading(table := read_table(self.location, options, self.alive))
        reading.columns = self._read_roles(reading, table, data, self.labels)
        finds_prose = self._strict and self.labels == "needed" and not (like or self.whole_text)
        if finds_prose and (prose := prose_among(table, reading.columns)):
            options = options.model_copy(update={"text": [*options.text, *prose]})
            reading.inputs = table = read_table(self.location, options, self.alive)
        reading.contents["columns"] = {name: each.kind for name, each in table.columns.items() if not each.within}
        return reading

    def _read_roles(self, reading: Reading, table: Table, data: DataSpec, labels: Labels) -> Columns:
        """Put the table's target and the column of its split into `reading`."""
        columns = choose_columns(
            [name for name, each in table.columns.items() if not each.within], data, self.role, labels
        )
        if columns.targets:
            most, reading.target_names = self.location.limits.max_categories, columns.targets
            reading.target = read_target(table, columns.targets, data.label_separator, labels == "partial", most)
        if data.split and columns.split:
            reading.split_by = split_column(table, columns.split, data.split)
        return columns

    def _images(self, samples: Samples | None) -> Reading:
        """Those of `samples`, or else the dataset's image files."""
        if isinstance(self.like, ArrayInputs):
            images = _images_like(self.location, self.like, self.alive, self.resize, samples)
        else:
            size = self.data.image_size
            images = read_images(self.location, size, None, self.alive, self.window, self.resize, self.rules, samples)
        return self.labelled(images)

    def labelled(self, images: Images, by_folder: bool = True) -> Reading:
        """With their target, and the column of the split."""
        reading, origin, samples = Reading(images.pixels, images=images), images.pixels.origin, images.samples
        if samples and samples.layout.images:
            chosen = choose_fields(samples.layout, self.data, self.role, self.labels)
            fields = samples.fields([*chosen.targets, *filter(None, [chosen.split])])
            reading.target, reading.split_by = self.read_fields(samples.layout, chosen, fields, images.names)
            reading.target_names = chosen.targets
            if reading.target and not len(reading.target.values):
                raise NoTargetError(f"{reading.target.origin} is the target, and no row has one")
        elif self.rules >= Since.IMAGE_METADATA and (self.labels in ("needed", "optional") or self.data.split):
            self._read_metadata(reading, images)
        if by_folder and not reading.target and self.labels != "unused":
            reading.target = images.labels(self.labels == "needed", self.labels == "partial", self.rules)
        if self.role == "train" and self.data.split and self.data.split.column and not reading.split_by:
            raise DataError(
                f"for data.split, {origin} needs a metadata.csv with {FILE_NAME} and {self.data.split.column}"
            )
        reading.contents["not_images"] = len(images.others)
        return reading

    def read_fields(
        self, layout: ShardLayout, chosen: Columns, rows: list[dict[str, Any]], names: Sequence[str]
    ) -> tuple[Decoded | None, Decoded | None]:
        """The target and the column of the split, from the fields of images that have these names."""
        target, split_by, columns, partial = None, None, chosen.targets, self.labels == "partial"
        origin = f'{self.location.name} (field "{", ".join(columns[:5])}")'
        values = [row.get(columns[0]) for row in rows] if columns else []
        if not self.data.label_separator and holds_classes(layout, columns, values):
            target, columns = field_classes(values, columns[0] in layout.labels, origin, names, partial), []
        if not (columns or chosen.split):
            return target, None
        options = table_options(self.data.replace(target=columns), self.rules)
        options.every_row = True
        table = fields_as_table(self.location, rows, options, self.alive)
        if columns:
            target = read_target(
                table, columns, self.data.label_separator, partial, self.location.limits.max_categories
            )
            target = replace(target, origin=origin, place=names.__getitem__)
        if self.data.split and chosen.split:
            split_by = replace(split_column(table, chosen.split, self.data.split), place=names.__getitem__)
        return target, split_by

    def _read_metadata(self, reading: Reading, images: Images) -> None:
        if not (file := metadata_among(images.others, origin := images.pixels.origin)):
            return
        options = table_options(self.data, self.rules)
        options.verbatim.append(FILE_NAME)
        whole = replace(self.location, place=None)  # a stream's sample has all of the table
        table = read_table(whole, options, self.alive, only=file)
        if not (names := column_finder(table.columns)(FILE_NAME)):
            if self.data.targets:
                raise DataError(f"{file} must name each image, and has {unknown('column', FILE_NAME, table.columns)}")
            return
        data, others = self.data, [name for name in table.columns if name != names]
        in_folders = len({name.rpartition("/")[0] for name in images.names}) > 1
        split = data.split and data.split.column
        if len(others) == 1 and not (data.targets or split or in_folders or others[0].lower() in TARGET_NAMES):
            data, options.verbatim = data.replace(target=others[0]), [names, *others]
            table = read_table(whole, options, self.alive, only=file)
        wanted: Labels = "optional" if in_folders else self.labels
        self._read_roles(reading, table, data, "unused" if self.labels in ("unused", "partial") else wanted)
        if not (reading.target or reading.split_by):
            return
        rows = rows_of_images(table, images.names, origin, are_all=not self.location.place)
        reading.target, reading.split_by = (
            each and by_image(each, rows, len(table.values), images.names)
            for each in (reading.target, reading.split_by)
        )
        if reading.split_by and (rows < 0).any():
            raise DataError(
                f"{file} has no row for {images.names[rows.argmin()]}, and data.split needs one for each image"
            )
        images.others.remove(file)

    def _arrays(self) -> Reading:
        location, split = self.location, self.data.split
        inputs, target = choose_arrays(read_shapes(location), self.data, self.role, self.labels)
        reading = Reading(values := read_array(location, inputs, self.alive), inputs_name=inputs)
        if target:
            reading.target = read_array(location, target, self.alive, gaps=self.labels == "partial")
            reading.target_names = [target]
            if len(reading.target.values) != len(reading):
                counts = f"{len(reading):,} rows, but {reading.target.origin} has {len(reading.target.values):,}"
                raise DataError(f"{values.origin} has {counts}")
        if split and split.column and self.role == "train":
            reading.split_by = read_array(location, split.column, self.alive)
        return reading


def form_for(location: Location, data: DataSpec, like: Fitted | None = None) -> tuple[Form, ShardLayout | None]:
    """The form in which a job reads a dataset and, for images in shards, how they lie."""
    if (form := location.form()) != "images":
        return form, None
    layout = location.shards or shards_of(location.files, location.open, location.limits)
    return ("table", None) if layout and not takes_images(layout, data, like) else (form, layout)


def takes_images(layout: ShardLayout, data: DataSpec, like: Fitted | None) -> bool:
    """Whether the inputs are the shards' images, and not Parquet's other columns."""
    return not (layout.is_parquet and isinstance(like, TableInputs) if like else is_table_after_all(layout, data))


def naming_images(data: DataSpec) -> DataSpec:
    """A trained model's section, whose `features` are left out unless they name images."""
    return data if data.image_size else data.replace(features=None)


def read_inputs(
    location: Location, data: DataSpec, like: Fitted, keep: list[str], alive: Alive, resize: Resize | None = None
) -> Reading:
    """Read only what a trained model takes and, as they were written, the columns in `keep`."""
    form, layout = form_for(location, data, like)
    _check_form(location, form, like)
    if isinstance(like, TableInputs):
        return Reading(read_table(location, like.reading(keep, every_row=True), alive))
    if form == "images":
        samples = read_samples(location, layout, naming_images(data), like.rules, alive)
        images = _images_like(location, like, alive, resize, samples)
        return Reading(images.pixels, images=images)
    shapes = read_shapes(location)
    if not (name := like.array if like.array in shapes else find_inputs(shapes)):
        raise DataError(f'{location.name} has no array "{like.array}"; it has {", ".join(shapes)}')
    return Reading(read_array(location, name, alive))


def _check_form(location: Location, form: str, like: Fitted | None) -> None:
    takes_images = isinstance(like, ArrayInputs) and is_pixels(like.layout, like.dtype)
    if like and (fault := wrong_form(location.name, form, like.form, takes_images)):
        raise DataError(fault)


def _images_like(
    location: Location, like: ArrayInputs, alive: Alive, resize: Resize | None, samples: Samples | None
) -> Images:
    channels, height, width = like.network_shape
    return read_images(location, (height, width), channels, alive, like.window, resize, like.rules, samples)
