"""Finds the table in a CSV, TSV, xlsx or Parquet file: its separator, its header, and where its rows begin."""

import csv
import io
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

import charset_normalizer

from paceline.formats.archives import ZIP
from paceline.formats.limits import Limits
from paceline.formats.streams import BLOCK_BYTES, ENCODINGS, bounded, gunzipped, naming, peek
from paceline.formats.workbooks import convert_sheet, write_sheet

if TYPE_CHECKING:
    import duckdb

HEAD_BYTES = 1 << 21
HEAD_ROWS = 200
MAX_FOOTER_BYTES = 1 << 28
MAX_NAME = 200
CATEGORIES_KEY = "paceline.categories"
"""In a Parquet file's metadata, its categorical columns as a JSON list. Parquet's own types do not mark them."""

_PARQUET = b"PAR1"
# On a tie the earlier wins: commas also stand in numbers and in names.
_SEPARATORS = "\t;|,"
_NUMBER = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", re.IGNORECASE)
_UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__")

csv.field_size_limit(HEAD_BYTES)


@dataclass(frozen=True)
class Layout:
    columns: list[str]
    """One without a name is called "column 1" and so on."""
    unnamed: list[str]
    parquet: Path | None = None
    rows: IO[str] | None = None
    """For text, a stream that stands just after the header."""
    separator: str = ","
    header_line: int = 1


def connect(folder: Path | None, **settings: int) -> "duckdb.DuckDBPyConnection":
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


def read_columns(file: str, stream: IO[bytes], limits: Limits, max_cells: int) -> list[str]:
    """A table's names alone, with nothing written to a disk."""
    with naming(file):
        stream = gunzipped(stream)
        if peek(stream).startswith(_PARQUET):
            return _parquet_names(stream, limits)[0]
        if peek(stream).startswith(ZIP):
            write_sheet(file, stream, text := io.BytesIO(), limits, max_cells)
            stream = text
        return _text_layout(stream, limits).columns


@contextmanager
def open_table(file: str, packed: IO[bytes], folder: Path, limits: Limits) -> Iterator[Layout]:
    """`folder` is scratch space, which must last as long as the layout is used."""
    with naming(file), ExitStack() as stack:
        stream = gunzipped(packed)
        if peek(stream).startswith(_PARQUET):
            layout = Layout(*_parquet_names(stream, limits), parquet=(path := folder / "table.parquet"))
            stream.seek(0)
            with path.open("wb") as copy:
                pump(stream.read, copy.write, limits)
        elif peek(stream).startswith(ZIP):
            convert_sheet(file, packed, path := folder / "sheet.tsv", limits)
            layout = _text_layout(stack.enter_context(path.open("rb")), limits)
        else:
            layout = _text_layout(stream, limits)
        yield layout


def _parquet_names(stream: IO[bytes], limits: Limits) -> tuple[list[str], list[str]]:
    """From the footer alone, so that a file that only begins like Parquet is never unpacked to a disk."""
    import duckdb

    end = stream.seek(0, io.SEEK_END)
    stream.seek(max(end - 8, 0))
    length, magic = int.from_bytes(stream.read(4), "little"), stream.read(4)
    if magic != _PARQUET or length > end - 12:
        raise ValueError("it begins as a Parquet file does, but does not end as one; it may be cut short")
    stream.seek(end - 8 - length)
    with os.fdopen(os.memfd_create("footer"), "wb") as footer, connect(None, threads=1) as connection:
        footer.writelines([_PARQUET, bounded(stream, MAX_FOOTER_BYTES).read(length + 8)])
        footer.flush()
        try:
            found = connection.execute(f"DESCRIBE FROM read_parquet('/proc/self/fd/{footer.fileno()}')").fetchall()
        except duckdb.OutOfMemoryException:
            raise MemoryError from None
        except duckdb.Error as error:
            raise ValueError(f"its Parquet footer is damaged: {str(error).splitlines()[0]}") from None
    return _names([row[0] for row in found], limits)


def pump(read: Callable[[int], bytes], write: Callable[[bytes], object], limits: Limits) -> None:
    done = 0
    while block := read(BLOCK_BYTES):
        if (done := done + len(block)) > limits.max_expanded_bytes:
            raise ValueError(f"it expands past PACELINE_MAX_EXPANDED_BYTES, which is {limits.max_expanded_bytes:,}")
        write(block)


