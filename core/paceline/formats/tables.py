"""Finds the table in a CSV, TSV, xlsx or Parquet file: its separator, its header, and where its rows begin."""

import csv
import io
import itertools
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import charset_normalizer
import duckdb
from python_calamine import CalamineError, CalamineWorkbook

from paceline.formats.archives import members, open_zip
from paceline.formats.limits import Limits
from paceline.formats.streams import BLOCK_BYTES, ENCODINGS, TooLongError, gunzipped, naming, peek

HEAD_BYTES = 1 << 21
HEAD_ROWS = 200
MAX_CELLS = 100_000_000
"""Of a workbook's sheet, which is read whole."""
MAX_NAME = 200

# On a tie the earlier wins: commas also stand in numbers and in names.
_SEPARATORS = "\t;|,"
_NUMBER = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", re.IGNORECASE)
_UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__")
_CELL = re.compile(rb'\br=["\']([A-Z]{1,3})(\d+)["\']')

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


def connect(folder: Path) -> duckdb.DuckDBPyConnection:
    """A database in bounded memory that spills into `folder`, and that fetches nothing from the network."""
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "memory_limit": "1GB",
            "temp_directory": str(folder / "spill"),
        }
    )
    connection.execute("SET enable_progress_bar = false")
    return connection


def is_workbook(names: Sequence[str]) -> bool:
    return "xl/workbook.xml" in names


def open_table(file: str, stream: IO[bytes], folder: Path, limits: Limits, max_cells: int = MAX_CELLS) -> Layout:
    """`folder` is scratch space, which must last as long as the layout is used."""
    with naming(file, duckdb.Error, CalamineError):
        stream = gunzipped(stream)
        if peek(stream).startswith(b"PAR1"):
            with (path := folder / "table.parquet").open("wb") as copy:
                pump(stream.read, copy.write, limits)
            with connect(folder) as connection:
                names = [row[0] for row in connection.execute("DESCRIBE FROM read_parquet(?)", [str(path)]).fetchall()]
            return Layout(*_names(names, limits), parquet=path)
        if peek(stream).startswith(b"PK\x03\x04"):
            stream = _sheet_as_csv(stream, limits, max_cells)
        return _text_layout(stream, limits)


def pump(read: Callable[[int], bytes], write: Callable[[bytes], object], limits: Limits) -> None:
    done = 0
    while block := read(BLOCK_BYTES):
        if (done := done + len(block)) > limits.max_expanded_bytes:
            raise ValueError(f"it expands past PACELINE_MAX_EXPANDED_BYTES, which is {limits.max_expanded_bytes:,}")
        write(block)


def _text_layout(stream: IO[bytes], limits: Limits) -> Layout:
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


def _sheet_as_csv(stream: IO[bytes], limits: Limits, max_cells: int) -> IO[bytes]:
    """A workbook's one sheet with a table, so that it is read by the same rules as any other."""
    with open_zip(stream, limits) as archive:
        _check_extent(archive, members(archive, limits), max_cells)
    stream.seek(0)
    workbook = CalamineWorkbook.from_filelike(stream)
    sheets = [sheet for sheet in map(workbook.get_sheet_by_name, workbook.sheet_names) if sheet.height > 1]
    if len(tables := [sheet for sheet in sheets if sheet.width > 1] or sheets) != 1:
        names = ", ".join(f'"{sheet.name}"' for sheet in tables)
        raise ValueError(f"it has tables on the sheets {names}; keep one" if tables else "it is empty")
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t")
    for row in tables[0].to_python(skip_empty_area=False):
        writer.writerow(int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in row)
    return io.BytesIO(text.getvalue().encode("utf-8-sig"))


def _check_extent(archive: zipfile.ZipFile, entries: dict[str, zipfile.ZipInfo], max_cells: int) -> None:
    """calamine lays a sheet out whole, so one cell in the far corner would take all the memory there is."""
    too_large = TooLongError(f"it spans more than {max_cells:,} cells; save the table as CSV")
    if sum(entry.file_size for entry in entries.values()) > 50 * max_cells:
        raise too_large
    for entry in (entry for name, entry in entries.items() if name.lower().endswith(".xml")):
        rows = columns = 0
        with archive.open(entry) as xml:
            tail = b""
            while block := xml.read(BLOCK_BYTES):
                if cells := _CELL.findall(tail + block):
                    widest = max((letters for letters, _ in cells), key=lambda letters: (len(letters), letters))
                    columns = max(columns, sum(26**at * (code - 64) for at, code in enumerate(reversed(widest))))
                    rows = max(rows, *(int(number) for _, number in cells))
                tail = block[-32:]
        if rows * columns > max_cells:
            raise too_large
