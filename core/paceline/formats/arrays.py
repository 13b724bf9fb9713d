"""Reads IDX, .npy and .npz files, gzipped or not, as named arrays. Nothing is unpickled."""

import math
import re
import struct
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any

from paceline.formats.files.streams import BLOCK_BYTES, DataError, bounded, gunzipped, naming, peek

if TYPE_CHECKING:  # the process that reads a table's header starts a third sooner without it
    import numpy as np

MAX_ARRAYS = 1000
MAX_ARRAY_BYTES = 1 << 40
_NPY_MAGIC = b"\x93NUMPY"
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


@dataclass(frozen=True)
class StoredArray:
    """An array in an open file. Only its header has been read."""

    file: str
    shape: tuple[int, ...]
    dtype: "np.dtype[Any]"
    fortran_order: bool
    stream: IO[bytes]

    def blocks(self) -> Iterator["np.ndarray[Any, Any]"]:
        """The values in the file's own order, a bounded number at a time."""
        import numpy as np

        size = self.dtype.itemsize
        left = math.prod(self.shape)
        with naming(self.file):
            while left:
                count = min(left, max(1, BLOCK_BYTES // size))
                data = self.stream.read(count * size)
                if len(data) < count * size:
                    raise ValueError(f"it ends before the {self.shape} values that its header promises")
                yield np.frombuffer(data, self.dtype)
                left -= count
            if self.stream.read(1):  # reaching the end is also what makes gzip and zip check their CRC
                raise ValueError(f"it holds more than the {self.shape} values that its header promises")


@contextmanager
def open_arrays(files: Mapping[str, IO[bytes]]) -> Iterator[dict[str, StoredArray]]:
    """The arrays of a dataset's files, by name. Formats are told by their first bytes."""
    with ExitStack() as stack:
        arrays: dict[str, StoredArray] = {}
        for file, stream in sorted(files.items()):
            with naming(file):
                for name, array in _arrays_in(file, stream, stack, alone=len(files) == 1):
                    if name in arrays:
                        raise DataError(
                            f'{arrays[name].file} and {file} both hold "{name}"; '
                            "make the training and the validation files two datasets"
                        )
                    arrays[name] = array
        yield arrays


def is_array_file(start: bytes) -> bool:
    """From a file's first bytes, whether it is .npy or IDX."""
    is_idx = len(start) >= 4 and start[:2] == b"\0\0" and start[2] in _IDX_TYPES and start[3] > 0
    return is_idx or start.startswith(_NPY_MAGIC)


def _arrays_in(file: str, stream: IO[bytes], stack: ExitStack, alone: bool) -> Iterator[tuple[str, StoredArray]]:
    import numpy as np

    start = peek(stream := gunzipped(stream))
    if start.startswith(_NPY_MAGIC):
        yield "x" if alone else re.sub(r"(?i)^.*/|(\.npy)?(\.gz)?$", "", file), _npy(file, stream)
    elif start.startswith(b"PK"):
        archive = stack.enter_context(zipfile.ZipFile(bounded(stream)))
        members = [name for name in archive.namelist() if re.search(r"(?i)(^|/)[^./][^/]*\.npy$", name)]
        if not 1 <= len(members) <= MAX_ARRAYS:
            raise ValueError(f"it holds {len(members)} .npy arrays; a .npz has 1 to {MAX_ARRAYS}")
        for member in members:
            name = member.rpartition("/")[2][: -len(".npy")]
            yield name, _npy(f'{file} (array "{name}")', stack.enter_context(archive.open(member)))
    elif is_array_file(start):
        shape = struct.unpack(f">4x{start[3]}I", stream.read(4 + 4 * start[3]))
        array = StoredArray(file, shape, np.dtype(_IDX_TYPES[start[2]]), False, stream)
        yield "y" if len(shape) == 1 else "x", _checked(array)
    else:
        raise ValueError("it is not an IDX, .npy or .npz file")


def _npy(file: str, stream: IO[bytes]) -> StoredArray:
    from numpy.lib import format as npy

    stream = bounded(stream)
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read_header(stream)
    return _checked(StoredArray(file, shape, dtype, fortran_order, stream))


def _checked(array: StoredArray) -> StoredArray:
    if min(array.shape, default=0) < 0 or math.prod(array.shape) * array.dtype.itemsize > MAX_ARRAY_BYTES:
        raise DataError(f"{array.file} claims the shape {array.shape}; an array may hold up to 1 TiB")
    return array
