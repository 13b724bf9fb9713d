"""Tells which form a dataset has, and reads its names and shapes, without decoding it."""

import re
import tempfile
import zipfile
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Literal

from pydantic import BaseModel

from paceline.formats.archives import members
from paceline.formats.arrays import MAX_ARRAYS, is_array_file, open_arrays
from paceline.formats.limits import Limits
from paceline.formats.streams import DataError, TooLongError, bounded, gunzipped, naming, peek
from paceline.formats.tables import is_workbook, open_table

Form = Literal["arrays", "table", "images", "code", "vrplib"]
Opener = Callable[[str], IO[bytes]]

_IMAGE = re.compile(r"(?i)\.(avif|bmp|gif|heic|jfif|jp2|jpe?g|p[bgp]m|png|tga|tiff?|webp)$")
QUICK_CELLS = 1_000_000
"""The columns of a larger workbook are left for the worker to read."""


class ArrayHeader(BaseModel):
    shape: tuple[int, ...]
    dtype: str


class Survey(BaseModel):
    form: Form | None = None
    arrays: dict[str, ArrayHeader] | None = None
    columns: list[str] | None = None
    problem: str | None = None
    """Why no built-in reader can read it. Own code still may."""


def is_image(name: str) -> bool:
    return bool(_IMAGE.search(name))


def is_instance(name: str) -> bool:
    return name.lower().endswith((".vrp", ".vrp.gz"))


def form_of(names: Collection[str], open_file: Opener, limits: Limits) -> Form:
    if form := _form_by_names(names):
        return form
    if len(names) > MAX_ARRAYS:
        raise DataError(f"none of the dataset's {len(names):,} files is an image")
    forms = {name: _form_by_content(name, open_file, limits) for name in names}
    if len(names) > 1 and (odd := [name for name, form in forms.items() if form != "arrays"]):
        raise DataError(f"{odd[0]} is not an IDX or NumPy file; a table or a zip must be its dataset's only file")
    return next(iter(forms.values()))


def _form_by_names(names: Collection[str]) -> Form | None:
    if any(map(is_instance, names)):
        return "vrplib"
    if any(map(is_image, names)):
        return "images"
    return "code" if any(name.lower().endswith(".py") for name in names) else None


def _form_by_content(name: str, open_file: Opener, limits: Limits) -> Form:
    with naming(name), open_file(name) as file:
        if not peek(stream := gunzipped(file)).startswith(b"PK\x03\x04"):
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
        raise ValueError("this zip holds no images and no .npy arrays; upload a table as it is, or gzipped")


def survey(names: Collection[str], open_file: Opener, limits: Limits) -> Survey:
    found = Survey()
    with ExitStack() as stack:
        try:
            found.form = form_of(names, open_file, limits)
            if found.form == "arrays":
                arrays = stack.enter_context(
                    open_arrays({name: stack.enter_context(open_file(name)) for name in names})
                )
                found.arrays = {name: ArrayHeader(shape=a.shape, dtype=a.dtype.name) for name, a in arrays.items()}
            elif found.form == "table":
                (name,), folder = names, Path(stack.enter_context(tempfile.TemporaryDirectory()))
                stream = stack.enter_context(open_file(name))
                found.columns = open_table(name, stream, folder, limits, QUICK_CELLS).columns
        except DataError as error:
            found.problem = (
                None if isinstance(error.__context__, TooLongError) and found.form == "table" else str(error)
            )
    return found
