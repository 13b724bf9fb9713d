"""Finds the table in a text file: its separator, its header, and where its rows begin."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import charset_normalizer
from pydantic import BaseModel

from paceline.formats.files.streams import ENCODINGS
from paceline.formats.limits import Limits
from paceline.formats.rules import RULES, Since
from paceline.formats.tables.columns import column_finder

HEAD_BYTES = 1 << 21
HEAD_ROWS = 200
TITLE_ROWS = 10
MAX_NAME = 200

# On a tie the earlier wins: commas also stand in numbers and in names.
_SEPARATORS = "\t;|,"
_NUMBER = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", re.IGNORECASE)
_UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__")
_SPACES = re.compile(r'(?<![^ \t])("(?:[^"]|"")*+")|[ \t]+')
_NO_HEADER = "If the file has no header, list the names in data.columns, or set it to `numbered`"

csv.field_size_limit(HEAD_BYTES)


class TableFormat(BaseModel):
    """What the spec, or an earlier file, says about where a table's names are."""

    columns: list[str] | Literal["numbered"] | None = None
    """For a file with no header."""
    sheet: str | None = None
    known: list[str] = []
    """The columns that a trained model takes."""
    dispensable: list[str] = []
    """Those of `columns` that a file may lack, as one to predict for lacks the target."""
    rules: int = RULES

    @property
    def strict(self) -> bool:
        return self.rules >= Since.STRICT_TABLES

    def is_header(self, cells: Sequence[str]) -> bool:
        """Whether a row names all the known columns, or else all that the spec lists."""
        names = self.known or (self.columns if isinstance(self.columns, list) else [])
        return bool(names) and len(cells) >= len(names) and all(map(column_finder(map(_tidy, cells)), names))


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
    spaced: bool = False
    """Whether the file has runs of spaces between its cells. `read_lines` makes each run a tab."""
    converted: bool = False
    """Whether the text was made from a workbook or from JSON, so that its quotes and decimal points are sound."""

    def read_lines(self, size: int) -> str:
        """The next whole lines, of about `size` characters."""
        assert self.rows
        text = self.rows.read(size) + self.rows.readline(size)
        return "\n".join(map(_tabbed, text.split("\n"))) if self.spaced else text


Record = tuple[int, list[str]]


def text_layout(stream: IO[bytes], limits: Limits, form: TableFormat) -> Layout:
    stream.seek(0)
    head = stream.read(HEAD_BYTES)
    cut = len(head) == HEAD_BYTES
    head = head.rstrip(bytes(range(128, 256))) if cut else head  # a character may have been cut in two
    matches = charset_normalizer.from_bytes(head, cp_isolation=ENCODINGS, threshold=1.0)
    if (match := matches.best()) and match.encoding == "cp1252" and form.strict:  # a lone € in UTF-8 may mislead it
        match = next((each for each in matches if each.encoding == "utf_8"), match)
    if match is None or re.search("[\0-\x08]", text := str(match)):
        raise ValueError("it is not a table in UTF-8, UTF-16 or Windows-1252, nor an IDX, NumPy, Parquet or zip file")
    lines = io.StringIO(text, newline=None).readlines()[: -1 if cut else None]
    separator = max(_SEPARATORS, key=lambda each: _evenness(_records(lines, each)))
    if any(len(cells) == 1 and form.is_header(cells) for _, cells in _records(lines, ",")[:1]):
        # One column, perhaps of prose, whose own commas and semicolons separate nothing.
        separator = next((each for each in _SEPARATORS if _width(_records(lines, each))[0] == 1), ",")
    if not (records := _records(lines, separator)):
        raise ValueError("it is empty")
    spaced = False
    if form.rules >= Since.SPACED_TABLES and _evenness(records) <= 0.5 and not form.is_header(records[0][1]):
        by_spaces = _records([_tabbed(line.removesuffix("\n")) for line in lines[: 10 * HEAD_ROWS]], "\t")
        if spaced := _evenness(by_spaces) > 0.5:
            separator, records = "\t", by_spaces
    line, names = _given_names(records, form) if form.columns else _header(records, form)

    stream.seek(0)
    rows = io.TextIOWrapper(stream, match.encoding)
    if not line and rows.read(1) != "\ufeff":
        rows.seek(0)
    for _ in range(line):
        rows.readline()
    return Layout(*column_names(names, limits), rows=rows, separator=separator, header_line=line, spaced=spaced)


def _tabbed(line: str) -> str:
    return _SPACES.sub(lambda found: found[1] or "\t", line.strip(" \t")) if '"' in line else "\t".join(line.split())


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


