"""Tells which form a dataset has, and reads its names and shapes, without decoding it."""

import math
import re
import zipfile
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import IO, Any, Literal

from pydantic import BaseModel

from paceline.errors import printable
from paceline.formats.architecture import Architecture, parse_config
from paceline.formats.arrays import MAX_ARRAYS, is_array_file, open_arrays
from paceline.formats.files.archives import ZIP, is_tar, members, open_zip, tar_members
from paceline.formats.files.isolation import Allowance, ReaderDiedError, isolated
from paceline.formats.files.streams import (
    DataError,
    ExpansionError,
    Opener,
    TooLongError,
    bounded,
    gunzipped,
    naming,
    peek,
)
from paceline.formats.files.zipped import has_ranges, is_lone_zip
from paceline.formats.limits import Limits
from paceline.formats.pretrained import CONFIG, PretrainedError, is_model
from paceline.formats.shards import FILE_NAME, ShardLayout, is_image, is_metadata, is_tar_name, layout_of, shard_files
from paceline.formats.tables.columns import column_finder
from paceline.formats.tables.headers import TableFormat
from paceline.formats.tables.opening import MAX_FOOTER_BYTES, MAX_TABLE_FILES, partition_of, read_columns, table_files
from paceline.formats.tables.workbooks import is_workbook

Form = Literal["arrays", "table", "images", "code", "vrplib", "model"]

StreamFormat = Literal["parquet", "jsonl", "webdataset", "images"]

_STREAMED: dict[StreamFormat, re.Pattern[str]] = {
    "parquet": re.compile(r"(?i)\.(parquet|pq|parq)$"),
    "jsonl": re.compile(r"(?i)\.(jsonl|ndjson)$"),
    "webdataset": re.compile(r"(?i)\.tar$"),
}
MANY_FILES = 100
"""Of a table in more files, only the first is looked into."""
QUICK_CELLS = 1_000_000
"""The columns of a larger workbook are left for the worker to read."""
ALLOWANCE = Allowance(memory_bytes=512 << 20, cpu_seconds=15, file_bytes=2 * MAX_FOOTER_BYTES)


class ArrayHeader(BaseModel):
    shape: tuple[int, ...]
    dtype: str


class ImageTable(BaseModel):
    """The metadata.csv beside image files."""

    columns: list[str]
    """Beside the one that names the image."""
    has_folders: bool
    """Whether the images lie in several folders, which may be their classes."""


class Inspection(BaseModel):
    form: Form | None = None
    arrays: dict[str, ArrayHeader] | None = None
    columns: list[str] | None = None
    shards: ShardLayout | None = None
    """Of images in WebDataset's tars or in Parquet."""
    image_table: ImageTable | None = None
    architecture: Architecture | None = None
    """Of a model."""
    stream_format: StreamFormat | None = None
    """If it can be streamed."""
    problem: str | None = None
    """Why no built-in reader can read it. Own code still may."""


def is_instance(name: str) -> bool:
    return name.lower().endswith((".vrp", ".vrp.gz"))


def stream_format(names: Collection[str]) -> StreamFormat | None:
    """The format of files that can be read a range at a time, as far as their names tell."""
    form, files = _form_by_names(names), shard_files(names)
    if form and not (form == "images" and files):
        return "images" if form == "images" else None
    if not any(map(is_tar_name, files)):
        files = table_files(names, math.inf)
    return next((each for each, pattern in _STREAMED.items() if files and all(map(pattern.search, files))), None)


def shards_of(names: Collection[str], open_file: Opener, limits: Limits) -> ShardLayout | None:
    """How the images lie, if the files are shards of them, or one zip of such shards."""
    if len(names) == 1 and not is_image(name := next(iter(names))):
        with naming(name), open_file(name) as file:
            if peek(file).startswith(ZIP):
                try:
                    inside = members(archive := zipfile.ZipFile(bounded(file)), limits)
                except TooLongError:
                    return None
                return layout_of(inside, lambda member: archive.open(inside[member]), limits)
    return layout_of(names, open_file, limits)


def form_of(names: Collection[str], open_file: Opener, limits: Limits) -> Form:
    if form := _form_by_names(names):
        return form
    if shards_of(names, open_file, limits):
        return "images"
    if len(names) > MANY_FILES and (files := table_files(names, math.inf))[MANY_FILES:]:
        return _form_by_content(files[0], open_file, limits)
    if len(names) > MAX_ARRAYS:
        raise DataError(f"none of the dataset's {len(names):,} files is an image")
    forms = {name: _form_by_content(name, open_file, limits) for name in names}
    if len(names) == 1 or set(forms.values()) == {"arrays"}:
        return next(iter(forms.values()))
    if set(forms.values()) == {"table"} and table_files(names):
        return "table"
    odd = next(name for name, form in forms.items() if form != "arrays")
    raise DataError(
        f"{odd} is not an IDX or NumPy file; an archive must be its dataset's only file, "
        "and the files of a table must be named *.csv, *.jsonl or *.parquet"
    )


def is_archive(name: str, open_file: Opener, limits: Limits) -> bool:
    """Whether a file is a tar, or a zip that is not a workbook."""
    with naming(name), open_file(name) as file:
        if peek(file).startswith(ZIP):
            return not is_workbook(list(members(open_zip(file, limits), limits)))
        return is_tar(gunzipped(file))


def _form_by_names(names: Collection[str]) -> Form | None:
    if is_model(names):
        return "model"
    if any(map(is_instance, names)):
        return "vrplib"
    if any(map(is_image, names)):
        return "images"
    return "code" if any(name.lower().endswith(".py") for name in names) else None


