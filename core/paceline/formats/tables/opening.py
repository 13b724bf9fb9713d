"""Opens a table's files, whether text, JSON, Excel or Parquet, and tells which of a dataset's files hold it."""

import io
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING
from urllib.parse import unquote

from paceline.formats.files.archives import ZIP, in_order, refuse_several_splits
from paceline.formats.files.streams import BLOCK_BYTES, DataError, bounded, gunzipped, naming, peek
from paceline.formats.limits import Limits
from paceline.formats.tables.headers import Layout, TableFormat, column_names, text_layout
from paceline.formats.tables.json_rows import as_json, first_keys, write_rows
from paceline.formats.tables.workbooks import XLS, convert_sheet, write_sheet

if TYPE_CHECKING:
    import duckdb

MAX_FOOTER_BYTES = 1 << 28
MAX_TABLE_FILES = 1000
CATEGORIES_KEY = "paceline.categories"
"""In a Parquet file's metadata, its categorical columns as a JSON list. Parquet's own types do not mark them."""

_PARQUET = b"PAR1"
_TABLE_NAMES = [
    re.compile(rf"(?i)(\.({suffixes})|(^|/)part-[\d-]+)(\.gz|\.bz2|\.xz)?$")
    for suffixes in ("csv|tsv|tab|parquet|pq|parq|xlsx|xlsm|xls", "data|dat", "txt", "jsonl|ndjson", "json")
]
_NOTES = re.compile(r"(?i)(^|/)(readme|licen[cs]e)[^/]*$")


def table_files(names: Collection[str], most: float = MAX_TABLE_FILES) -> list[str]:
    """Which of several files hold the table, in order. Notes and markers such as `_SUCCESS` are passed over."""
    candidates = [name for name in names if not _NOTES.search(name)]
    files = next(filter(None, (list(filter(pattern.search, candidates)) for pattern in _TABLE_NAMES)), [])
    if len(files) > most:
        raise DataError(f"the table is in {len(files):,} files, and may be in up to {most:,}; join some, or stream it")
    refuse_several_splits(files, "table")
    return in_order(files)


def partition_of(name: str) -> dict[str, str]:
    """The columns that stand in the folders of a partitioned table, as in `year=2024/part-0.parquet`."""
    pairs = (folder.partition("=") for folder in name.split("/")[:-1])
    return {key: unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "") for key, mark, value in pairs if key and mark}


def connect(folder: Path | None, **settings: int | str) -> "duckdb.DuckDBPyConnection":
    """A database in bounded memory that spills into `folder`, and that fetches nothing from the network."""
    import duckdb  # it takes longer to load than the header of a CSV file takes to read

    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "memory_limit": "1GB",
            "temp_directory": str(folder / "spill") if folder else "",
            **settings,
        }
    )
    connection.execute("SET enable_progress_bar = false")
    return connection


def read_columns(
    file: str, stream: IO[bytes], limits: Limits, max_cells: int, form: TableFormat | None = None
) -> list[str]:
    """A table's names alone, with nothing written to a disk."""
    form = form or TableFormat()
    with naming(file):
        stream = gunzipped(stream)
        if peek(stream).startswith(_PARQUET):
            return _parquet_names(stream, limits)[0]
        if peek(stream).startswith((ZIP, XLS)):
            write_sheet(file, stream, text := io.BytesIO(), limits, max_cells, form)
            stream = text
        elif rows := as_json(stream):
            return column_names(first_keys(file, rows, limits), limits)[0]
        return text_layout(stream, limits, form).columns


@contextmanager
def open_table(
    file: str,
    packed: IO[bytes],
    scratch: Path,
    limits: Limits,
    form: TableFormat,
    connection: "duckdb.DuckDBPyConnection | None" = None,
) -> Iterator[Layout]:
    """`scratch` is the name for a file of its own, which must last as long as the layout is used."""
    with naming(file), ExitStack() as stack:
        stream = gunzipped(packed)
        if peek(stream).startswith(_PARQUET):
            layout = Layout(*_parquet_names(stream, limits, connection), parquet=scratch)
            stream.seek(0)
            with scratch.open("wb") as copy:
                pump(stream.read, copy.write, limits)
        elif peek(stream).startswith((ZIP, XLS)):
            convert_sheet(file, packed, scratch, limits, form)
            layout = replace(text_layout(stack.enter_context(scratch.open("rb")), limits, form), converted=True)
        elif text := as_json(stream):
            names = column_names(write_rows(file, text, scratch, limits), limits)
            rows = stack.enter_context(scratch.open(encoding="utf-8"))
            layout = Layout(*names, rows=rows, separator="\t", header_line=0, converted=True)
        else:
            layout = text_layout(stream, limits, form)
        yield layout


def _parquet_names(
    stream: IO[bytes], limits: Limits, lent: "duckdb.DuckDBPyConnection | None" = None
) -> tuple[list[str], list[str]]:
    """From the footer alone, so that a file that only begins like Parquet is never unpacked to a disk."""
    import duckdb

    end = stream.seek(0, io.SEEK_END)
    stream.seek(max(end - 8, 0))
    length, magic = int.from_bytes(stream.read(4), "little"), stream.read(4)
    if magic != _PARQUET or length > end - 12:
        raise ValueError("it begins as a Parquet file does, but does not end as one; it may be cut short")
    stream.seek(end - 8 - length)
    with (
        os.fdopen(os.memfd_create("footer"), "wb") as footer,
        nullcontext(lent) if lent else connect(None, threads=1) as connection,
    ):
        footer.writelines([_PARQUET, bounded(stream, MAX_FOOTER_BYTES).read(length + 8)])
        footer.flush()
        try:
            found = connection.execute(f"DESCRIBE FROM read_parquet('/proc/self/fd/{footer.fileno()}')").fetchall()
        except duckdb.OutOfMemoryException:
            raise MemoryError from None
        except duckdb.Error as error:
            raise ValueError(f"its Parquet footer is damaged: {str(error).splitlines()[0]}") from None
    return column_names([row[0] for row in found], limits)


def pump(read: Callable[[int], bytes], write: Callable[[bytes], object], limits: Limits) -> None:
    done = 0
    while block := read(BLOCK_BYTES):
        if (done := done + len(block)) > limits.max_expanded_bytes:
            raise ValueError(f"it expands past PACELINE_MAX_EXPANDED_BYTES, which is {limits.max_expanded_bytes:,}")
        write(block)
