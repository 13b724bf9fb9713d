"""Decodes a dataset once into a cache of memory-mapped arrays."""

import hashlib
import json
import math
import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import sklearn.datasets

from paceline.formats.arrays import DataError, StoredArray, open_arrays
from paceline.formats.roles import BUILTIN_PREFIX, BUILTINS, Shapes
from paceline.locks import locked

DECODER_VERSION = 1
BLOCK_VALUES = 1 << 22

NumpyArray = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Location:
    """A dataset on this machine: its files by their own names, and a folder for what is decoded from them."""

    name: str
    cache: Path
    files: Mapping[str, Path] = field(default_factory=dict)


@dataclass(frozen=True)
class Decoded:
    values: NumpyArray
    origin: str
    """Where the array came from, for messages."""


def read_shapes(location: Location) -> Shapes:
    if location.name in BUILTINS and not location.files:
        return BUILTINS[location.name]
    with ExitStack() as stack:
        return {name: array.shape for name, array in _open(location, stack).items()}


def decode(location: Location, name: str, alive: Callable[[], None] = lambda: None) -> Decoded:
    """One of a dataset's arrays. The first rank to ask decodes it, while any others wait."""
    key = hashlib.sha256(json.dumps([DECODER_VERSION, name]).encode()).hexdigest()[:16]
    path = location.cache / f"decoded-{key}.npy"
    location.cache.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        stored = _open(location, stack)[name] if location.files else None
        stack.enter_context(locked(path.with_suffix(".lock")))
        if not path.exists():
            draft = path.with_suffix(".draft.npy")
            stack.callback(draft.unlink, missing_ok=True)
            if stored:
                _convert(stored, draft, alive)
            else:
                np.save(draft, _builtin(location.name)[name])
            draft.rename(path)
    # Mapped for writing in private, since torch warns about memory that is read-only.
    return Decoded(np.load(path, mmap_mode="c"), stored.file if stored else location.name)


def _open(location: Location, stack: ExitStack) -> dict[str, StoredArray]:
    streams = {name: stack.enter_context(path.open("rb")) for name, path in location.files.items()}
    return stack.enter_context(open_arrays(streams))


def _builtin(name: str) -> dict[str, NumpyArray]:
    bunch = getattr(sklearn.datasets, f"load_{name.removeprefix(BUILTIN_PREFIX)}")()
    return {"x": bunch.images.astype(np.uint8) if "images" in bunch else bunch.data, "y": bunch.target}


def _stored_type(array: StoredArray) -> np.dtype[Any]:
    """The most compact type that holds the values and that torch can index."""
    dtype = array.dtype.newbyteorder("=")
    if dtype.hasobject:
        raise DataError(f"{array.file} holds pickled Python objects; save it with a numeric or a string type")
    if dtype.kind not in "biufUS" or not dtype.itemsize:
        raise DataError(f"{array.file} has the type {dtype}; save it with a numeric or a string type")
    if dtype.kind == "u" and dtype.itemsize > 1:
        return np.dtype(np.int32 if dtype.itemsize == 2 else np.int64)
    return np.dtype(np.float64) if dtype.kind == "f" and dtype.itemsize > 8 else dtype


def _convert(array: StoredArray, path: Path, alive: Callable[[], None]) -> None:
    if not array.shape or not all(array.shape):
        raise DataError(f"{array.file} is empty: its shape is {array.shape}")
    dtype = _stored_type(array)
    if (size := math.prod(array.shape) * dtype.itemsize) > shutil.disk_usage(path.parent).free:
        raise OSError(f"{array.file} decodes to {size:,} bytes, and the worker's disk has no room for them")
    with path.open("wb") as file:
        header = {"descr": dtype.str, "fortran_order": array.fortran_order, "shape": array.shape}
        np.lib.format.write_array_header_2_0(file, header)
        done = 0
        for block in array.blocks():
            if dtype.kind == "f" and not (finite := np.isfinite(block)).all():
                first = int(finite.argmin())
                row = np.unravel_index(done + first, array.shape, "F" if array.fortran_order else "C")[0]
                raise DataError(f"{array.file} holds {block[first]} in row {row} (counting from 0)")
            file.write(block.astype(dtype).tobytes())
            done += len(block)
            alive()
    if array.fortran_order:
        _store_by_row(path, alive)


def _store_by_row(path: Path, alive: Callable[[], None]) -> None:
    by_column = np.load(path, mmap_mode="r")
    path.unlink()  # the map keeps the old bytes while the new file is written
    with path.open("wb") as file:
        header = {"descr": by_column.dtype.str, "fortran_order": False, "shape": by_column.shape}
        np.lib.format.write_array_header_2_0(file, header)
        rows = rows_in_block(by_column)
        for start in range(0, len(by_column), rows):
            file.write(by_column[start : start + rows].tobytes(order="C"))
            alive()


def rows_in_block(values: NumpyArray) -> int:
    """How many rows to work on at once, to keep memory bounded."""
    return max(1, BLOCK_VALUES * len(values) // values.size)