def _given_names(records: list[Record], form: TableFormat) -> Record:
    """The line above the first row, and the names from the spec. A file that has them as its header is read too."""
    if any(form.is_header(cells) for _, cells in records[:TITLE_ROWS]):
        return _header(records, form)
    width, _ = _width(records)
    titles = list(itertools.takewhile(lambda record: len(record[1]) == 1 < width, records))
    numbered = [f"column {number}" for number in range(1, width + 1)]
    given = form.columns if isinstance(form.columns, list) else numbered
    filled = max(at + 1 for _, cells in records for at, cell in enumerate(cells[:width]) if cell or not at)
    for names in (given, [name for name in given if name not in form.dispensable]):
        if filled <= len(names) <= width:
            return titles[-1][0] if titles else 0, names + [""] * (width - len(names))
    raise ValueError(f"its rows have {width} cells, and data.columns stands for {len(given)}")


def _header(records: list[Record], form: TableFormat) -> Record:
    """The first row that has a name for each column with values, except perhaps for an index. Above it is a title."""
    width, _ = _width(records)
    whole = [cells for _, cells in records if len(cells) == width]
    used = [index for index in range(width) if sum(bool(cells[index]) for cells in whole) > len(whole) / 10]
    named = used[1:] or used
    for position, (line, cells) in enumerate(records):
        names = cells + [""] * (width - len(cells))
        if len(cells) == width and form.is_header(cells):
            return line, names
        if not all(names[index] for index in named):
            if _lacks_row_names(records[position:], width):
                return line, ["", *cells]
            continue
        if any(names[width:]):
            if (
                position + 1 < len(records)
                and len(records[position + 1][1]) == width
                and _is_data(records[position + 1 :])
            ):
                raise ValueError(f"line {line} has {len(cells)} names, but the rows below it have {width} cells")
            continue
        if _is_data(records[position:]) or (form.rules >= Since.RECURRING_ROWS and _recurs(records[position:])):
            lacking = f"no line above it has a name for each of {width} columns"
            raise ValueError(f"line {line} looks like data, and {lacking}. {_NO_HEADER}")
        return line, names[:width]
    raise ValueError(f"no line has a name for each column. {_NO_HEADER}")


def _lacks_row_names(records: list[Record], width: int) -> bool:
    """R's write.table begins each row with its name, and has no cell for those in the header."""
    (_, header), *rows = records
    firsts = [cells[0] for _, cells in rows]
    if not (rows and len(header) == width - 1 > 1 and all(header) and len(set(firsts)) == len(firsts)):
        return False
    decimals = any(_NUMBER.fullmatch(cell) and not cell.isdigit() for cell in firsts)
    return not decimals and not any(map(_NUMBER.fullmatch, header)) and (_is_data(rows) or _recurs(rows))


def _is_data(records: list[Record]) -> bool:
    """Whether the first row has numbers just where the next one has. Numbers that count up are names."""
    first, second = records[0][1], records[min(1, len(records) - 1)][1]
    numbers = [cell for cell in first if _NUMBER.fullmatch(cell)]
    counting = len(numbers) > 1 and numbers in ([str(start + n) for n in range(len(numbers))] for start in (0, 1))
    alike = all(_NUMBER.fullmatch(a) or not a for a, b in zip(first, second, strict=False) if _NUMBER.fullmatch(b))
    return bool(numbers) and alike and not counting


def _recurs(records: list[Record]) -> bool:
    """Whether most of the first row's words come again in their own columns, as categories do and names do not."""
    first = records[0][1]
    others = [cells for _, cells in records[1:] if cells != first and len(cells) == len(first)]
    words = [at for at, cell in enumerate(first) if cell and not _NUMBER.fullmatch(cell)]
    again = [at for at in words if any(cells[at] == first[at] for cells in others)]
    # A column that is one-hot may hold its own name, but then it holds no other word.
    varied = any(len({cells[at] for cells in others} - {""}) > 1 for at in again)
    return varied and len(again) > len(words) / 2


def _tidy(cell: str) -> str:
    return " ".join(re.sub(r"[\0-\x1f\x7f-\x9f]", " ", cell).split())[:MAX_NAME].strip()


def column_names(cells: Sequence[str], limits: Limits) -> tuple[list[str], list[str]]:
    """The names, and those of them that were made up for columns without one."""
    if len(cells) > limits.max_columns:
        raise ValueError(f"it has {len(cells):,} columns, and PACELINE_MAX_COLUMNS is {limits.max_columns:,}")
    given = list(map(_tidy, cells))
    names = [f"column {number}" if _UNNAMED.fullmatch(name) else name for number, name in enumerate(given, start=1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f'two columns are called "{repeated[0]}"')
    return names, [name for name, was in zip(names, given, strict=True) if name != was]
