"""How images stream: from WebDataset's tars, from Parquet, and from a folder, whose blocks are runs of files."""

import io
import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from paceline.formats.files.ranged import ListedFile, RangedFiles
from paceline.formats.files.streams import BLOCK_BYTES, DataError, gunzipped
from paceline.formats.limits import Limits
from paceline.formats.shards import (
    Sample,
    ShardLayout,
    TarSamples,
    compressed_tar,
    is_image,
    is_metadata,
    parquet_samples,
    shard_files,
)
from paceline.formats.tables.json_rows import cell_of
from paceline_trainers.data.streaming import parquet
from paceline_trainers.data.streaming.blocks import THREADS
from paceline_trainers.data.streaming.index import READERS, Block, scan_files
from paceline_trainers.data.streaming.stream import Picks, Stream, StreamFormat
from paceline_trainers.data.targets import MAX_CLASSES

REQUEST_BYTES = 1 << 14
"""Opening a file costs about as much as reading so many bytes. So a block of tiny files does not have thousands."""
FOLDERS = "/"
"""Stands, among the fields that an index counts, for the folder that each image is in."""
MAX_CLASS_CHARACTERS = 1000


def _scan_folder(files: RangedFiles, block_bytes: int, extra: dict[str, Any]) -> Iterator[Block]:
    """Only the listing is read. A block begins at its `file`, and `first` counts all the images before it."""
    block = Block(0, 0, 0, 0, 0)
    for number, file in enumerate(files.listing):
        if is_image(file.name):
            if not block.rows or block.stop >= block_bytes:
                yield block
                block = Block(number, 0, 0, block.first + block.rows, 0)
            block = block._replace(stop=block.stop + file.size + REQUEST_BYTES, rows=block.rows + 1)
    yield block


def _files_of(files: RangedFiles, block: Block) -> list[ListedFile]:
    following = map(files.listing.__getitem__, itertools.count(block.file))
    return list(itertools.islice((each for each in following if is_image(each.name)), block.rows))


def _contents(files: RangedFiles, listed: Sequence[ListedFile]) -> Iterator[bytes]:
    with ThreadPoolExecutor(1 if files.is_local else READERS, "images") as pool:
        yield from pool.map(lambda file: files.read(file, 0, file.size), listed)


def write_folder(files: RangedFiles, picks: Picks, folder: Path, limits: Limits, targets: bool = True) -> Sequence[str]:
    picked = [each[row] for block, rows in picks for each in [_files_of(files, block)] for row in rows]
    picked += [each for each in files.listing if is_metadata(each.name)] if targets else []
    for file, content in zip(picked, _contents(files, picked), strict=True):
        (path := folder / file.name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return [file.name for file in picked]


FOLDER = StreamFormat(
    "images",
    _scan_folder,
    write_folder,
    lanes=256,
    sample_rows=10_000,
    least_sample_rows=2000,
    place=lambda files, block, row: _files_of(files, block)[row].name,
)
"""Images are larger than a table's rows, so the other formats of images take these numbers too."""


class _Census:
    """Counts the cells of each field that may hold classes, as the scan reads them anyway."""

    def __init__(self) -> None:
        self.cells: dict[str, Counter[str]] = defaultdict(Counter)
        self._too_many, self._lock = set[str](), threading.Lock()

    def add(self, samples: Sequence[Sample]) -> None:
        with self._lock:
            for sample in samples:
                for name, value in (sample.fields | {FOLDERS: sample.path[: sample.path.rfind("/") + 1]}).items():
                    if name not in self._too_many:
                        (counts := self.cells[name])[cell := cell_of(value)] += 1
                        if len(counts) > MAX_CLASSES or len(cell) > MAX_CLASS_CHARACTERS:
                            self._too_many.add(name)
                            del self.cells[name]


def _scan_tars(
    layout: ShardLayout, image: str | None, limits: Limits, files: RangedFiles, block_bytes: int, extra: dict[str, Any]
) -> Iterator[Block]:
    """A tar has no index, so all its headers are read. From a remote store, that takes all its bytes."""
    numbers, census = {file.name: number for number, file in enumerate(files.listing)}, _Census()

    def blocks(number: int, file: ListedFile) -> Iterator[Block]:
        tar, start, first, run = TarSamples(file.name, layout, image, limits), 0, 0, list[Sample]()
        with files.open(file, 1 << 16 if files.is_local else BLOCK_BYTES) as stream:
            if gunzipped(stream) is not stream:
                raise DataError(compressed_tar(file.name))
            for sample in tar.read(stream, reads_images=False):
                if tar.offset - start >= block_bytes:
                    yield Block(number, start, tar.offset, first, len(run))
                    census.add(run)
                    start, first, run = tar.offset, first + len(run), []
                run.append(sample)
        if table := next((each for each in tar.others if is_metadata(each.rpartition(": ")[2])), None):
            raise DataError(f"{table} cannot give the targets of streamed images; unpack the tar into a folder")
        yield Block(number, start, file.size, first, len(run))
        census.add(run)

    yield from scan_files(files, [numbers[name] for name in shard_files(numbers)], blocks)
    extra["cells"] = {name: sorted(counts.items()) for name, counts in sorted(census.cells.items())}


def _write_tars(
    layout: ShardLayout, image: str | None, files: RangedFiles, picks: Picks, folder: Path, limits: Limits
) -> Sequence[str]:
    """Each tar's picked samples go, as they are, into a tar of the same name."""

    def pick(block: Block, rows: Sequence[int]) -> bytes:
        file = files.listing[block.file]
        data, tar = files.read(file, block.start, block.stop), TarSamples(file.name, layout, image, limits)
        if len(rows) == block.rows:
            return data
        starts = [tar.offset for _ in tar.read(io.BytesIO(data), reads_images=False)] + [len(data)]
        return b"".join(data[starts[row] : starts[row + 1]] for row in rows)

    names = [files.listing[block.file].name for block, _ in picks]
    with ThreadPoolExecutor(THREADS, "sample") as pool:
        for name, data in zip(names, pool.map(lambda each: pick(*each), picks), strict=True):
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(data)
    return list(dict.fromkeys(names))


def shard_format(layout: ShardLayout, image: str | None, limits: Limits) -> StreamFormat:
    """`image` is the column of the images, or their ending."""
    form = replace(FOLDER, shards=layout, place=None)
    if layout.is_parquet:
        return replace(form, name=parquet.PARQUET.name, scan=parquet.scan, write=parquet.PARQUET.write)
    scan, write = partial(_scan_tars, layout, image, limits), partial(_write_tars, layout, image)
    return replace(form, name="webdataset", scan=scan, write=write, unit="sample")


def read_block(
    stream: Stream, files: RangedFiles, block: Block, image: str | None, columns: Sequence[str]
) -> list[Sample]:
    """Their fields include `columns`."""
    layout, file = stream.form.shards, files.listing[block.file]
    if not layout:
        listed = _files_of(files, block)
        return [Sample(each.name, data, {}) for each, data in zip(listed, _contents(files, listed), strict=True)]
    if not layout.is_parquet:
        tar = TarSamples(file.name, layout, image, stream.location.limits)
        return list(tar.read(io.BytesIO(files.read(file, block.start, block.stop))))
    assert image
    table = parquet.read_block(files, block, {image, *columns}.__contains__)
    return list(parquet_samples(table.to_batches(), layout, image, partial(stream.place_in, block)))
