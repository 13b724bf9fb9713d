"""Where images get their targets from: their folders, the table metadata.csv beside them, or their own fields."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from paceline.formats.files.archives import split_named, wrapper_of
from paceline.formats.files.streams import DataError
from paceline.formats.rules import RULES, Since
from paceline.formats.shards import CLASS, FILE_NAME, ShardLayout, is_metadata
from paceline.formats.tables.columns import column_finder
from paceline_trainers.data.cache import Decoded, NumpyArray
from paceline_trainers.data.description import some
from paceline_trainers.data.tables.table import Table

_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}


def folder_labels(names: list[str], origin: str, required: bool, partial: bool, rules: int) -> Decoded | None:
    """Each image's class, which is the name of its folder. If they are `partial`, a loose image's is empty."""
    wrapper = wrapper_of(names)
    paths = [name.removeprefix(wrapper).split("/") for name in names]
    if all(len(path) == 1 for path in paths):
        if required and not wrapper:
            raise DataError(
                f"{origin} has no classes; put each image in a folder that is named after its class, "
                f"or add a metadata.csv with the columns {FILE_NAME} and label"
            )
        return (
            Decoded(np.array([wrapper.split("/")[-2]] * len(paths)), origin, place=names.__getitem__)
            if required
            else None
        )
    if loose := next((name for name, path in zip(names, paths, strict=True) if len(path) == 1), None):
        if required:
            raise DataError(f"{origin}: {loose} is not in the folder of a class")
        if not partial:
            return None
    tops = sorted({path[0] for path in paths})
    if {top.lower() for top in tops} <= _SPLITS or (
        rules >= Since.IMAGE_METADATA and required and _are_no_classes(paths)
    ):
        raise DataError(
            f"{origin} has the folders {some(tops)}, which look like splits and not like classes; make each a dataset, "
            f"for data.train and data.validation. If they are classes, give each image's in a metadata.csv, with the "
            f"columns {FILE_NAME} and label"
        )
    return Decoded(np.array([path[0] if path[1:] else "" for path in paths]), origin, place=names.__getitem__)


def shard_labels(paths: list[str], layout: ShardLayout, origin: str, required: bool, partial: bool) -> Decoded | None:
    """For images in tars whose fields give no target, the classes that their folders give."""
    folders = {path.rpartition("/")[0] for path in paths}
    if not any(folders) or (layout.images and len(folders) == 1):
        if not required:
            return None
        named = f"name one of the fields {some(layout.columns)} in data.target; or " * bool(layout.columns)
        raise DataError(f"{origin} has no classes; {named}give each sample a .cls file with its class")
    return folder_labels(paths, origin, required, partial, RULES)


def holds_classes(layout: ShardLayout, columns: list[str], values: Sequence[Any]) -> bool:
    """Whether the format itself says that the one column has a class in each row."""
    named = len(columns) == 1 and (columns[0] in layout.labels or (columns[0] == CLASS and not layout.is_parquet))
    return named and not any(isinstance(each, list | dict) for each in values)


def field_classes(
    values: Sequence[Any], are_names: bool, origin: str, names: Sequence[str], partial: bool, unlabelled: str = "-1"
) -> Decoded:
    """Unless they are `partial`, the rows with no class are left out."""
    words = np.array(["" if each is None else str(each) for each in values], str)
    found = Decoded(words, origin, place=names.__getitem__, are_classes=True)
    if not partial:
        found = found.only((words != "") & (are_names | (words != unlabelled)))
    distinct = np.unique(found.values).tolist()
    are_numbers = not are_names and all(re.fullmatch(r"-1|0|[1-9][0-9]{0,17}", each) for each in distinct)
    return replace(found, values=found.values.astype(np.int64)) if are_numbers else found


def _are_no_classes(paths: list[list[str]]) -> bool:
    """Whether the top folders are named after splits, or have the same folders of images below them."""
    inner: dict[str, set[str]] = defaultdict(set)
    for top, *below in paths:
        inner[top].update(name.casefold() for name in below[-2:-1])
    splits = [split_named(top) for top in inner]
    # A class may be called "train" or "test tube". Hardly ever are there both, and little else.
    if "train" in splits and len(set(splits) - {None}) > 1 and splits.count(None) <= 1:
        return True
    seen: set[str] = set()
    for folders in inner.values():
        if len(folders & seen) > 1:
            return True
        seen |= folders
    return False


def metadata_among(others: list[str], origin: str) -> str | None:
    found = list(filter(is_metadata, others))
    if len(found) > 1:
        raise DataError(f"{origin} has {some(found)}; make each one's folder a dataset, or join them into one")
    return found[0] if found else None


def rows_of_images(table: Table, names: list[str], origin: str, are_all: bool) -> NumpyArray:
    """For each image, its row of the metadata, or -1. Unless they `are_all`, it may name others too."""
    column = column_finder(table.columns)(FILE_NAME)
    assert column
    folder, places = table.file[: table.file.rfind("/") + 1], {name: at for at, name in enumerate(names)}
    by_ending: dict[str, int | None] = {}
    for at, name in enumerate(names):
        ending = name.rpartition("/")[2]
        by_ending[ending] = None if ending in by_ending else at
    rows, (codes, words) = np.full(len(names), -1), table.words(column)
    for row, word in enumerate(words[each] for each in codes):
        path = unicodedata.normalize("NFC", word).replace("\\", "/").removeprefix("./")
        if (image := places.get(folder + path, by_ending.get(path))) is None:
            if not are_all:
                continue
            advice = f"correct its {FILE_NAME}, which is relative to {table.file}, or remove the row"
            raise DataError(
                f'{table.file}: row {row + 1} names "{word[:200]}", and {origin} has no such image; {advice}'
            )
        if rows[image] >= 0:
            raise DataError(f'{table.file}: rows {rows[image] + 1} and {row + 1} both name "{word[:200]}"; keep one')
        rows[image] = row
    return rows


def by_image(column: Decoded, rows: NumpyArray, table_rows: int, names: list[str]) -> Decoded:
    """A column of the metadata in the order of the images. Those for which it has no value are left out."""
    places = np.full(table_rows + 1, -1)  # the last entry is for an image without a row
    places[np.arange(table_rows) if column.rows is None else column.rows] = np.arange(len(column.values))
    picks = places[rows]
    written = None if column.written is None else column.written[picks]
    return replace(column, values=column.values[picks], written=written, rows=None, place=names.__getitem__).only(
        picks >= 0
    )
