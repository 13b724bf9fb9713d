"""The targets of rows that are to be predicted. Unlike a test set's, any may be missing, or of a class that is new."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from paceline.formats.files.streams import DataError
from paceline.formats.roles import find_target
from paceline.formats.shards import is_image
from paceline.formats.tables.columns import column_finder
from paceline.spec import DataSpec, SpecError
from paceline_trainers.data.arrays import read_array, read_shapes
from paceline_trainers.data.cache import Decoded, NumpyArray
from paceline_trainers.data.description import Inputs
from paceline_trainers.data.images.decoding import ImageDecoder, Images, Resize
from paceline_trainers.data.inference import Fetched
from paceline_trainers.data.own import DatasetSource, OwnInputs, targets_of
from paceline_trainers.data.reading import DatasetReader, Fitted, naming_images, read_inputs
from paceline_trainers.data.tables.categories import label_finder
from paceline_trainers.data.tables.cells import TEXT_GAPS
from paceline_trainers.data.tables.table import Table
from paceline_trainers.data.tables.targets import NoTargetError, read_target
from paceline_trainers.data.targets import NO_LABEL, Target, labels_of
from paceline_trainers.engine import Source

LABEL_CHARACTERS = 80


@dataclass(frozen=True)
class Truths:
    """Each array has an entry for every row of the dataset."""

    values: NumpyArray
    known: NumpyArray
    """Whether the row can be scored."""
    unseen: NumpyArray | None = None
    """Its class or label that training never saw, or else an empty string."""

    def __getitem__(self, rows: slice) -> "Truths":
        return Truths(self.values[rows], self.known[rows], None if self.unseen is None else self.unseen[rows])


def read_truths(
    dataset: Fetched, source: Source | None, data: DataSpec, inputs: Inputs, target: Target, resize: Resize | None
) -> Truths | None:
    """None if the dataset has no target. Raises DataError if it has one that cannot be read."""
    location, alive = dataset.location, dataset.alive
    if data.dataset and isinstance(source, DatasetSource):  # opened again, it might have its rows in another order
        found, rows = targets_of(source.dataset, data.dataset.factory, alive, 0), len(source)
    elif isinstance(inputs, OwnInputs):
        return None
    elif dataset.listed:
        names = list(filter(is_image, dataset.listed))
        pixels, decoder = Decoded(np.empty((len(names), 0)), location.name), ImageDecoder(0, keeps_faint=False)
        images = Images(pixels, names, list(location.files), decoder)
        found, rows = _of_images(dataset, data, inputs, target, images), len(names)
    else:
        reading = read_inputs(location, data, inputs, list(dataset.verbatim), alive, resize)
        if reading.images:
            found = _of_images(dataset, data, inputs, target, reading.images)
        elif isinstance(reading.inputs, Table):
            found = _of_table(reading.inputs, data.targets, target, location.limits.max_categories)
        else:
            name = find_target(read_shapes(location), data.targets)
            found = read_array(location, name, alive, gaps=True) if name else None
        rows = len(reading)
    if found and found.rows is None and len(found.values) != rows:
        raise DataError(f"{location.name} has {rows:,} rows, but {found.origin} has {len(found.values):,}")
    return _encoded(found, rows, target, data.missing or []) if found else None


def _of_table(table: Table, wanted: list[str], target: Target, most: int) -> Decoded | None:
    find = column_finder(name for name, each in table.columns.items() if not each.within)
    if not (names := list(filter(None, map(find, wanted)))):
        return None
    if len(names) < len(wanted):
        raise DataError(f'{table.file} lacks the target "{next(each for each in wanted if not find(each))}"')
    column, origin = table.columns[names[0]], table.origin(names[0])
    if len(names) == 1 and not target.separator and (column.problem or column.kind not in ("number", "list", "empty")):
        if target.task == "classification":  # the model knows its classes, so nothing need be guessed from these cells
            codes, words = table.words(names[0])
            return Decoded(np.array(words, object)[codes], origin)
        raise DataError(f"{origin} {column.problem or 'does not hold numbers'}")
    try:
        return read_target(table, names, target.separator, False, most, numbers=target.task != "classification")
    except NoTargetError:
        return Decoded(np.zeros((len(table.values), target.outputs), bool), origin) if target.separator else None


def _of_images(dataset: Fetched, data: DataSpec, like: Fitted, target: Target, images: Images) -> Decoded | None:
    section = naming_images(data).replace(split=None)
    reader = DatasetReader(dataset.location, section, "test", "optional", like, like.rules, None, dataset.alive)
    with suppress(SpecError, NoTargetError):  # the table beside the images lacks the column, or that is empty
        if (reading := reader.labelled(images, by_folder=False)).target:
            return reading.target
    if target.task != "classification":
        return None
    # A piece of a streamed dataset cannot tell the folder that wraps all the images from that of its one class.
    find = label_finder(list(map(str, target.classes)))
    paths = images.samples.listed["paths"] if images.samples else images.names
    folders = [each.rpartition("/")[0] for each in paths]
    classes = {each: next((it for it in each.split("/") if find(it) is not None), each) for each in set(folders)}
    return Decoded(np.array([classes[each] for each in folders], object), images.pixels.origin)


def _encoded(found: Decoded, rows: int, target: Target, missing: Sequence[str]) -> Truths:
    if found.values.dtype.kind == "f":
        found = found.only(np.asarray(np.isfinite(found.values).reshape(len(found.values), -1).all(1)))
    shape = () if target.task == "classification" else (target.outputs,)
    values = np.zeros((rows, *shape), np.float32 if shape else np.int64)
    known, unseen = np.zeros(rows, bool), np.full(rows, "", object)
    places, find = slice(None) if found.rows is None else found.rows, label_finder(list(map(str, target.classes)))
    if not len(found.values):
        return Truths(values, known)
    if target.task == "classification":
        gaps = {*TEXT_GAPS, *NO_LABEL, *map(str.lower, missing)}
        distinct: dict[str, int] = {}
        inverse = np.fromiter((distinct.setdefault(str(each), len(distinct)) for each in labels_of(found)), int)
        numbers = {label: find(label) for label in distinct}
        new = ["" if at is not None or label.lower() in gaps else label for label, at in numbers.items()]
        values[places] = np.array([at or 0 for at in numbers.values()])[inverse]
        known[places] = np.array([at is not None for at in numbers.values()])[inverse]
        unseen[places] = np.array([each[:LABEL_CHARACTERS] for each in new], object)[inverse]
        return Truths(values, known, unseen)
    if target.separator and found.names:
        is_new, names = np.array([find(each) is None for each in found.names]), np.array(found.names, object)
        hot = np.column_stack([found.values[:, is_new], np.ones(len(found.values), bool)])
        unseen[places] = np.array([*(each[:LABEL_CHARACTERS] for each in names[is_new]), ""], object)[hot.argmax(1)]
        found = replace(found, values=found.values[:, ~is_new], names=names[~is_new].tolist())
    if found.values.size:
        values[places] = target.encode(found).numpy()
    known[places] = unseen[places] == ""
    return Truths(values, known, unseen)
