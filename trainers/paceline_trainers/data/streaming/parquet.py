"""Parquet files, whose blocks are runs of row groups."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from paceline.formats.files.ranged import ListedFile, RangedFiles
from paceline.formats.files.streams import DataError, seekable
from paceline.formats.limits import Limits
from paceline.formats.tables.headers import column_names
from paceline.formats.tables.opening import MAX_FOOTER_BYTES, table_files
from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.streaming.block_cache import BlockCache, HandedOn, key_of
from paceline_trainers.data.streaming.blocks import THREADS
from paceline_trainers.data.streaming.index import Block, scan_files
from paceline_trainers.data.streaming.stream import Picks, StreamFormat

_MAGIC = b"PAR1"


def table_numbers(files: RangedFiles) -> list[int]:
    """The places in the listing of the files that hold the table, in their order. An empty file holds no rows."""
    numbers = {file.name: number for number, file in enumerate(files.listing) if file.size}
    return [numbers[name] for name in (table_files(numbers, math.inf) if len(numbers) > 1 else numbers)]


@contextmanager
def _naming(file: ListedFile, block: Block | None = None) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # Arrow's own have none
            raise
        where = f"rows {block.first + 1} to {block.first + block.rows} of " if block else ""
        raise DataError(f"{where}{file.name} cannot be read: {str(error).strip()}; write that file again") from None


def _read_footer(files: RangedFiles, file: ListedFile) -> bytes:
    tail = files.read(file, max(0, file.size - 8), file.size)
    length = int.from_bytes(tail[:4], "little")
    if tail[4:] != _MAGIC or length > min(file.size - 12, MAX_FOOTER_BYTES):
        raise DataError(f"{file.name} does not end as a Parquet file does; it may be cut short")
    return files.read(file, file.size - 8 - length, file.size - 8) + tail


def footer_of(files: RangedFiles, file: ListedFile) -> Any:
    """Each of a file's blocks needs it, so it is kept in the cache."""
    cache, key = BlockCache(files.cache, files.cache_bytes), key_of(files.listing.sha256, file.name, "footer")
    if (footer := cache.get(key)) is None:
        cache.put(key, footer := _read_footer(files.files if isinstance(files, HandedOn) else files, file))
    with _naming(file):
        return pq.read_metadata(io.BytesIO(_MAGIC + bytes(footer)))


def _extent(group: Any) -> tuple[int, int]:
    """The first byte of a row group, and its end."""
    chunks = [group.column(at) for at in range(group.num_columns)]
    starts = [min(each.dictionary_page_offset or each.data_page_offset, each.data_page_offset) for each in chunks]
    return min(starts), max(start + each.total_compressed_size for start, each in zip(starts, chunks, strict=True))


def scan(files: RangedFiles, block_bytes: int, extra: dict[str, Any]) -> Iterator[Block]:
    """Only footers are read."""
    columns: dict[frozenset[str], str] = {}

    def blocks(number: int, file: ListedFile) -> Iterator[Block]:
        footer, block = footer_of(files, file), Block(number, 0, 0, 0, 0)
        with _naming(file):
            if footer.num_rows:
                columns.setdefault(frozenset(footer.schema.to_arrow_schema().names), file.name)
            for group in map(footer.row_group, range(footer.num_row_groups)):
                if not group.num_rows:
                    continue
                start, stop = _extent(group)
                if not block.rows or stop - block.start > 1.5 * block_bytes or block.stop - block.start >= block_bytes:
                    yield block
                    block = Block(number, start, stop, block.first + block.rows, 0)
                block = block._replace(stop=stop, rows=block.rows + group.num_rows)
        yield block

    yield from scan_files(files, table_numbers(files), blocks)
    if len(columns) > 1:
        (ours, one), (theirs, other) = sorted(columns.items(), key=lambda item: item[1])[:2]
        raise DataError(
            f'{one} and {other} are not parts of one table, as only one of them has the column "{min(ours ^ theirs)}"; '
            "make each a dataset, or leave one out"
        )


@lru_cache(2)  # a table in one huge file has a huge footer
def _row_groups(files: RangedFiles, file: ListedFile) -> tuple[Any, NumpyArray]:
    """The footer, and the rows of each group."""
    footer = footer_of(files, file)
    return footer, np.array([footer.row_group(at).num_rows for at in range(footer.num_row_groups)])


def _chosen(names: list[str], wanted: Callable[[str], bool]) -> dict[str, str]:
    """By its name in the file, the name under which each column is wanted: that one, or the table reader's."""
    try:
        read_as = column_names(names, Limits(max_columns=len(names)))[0]
    except ValueError:
        read_as = names
    pairs = zip(names, read_as, strict=True)
    return {name: name if wanted(name) else other for name, other in pairs if wanted(name) or wanted(other)}


def read_block(
    files: RangedFiles, block: Block, wanted: Callable[[str], bool] | None = None, whole: bool = True
) -> pa.Table:
    """The columns that are `wanted`, or all. Unless it is read `whole`, in one request, only their bytes are."""
    file = files.listing[block.file]
    footer, counts = _row_groups(files, file)
    firsts = np.cumsum(counts) - counts
    groups = np.flatnonzero((firsts >= block.first) & (firsts < block.first + block.rows) & (counts > 0)).tolist()
    data = memoryview(files.read(file, block.start, block.stop) if whole else b"")

    def read(start: int, stop: int) -> Any:
        is_held = block.start <= start and stop <= block.start + len(data)
        return data[start - block.start : stop - block.start] if is_held else files.read(file, start, stop)

    with _naming(file, block):
        stream = seekable(read, file.size, buffer=1)
        reader = pq.ParquetFile(stream, metadata=footer, pre_buffer=False, page_checksum_verification=True)
        chosen = _chosen(reader.schema_arrow.names, wanted) if wanted else {}
        table = reader.read_row_groups(groups, list(chosen) or None, use_threads=False)
        if table.num_rows != block.rows:
            raise pa.ArrowInvalid(f"they hold {table.num_rows:,} rows")
    renamed = {name: other for name, other in chosen.items() if name != other}
    return table.rename_columns(renamed).replace_schema_metadata(table.schema.metadata) if renamed else table


def write_table(table: pa.Table, path: Path, compression: str = "none") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, compression=compression, use_dictionary=False, write_statistics=False)


def piece_name(files: RangedFiles, block: Block, number: int) -> str:
    """A name for a copy of the block. It keeps the folders that are columns, as in `year=2024`."""
    folders = (each for each in files.listing[block.file].name.split("/")[:-1] if "=" in each)
    return "/".join([f"{number:06}", *folders, "rows.parquet"])


def _write(files: RangedFiles, picks: Picks, folder: Path, limits: Limits) -> Sequence[str]:
    """Neighbours that are alike share a file, as each file costs the reader time."""
    with ThreadPoolExecutor(THREADS, "sample") as pool:
        tables = list(pool.map(lambda pick: read_block(files, pick[0]).take(pick[1]), picks))
    pieces: dict[str, list[pa.Table]] = {}
    name = ""
    for (block, _), table in zip(picks, tables, strict=True):
        if name != piece_name(files, block, len(pieces)) or table.schema != pieces[name][0].schema:
            name = piece_name(files, block, len(pieces) + 1)
        pieces.setdefault(name, []).append(table)
    for name, alike in pieces.items():
        write_table(pa.concat_tables(alike), folder / name, "snappy")
    return list(pieces)


PARQUET = StreamFormat("parquet", scan, _write)
