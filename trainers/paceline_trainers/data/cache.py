"""A dataset on this machine, and the cache into which it is decoded once."""

import errno
import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from paceline.formats.files.archives import ZIP, is_tar, members, open_zip, tar_to_zip
from paceline.formats.files.ranged import RangedFiles
from paceline.formats.files.streams import gunzipped, naming, own_position, peek
from paceline.formats.files.unpacking import unpack
from paceline.formats.inspection import Form, form_of, is_archive
from paceline.formats.limits import Limits
from paceline.formats.shards import ShardLayout
from paceline.locks import locked

DECODER_VERSION = 2
BLOCK_VALUES = 1 << 22

NumpyArray = np.ndarray[Any, Any]
Alive = Callable[[], None]
"""Called often during long work, so that it is not taken for a hang."""


def _row_of_array(index: int) -> str:
    return f"row {index} (counting from 0)"


@dataclass(frozen=True)
class Decoded:
    values: NumpyArray
    origin: str
    """Where the array came from, for messages."""
    names: Sequence[str] = ()
    """Of its columns, if they have names; or of the groups that its numbers stand for."""
    written: NumpyArray | None = None
    """If its numbers are classes, these are their labels: 007 stays 007, and 1.10 is not 1.1."""
    rows: NumpyArray | None = None
    """Which of the dataset's rows these are, if they are not all."""
    place: Callable[[int], str] = _row_of_array
    """How the user would find one of the dataset's rows."""
    coded: bool = False
    """Whether its name says that its numbers stand for classes."""
    are_classes: bool = False
    """Whether its format says so, which leaves no doubt."""

    def only(self, kept: NumpyArray) -> "Decoded":
        """The rows for which `kept` is true."""
        if kept.all():
            return self
        rows = np.flatnonzero(kept) if self.rows is None else self.rows[kept]
        written = None if self.written is None else self.written[kept]
        return replace(self, values=self.values[kept], written=written, rows=rows)

    def where(self, index: int) -> str:
        return self.place(int(index if self.rows is None else self.rows[index]))


@dataclass(frozen=True)
class Location:
    """A dataset's files by their own names, and a folder for what is decoded from them. A built-in one has none."""

    name: str
    cache: Path
    files: Mapping[str, Path] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    frugal: bool = False
    """Whether to decode a table in less memory, and more slowly."""
    ranged: RangedFiles | None = None
    """If it is streamed, this reads it, and `files` is empty."""
    folder: Path | None = None
    """The folder in which all its files lie under their own names, if there is one."""
    place: Callable[[int], str] | None = None
    """If it is a part of a streamed dataset: where each of its rows stands in the whole."""
    whole_rows: int | None = None
    """If it is a sample: the rows of the whole."""
    shards: ShardLayout | None = None
    """If it is a part of streamed shards: how the images lie in the whole."""
    made_from: Mapping[str, Path] = field(default_factory=dict)
    """If it is a base model that was exported from a checkpoint: that one's files."""

    def open(self, name: str) -> IO[bytes]:
        return self.files[name].open("rb")

    def form(self) -> Form:
        if self.shards:
            return "images"
        return form_of(self.files, self.open, self.limits) if self.files else "arrays"

    def is_archive(self) -> bool:
        return len(self.files) == 1 and is_archive(next(iter(self.files)), self.open, self.limits)

    def decoded(self, options: object, decode: Callable[[Path], None]) -> Path:
        """The folder that `decode` fills for these options. The first rank to ask calls it, while the others wait."""
        key = hashlib.sha256(json.dumps([DECODER_VERSION, options]).encode()).hexdigest()[:16]
        folder = self.cache / f"decoded-{key}"
        self.cache.mkdir(parents=True, exist_ok=True)
        with locked(folder.with_suffix(".lock")):
            if not folder.exists():
                draft = folder.with_suffix(".draft")
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
                try:
                    decode(draft)
                    draft.rename(folder)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
        return folder

    @contextmanager
    def tree(self, zipped: bool, alive: Alive = lambda: None) -> Iterator[dict[str, Callable[[], IO[bytes]]]]:
        """An opener for each file, by name. If `zipped`, for those within the one file, a zip or a tar."""
        if not zipped:
            yield {name: _opener(self.open, name) for name in self.files}
            return
        (file,) = self.files
        with ExitStack() as stack:
            with naming(file):
                if not peek(stream := stack.enter_context(self.open(file))).startswith(ZIP) and is_tar(
                    gunzipped(stream)
                ):
                    stream = stack.enter_context(self._as_zip(stream, alive).open("rb"))
                archive = stack.enter_context(open_zip(own_position(stream), self.limits))
                entries = members(archive, self.limits)
            yield {name: _opener(archive.open, entry) for name, entry in entries.items()}

    def _as_zip(self, tar: IO[bytes], alive: Alive) -> Path:
        return self.decoded(["zip"], lambda to: tar_to_zip(gunzipped(tar), to / "zip", self.limits, alive)) / "zip"

    def raw_folder(self, alive: Alive, unwrap: bool = True) -> Path:
        """The files under their own names, with a .zip unpacked and, if `unwrap`, its wrapping folder left out."""
        if self.folder:
            return self.folder
        key = ["raw", unwrap, sorted(self.files)]
        return self.decoded(key, lambda folder: unpack(self.files, folder, self.limits, alive, unwrap))


def _opener(open_file: Callable[[Any], IO[bytes]], what: object) -> Callable[[], IO[bytes]]:
    return lambda: open_file(what)


@contextmanager
def npy_writer(
    path: Path, shape: tuple[int, ...], dtype: Any, origin: str, by_column: bool = False
) -> Iterator[IO[bytes]]:
    """A .npy file, open after its header. Unlike a memory map, it fails cleanly when the disk is full."""
    dtype = np.dtype(dtype)
    if (size := int(np.prod(shape, dtype=object)) * dtype.itemsize) > shutil.disk_usage(path.parent).free:
        raise OSError(errno.ENOSPC, f"{origin} decodes to {size:,} bytes, and the worker's disk has no room for them")
    with path.open("wb") as file:
        np.lib.format.write_array_header_2_0(file, {"descr": dtype.str, "fortran_order": by_column, "shape": shape})
        yield file


def mapped(path: Path) -> NumpyArray:
    # Mapped for writing in private, since torch warns about memory that is read-only.
    values: NumpyArray = np.load(path, mmap_mode="c")
    return values


def rows_in_block(values: NumpyArray) -> int:
    """How many rows to work on at once, to keep memory bounded."""
    return max(1, BLOCK_VALUES * len(values) // values.size)