def _form_by_content(name: str, open_file: Opener, limits: Limits) -> Form:
    with naming(name), open_file(name) as file:
        if is_tar(stream := gunzipped(file)):
            return _form_of_tar(stream, limits)
        if not peek(stream).startswith(ZIP):
            return "arrays" if is_array_file(peek(stream)) else "table"
        try:
            inside = list(members(zipfile.ZipFile(bounded(stream)), limits))
        except TooLongError:  # only images come in such numbers, and their reader has room for the index
            return "images"
        if is_workbook(inside):
            return "table"
        if form := _form_by_names(inside) or (
            "arrays" if any(each.lower().endswith(".npy") for each in inside) else None
        ):
            return form
        if table_files(inside, math.inf):
            return "table"
        raise ValueError("this zip holds no images, no .npy arrays, and no table such as *.csv, *.jsonl or *.parquet")


def _form_of_tar(stream: IO[bytes], limits: Limits) -> Form:
    inside = []
    for name, _ in tar_members(stream, limits):
        if is_image(name):  # a tar has no index, so the rest is left unread
            return "images"
        inside.append(name)
    if not table_files(inside):
        raise ValueError("this tar holds no images, and no table such as *.csv, *.jsonl or *.parquet")
    return "table"


def table_columns(
    names: Collection[str], open_file: Opener, limits: Limits, form: TableFormat | None = None
) -> list[str] | None:
    """Those of the table's first file. A tar's are left for the worker to read."""
    most = math.inf if len(names) > MAX_TABLE_FILES and stream_format(names) else MAX_TABLE_FILES
    name = table_files(names, most)[0] if len(names) > 1 else next(iter(names))
    with naming(name), open_file(name) as file:
        if not is_archive(name, open_file, limits):
            columns = read_columns(name, file, limits, QUICK_CELLS, form)
        elif peek(file).startswith(ZIP):
            inside = members(archive := open_zip(file, limits), limits)
            name = table_files(inside, math.inf)[0]
            columns = read_columns(name, archive.open(inside[name]), limits, QUICK_CELLS, form)
        else:
            return None
    return list(dict.fromkeys([*columns, *partition_of(name)])) if columns else None


def _image_table(names: Collection[str], open_file: Opener, limits: Limits) -> ImageTable | None:
    """A tar would have to be read to its end."""
    if is_lone_zip(names):
        with naming(name := next(iter(names))), open_file(name) as file:
            inside = members(archive := zipfile.ZipFile(bounded(file)), limits)
            return _table_among(inside, lambda member: archive.open(inside[member]), limits)
    return _table_among(names, open_file, limits)


def _table_among(names: Collection[str], open_file: Opener, limits: Limits) -> ImageTable | None:
    if len(tables := list(filter(is_metadata, names))) != 1:
        return None
    with open_file(tables[0]) as file:
        columns = read_columns(tables[0], file, limits, QUICK_CELLS, TableFormat(known=[FILE_NAME]))
    if not (naming_column := column_finder(columns)(FILE_NAME)):
        return None
    folders = {name.rpartition("/")[0] for name in names if is_image(name)}
    return ImageTable(columns=[each for each in columns if each != naming_column], has_folders=len(folders) > 1)


def _streamed_as(found: Inspection, names: Collection[str], open_file: Opener, limits: Limits) -> StreamFormat | None:
    if is_lone_zip(names):
        if found.form == "images" and not found.shards:  # its index may be too long to read here
            return "images"
        with naming(name := next(iter(names))), open_file(name) as file:
            inside = members(open_zip(file, limits), limits) if peek(file).startswith(ZIP) else {}
        names = inside if all(map(has_ranges, inside.values())) else ()
    form = stream_format(names)
    return None if form == "webdataset" and not found.shards else form  # a tar may just hold a table, or folders


def inspect_files(names: Collection[str], open_file: Opener, limits: Limits) -> Inspection:
    """Data is read only in a child process. Raises ExpansionError for a file that no job should be given."""
    has_headers = (form := _form_by_names(names)) == "images" and (shard_files(names) or any(map(is_metadata, names)))
    if form and not has_headers:  # the names tell all
        return Inspection(**_inspect(names, open_file, limits.model_dump()))
    try:
        return Inspection(**isolated(_inspect, names, open_file, ALLOWANCE, limits=limits.model_dump()))
    except ReaderDiedError as error:
        return Inspection(problem=f"{error}. A job may use more, and will try again")


def _inspect(names: Collection[str], open_file: Opener, limits: dict[str, Any]) -> dict[str, Any]:
    found, checked = Inspection(), Limits(**limits)
    with ExitStack() as stack:
        try:
            found.form = form_of(names, open_file, checked)
            if found.form == "arrays":
                files = {name: stack.enter_context(open_file(name)) for name in names}
                arrays = stack.enter_context(open_arrays(files))
                found.arrays = {name: ArrayHeader(shape=a.shape, dtype=a.dtype.name) for name, a in arrays.items()}
            elif found.form == "table":
                found.columns = table_columns(names, open_file, checked)
            elif found.form == "images":
                found.shards = shards_of(names, open_file, checked)
                with suppress(DataError):  # a job that needs the table will say what is wrong with it
                    found.image_table = None if found.shards else _image_table(names, open_file, checked)
            elif found.form == "model" and CONFIG in names:
                with suppress(PretrainedError):  # which its job will report
                    found.architecture = Architecture.of(parse_config(open_file(CONFIG)))
            if found.form in ("table", "images"):
                found.stream_format = _streamed_as(found, names, open_file, checked)
        except ExpansionError:
            raise
        except DataError as error:
            left_for_the_worker = isinstance(error.__context__, TooLongError) and found.form == "table"
            found.problem = None if left_for_the_worker else printable(str(error))
    return found.model_dump()
