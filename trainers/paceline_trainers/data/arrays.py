"""Decodes IDX, NumPy and the built-in datasets."""

from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from paceline.formats.arrays import StoredArray, open_arrays
from paceline.formats.files.streams import DataError
from paceline.formats.roles import BUILTIN_PREFIX, BUILTINS, Shapes
from paceline_trainers.data.cache import Alive, Decoded, Location, NumpyArray, mapped, npy_writer, rows_in_block


def read_shapes(location: Location) -> Shapes:
    if not location.files:
        return BUILTINS[location.name]
    with ExitStack() as stack:
        return {name: array.shape for name, array in _open(location, stack).items()}


def read_array(location: Location, name: str, alive: Alive = lambda: None, gaps: bool = False) -> Decoded:
    """With `gaps`, it may hold NaN."""
    with ExitStack() as stack:
        stored = _open(location, stack)[name] if location.files else None

        def decode(folder: Path) -> None:
            if stored:
                _convert(stored, folder / "values.npy", alive, gaps)
            else:
                np.save(folder / "values.npy", _builtin(location.name)[name])

        folder = location.decoded(["array", name, gaps], decode)
    return Decoded(mapped(folder / "values.npy"), stored.file if stored else location.name)


def _open(location: Location, stack: ExitStack) -> dict[str, StoredArray]:
    return stack.enter_context(open_arrays({name: stack.enter_context(location.open(name)) for name in location.files}))


def _builtin(name: str) -> dict[str, NumpyArray]:
    """From scikit-learn's files, as its loaders give them. To import those would take over a second."""
    package = find_spec("sklearn")
    assert package
    folder = Path(str(package.origin)).parent / "datasets/data"
    if (name := name.removeprefix(BUILTIN_PREFIX)) == "diabetes":
        x, y = (np.loadtxt(folder / f"diabetes_{part}.csv.gz") for part in ("data_raw", "target"))
        return {"x": (x - x.mean(0)) / x.std(0) / len(x) ** 0.5, "y": y}
    file = {"digits": "digits.csv.gz", "wine": "wine_data.csv"}.get(name, f"{name}.csv")
    table = np.loadtxt(folder / file, delimiter=",", skiprows=int(name != "digits"))
    rows = table[:, :-1].astype(np.uint8).reshape(-1, 8, 8) if name == "digits" else table[:, :-1]
    return {"x": np.ascontiguousarray(rows), "y": table[:, -1].astype(np.int64)}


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


def _usable(block: NumpyArray, gaps: bool) -> NumpyArray:
    """Which numbers are finite, or which strings can be written as UTF-8."""
    if block.dtype.kind == "f":
        return np.asarray(np.isfinite(block) | (gaps and np.isnan(block)))
    points = block.view(np.uint32).reshape(len(block), -1)
    return np.asarray(((points < 0xD800) | ((points > 0xDFFF) & (points <= 0x10FFFF))).all(axis=1))


def _convert(array: StoredArray, path: Path, alive: Alive, gaps: bool) -> None:
    if not array.shape or not all(array.shape):
        raise DataError(f"{array.file} is empty: its shape is {array.shape}")
    dtype = _stored_type(array)
    with npy_writer(path, array.shape, dtype, array.file, array.fortran_order) as file:
        done = 0
        for block in array.blocks():
            block = block.astype(dtype, copy=False)
            if dtype.kind in "fU" and not (usable := _usable(block, gaps)).all():
                first = int(usable.argmin())
                row = np.unravel_index(done + first, array.shape, "F" if array.fortran_order else "C")[0]
                what = block[first] if dtype.kind == "f" else "a character that is not text, such as a lone surrogate,"
                raise DataError(f"{array.file} holds {what} in row {row} (counting from 0)")
            file.write(block.tobytes())
            done += len(block)
            alive()
    if array.fortran_order:
        by_column = mapped(path)
        path.unlink()  # the map keeps the old bytes while the new file is written
        with npy_writer(path, array.shape, dtype, array.file) as file:
            for start in range(0, len(by_column), rows := rows_in_block(by_column)):
                file.write(by_column[start : start + rows].tobytes(order="C"))
                alive()
