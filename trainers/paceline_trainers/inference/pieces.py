"""A streamed dataset to predict for, in the order of its files, as small datasets that are read as any other is."""

import io
import json
import math
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from paceline.formats.files.streams import DataError
from paceline.formats.roles import choose_image
from paceline.formats.shards import class_name, is_metadata
from paceline.formats.tables.columns import column_finder
from paceline.formats.tables.json_rows import cell_of, json_records
from paceline.formats.tables.opening import partition_of
from paceline.spec import JobSpec
from paceline_trainers.data.cache import Location, NumpyArray
from paceline_trainers.data.description import Description
from paceline_trainers.data.inference import Fetched
from paceline_trainers.data.reading import Fitted, naming_images
from paceline_trainers.data.streaming import image_formats, lines, parquet
from paceline_trainers.data.streaming.block_cache import key_of
from paceline_trainers.data.streaming.index import READERS, Block, patiently, stored_once
from paceline_trainers.data.streaming.rows import format_of
from paceline_trainers.data.streaming.stream import Stream

STORED_BYTES, DECODED_BYTES = 1 << 24, 1 << 27
"""A piece has about so many, or else one block. The ranks must agree on it, so it does not depend on the worker."""
FEWEST_PIECES = 64
"""Three decoded pieces must fit a disk that the whole does not."""
TYPING_ROWS = 65_536


def number_type(column: NumpyArray) -> str | None:
    """That of a kept column, if each number is written just as its cell was. So 7 is a number, and 007 is text."""
    for dtype in ("int64", "float64") if column.dtype.kind in "OU" else ():
        try:
            blocks = np.split(column.astype(dtype), ends := range(TYPING_ROWS, len(column), TYPING_ROWS))
        except (ValueError, OverflowError, TypeError):
            continue
        if all((each.astype(str) == text).all() for each, text in zip(blocks, np.split(column, ends), strict=True)):
            return dtype
    return None