def _text_layout(stream: IO[bytes], limits: Limits) -> Layout:
    stream.seek(0)
    head = stream.read(HEAD_BYTES)
    cut = len(head) == HEAD_BYTES
    head = head.rstrip(bytes(range(128, 256))) if cut else head  # a character may have been cut in two
    match = charset_normalizer.from_bytes(head, cp_isolation=ENCODINGS, threshold=1.0).best()
    if match is None or re.search("[\0-\x08]", text := str(match)):
        raise ValueError("it is not a table in UTF-8, UTF-16 or Windows-1252, nor an IDX, NumPy, Parquet or zip file")
    lines = io.StringIO(text, newline=None).readlines()[: -1 if cut else None]
    separator = max(_SEPARATORS, key=lambda each: _evenness(_records(lines, each)))
    if not (records := _records(lines, separator)):
        raise ValueError("it is empty")
    line, names = _header(records)

    stream.seek(0)
    rows = io.TextIOWrapper(stream, match.encoding)
    for _ in range(line):
        rows.readline()
    return Layout(*_names(names, limits), rows=rows, separator=separator, header_line=line)


Record = tuple[int, list[str]]


def _records(lines: list[str], separator: str) -> list[Record]:
    """The first rows that are not empty, each with the number of its last line."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return list(itertools.islice((record for record in rows if any(record[1])), HEAD_ROWS))


def _width(records: list[Record]) -> tuple[int, int]:
    """The commonest number of cells in a row, and how many rows have it."""
    counts = Counter(len(cells) for _, cells in records)
    return max(counts.items(), key=lambda item: (item[0] > 1, item[1], item[0]), default=(1, 0))


def _evenness(records: list[Record]) -> float:
    width, count = _width(records)
    return count / len(records) if width > 1 else 0


def _header(records: list[Record]) -> Record:
    """The first row that has a name for each column with values, except perhaps for an index. Above it is a title."""
    width, _ = _width(records)
    whole = [cells for _, cells in records if len(cells) == width]
    used = [index for index in range(width) if sum(bool(cells[index]) for cells in whole) > len(whole) / 10]
    named = used[1:] or used
    for position, (line, cells) in enumerate(records):
        names = cells + [""] * (width - len(cells))
        if not all(names[index] for index in named):
            continue
        if any(names[width:]):
            if (
                position + 1 < len(records)
                and len(records[position + 1][1]) == width
                and _is_data(records[position + 1 :])
            ):
                raise ValueError(f"line {line} has {len(cells)} names, but the rows below it have {width} cells")
            continue
        if _is_data(records[position:]):
            raise ValueError(
                f"line {line} looks like data, and no line above it has a name for each of {width} columns"
            )
        return line, names[:width]
    raise ValueError("no line has a name for each column")


def _is_data(records: list[Record]) -> bool:
    """Whether the first row has numbers just where the next one has. Numbers that count up are names."""
    first, second = records[0][1], records[min(1, len(records) - 1)][1]
    numbers = [cell for cell in first if _NUMBER.fullmatch(cell)]
    counting = len(numbers) > 1 and numbers in ([str(start + n) for n in range(len(numbers))] for start in (0, 1))
    alike = all(_NUMBER.fullmatch(a) or not a for a, b in zip(first, second, strict=False) if _NUMBER.fullmatch(b))
    return bool(numbers) and alike and not counting


def _names(cells: Sequence[str], limits: Limits) -> tuple[list[str], list[str]]:
    if len(cells) > limits.max_columns:
        raise ValueError(f"it has {len(cells):,} columns, and PACELINE_MAX_COLUMNS is {limits.max_columns:,}")
    given = [" ".join(re.sub(r"[\0-\x1f\x7f-\x9f]", " ", cell).split())[:MAX_NAME].strip() for cell in cells]
    names = [f"column {number}" if _UNNAMED.fullmatch(name) else name for number, name in enumerate(given, start=1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f'two columns are called "{repeated[0]}"')
    return names, [name for name, was in zip(names, given, strict=True) if name != was]