class Pieces:
    """Each but the last has `size` rows, which is a multiple of `block_rows`."""

    def __init__(self, dataset: Fetched, spec: JobSpec, data: Description, block_rows: int) -> None:
        location, self._alive = dataset.location, dataset.alive
        self._like = like = data.inputs if isinstance(data.inputs, Fitted) else None
        self._data = naming_images(spec.data)
        form = patiently(lambda: format_of(location, spec.replace(data=self._data), like), dataset.alive)
        if form is image_formats.FOLDER:
            form = replace(form, write=partial(image_formats.write_folder, targets=False))
        self._stream = stream = Stream(location, form, 0, dataset.alive)
        index, counts = stream.index, stream.index.counts - lines.blank_lines(stream.index)
        self._counts, self._starts, self.rows = counts, np.cumsum([0, *counts]), int(counts.sum())
        if not self.rows:
            raise DataError(f"{location.name} has no rows")
        stored = min(STORED_BYTES * index.rows // max(1, index.bytes), index.rows // FEWEST_PIECES)
        stored = max(stored, index.rows // len(index))
        decoded = DECODED_BYTES // (like.example()[0].nbytes if like else 1024)
        self.size = block_rows * math.ceil(max(1, min(stored, decoded)) / block_rows)
        self._folder = stream.files.cache / "pieces"

    def open(self, number: int) -> Location:
        """The ranks on a worker share it, with what is decoded from it."""
        index, start, stop, picks = self._stream.index, number * self.size, (number + 1) * self.size, []
        first, end = np.searchsorted(self._starts, [start + 1, stop]).tolist()
        for at in range(first - 1, min(len(index), end)):
            rows = np.arange(index[at].rows)
            if self._counts[at] < len(rows):
                rows = rows[[not lines.is_blank(each) for each in lines.read_block(self._stream.files, index[at])]]
            picks += [(index[at], rows[max(0, start - self._starts[at]) : stop - self._starts[at]])] * bool(len(rows))
        stream, home = self._stream, replace(self._stream.location, cache=self._folder / str(number))
        piece = stream.part(picks, home.decoded(["piece"], partial(stream.write_part, stream.files, picks)))
        return self._with_all_keys(piece) if self._like and stream.form.name == lines.JSON_LINES.name else piece

    def metadata(self) -> Fetched | None:
        """Of a folder of images, the table beside them. No piece has it, as each would have to read all of it."""
        stream, files = self._stream, self._stream.files
        tables = (
            [each for each in files.listing if is_metadata(each.name)]
            if stream.form.name == image_formats.FOLDER.name
            else []
        )

        def write(folder: Path) -> None:
            for number, each in enumerate(tables):
                (folder / str(number)).write_bytes(files.read(each, 0, each.size))

        if not tables:
            return None
        home = replace(stream.location, cache=self._folder.with_name("metadata"), ranged=None)
        folder = patiently(lambda: home.decoded(["files"], write), self._alive)
        location = replace(home, files={each.name: folder / str(number) for number, each in enumerate(tables)})
        return Fetched(location, self._alive, listed=[each.name for each in files.listing])

    def drop(self, number: int) -> None:
        shutil.rmtree(self._folder / str(number), ignore_errors=True)

    def _with_all_keys(self, piece: Location) -> Location:
        """A further row has the keys of the first rows, which these may all lack, and keeps a last empty one a row."""
        block, files = self._stream.index[0], self._stream.files
        name = files.listing[block.file].name
        keys = lines.keys_in(name, lines.with_folders(name, lines.read_block(files, block)), block.first, piece.limits)
        last = json.dumps(dict.fromkeys(keys) | {"the end": 0}).encode()

        def write(folder: Path) -> None:
            (folder / lines.PIECE).write_bytes(piece.files[lines.PIECE].read_bytes() + b"\n" + last)

        return replace(piece, files={lines.PIECE: piece.decoded(["ended"], write) / lines.PIECE})

    def number_types(self, names: Sequence[str]) -> list[str | None]:
        """As `number_type` would find for the whole of these columns. They are read until all have shown text."""

        def find() -> bytes:
            index, found, done = self._stream.index, [set[str | None]() for _ in names], 0
            with ThreadPoolExecutor(READERS, "kept") as pool:
                for at in range(0, len(index), READERS):
                    blocks = [index[each] for each in range(at, min(at + READERS, len(index)))]
                    for block, rows in zip(blocks, pool.map(lambda it: self._rows(it, names), blocks), strict=True):
                        for types, name in zip(found, names, strict=True) if rows else ():
                            types.add(number_type(np.array([_text(row.get(name)) for row in rows], object)))
                        self._stream.files.indexing(done := done + block.stop - block.start, index.bytes)
                    if all(None in each or len(each) > 1 for each in found):
                        break
            return json.dumps([each.pop() if len(each) == 1 else None for each in found]).encode()

        if not names or self._stream.form.name == image_formats.FOLDER.name:
            return [None] * len(names)
        key = f"kept-{key_of(names, self._stream.form.shards is None)}"
        return list(json.loads(stored_once(self._stream.location, key, find, self._alive)))

    def _rows(self, block: Block, names: Sequence[str]) -> list[dict[str, Any]]:
        """With these columns, under these names."""
        stream, files, find = self._stream, self._stream.files, column_finder(names)
        name, layout = files.listing[block.file].name, stream.form.shards
        if layout and not layout.is_parquet:
            image = choose_image(layout, self._data) if layout.images else None
            rows = [each.fields for each in image_formats.read_block(stream, files, block, image, ())]
        elif stream.form.name == parquet.PARQUET.name:
            rows = parquet.read_block(files, block, lambda each: bool(find(each)), whole=False).to_pylist()
            for column, labels in layout.labels.items() if layout else ():
                rows = [row | {column: class_name(name, column, row.get(column), labels)} for row in rows]
        else:
            text = io.StringIO(b"\n".join(lines.read_block(files, block)).decode(errors="surrogateescape"))
            found_rows = json_records(name, text, stream.location.limits, block.first)
            rows = [row for _, row in found_rows if isinstance(row, dict)]
        folders = partition_of(name)
        found = {key: find(key) for key in {*folders, *(key for row in rows for key in row)}}
        return [{kept: each for key, each in (folders | row).items() if (kept := found[key])} for row in rows]


def _text(value: Any) -> str:
    is_plain = isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    return cell_of(value).strip() if is_plain else ""
