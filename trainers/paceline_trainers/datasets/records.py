"""The rows of JSON Lines, of a JSON array or of a table, one at a time, with their text exactly as it was written."""

import csv
import io
import itertools
import json
import re
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import duckdb

from paceline.formats.columns import column_finder
from paceline.formats.headers import HEAD_BYTES, Layout, TableFormat
from paceline.formats.limits import Limits
from paceline.formats.streams import DataError, gunzipped, naming
from paceline.formats.tables import connect, open_table, table_parts
from paceline.spec import DataSpec
from paceline_trainers.datasets.cache import Location

MAX_LINE_CHARACTERS = 1 << 24
MAX_ARRAY_CHARACTERS = 1 << 28
"""A JSON array is read whole. JSON Lines may be of any length."""

_JSON_NAME = re.compile(r"(?i)\.(jsonl?|ndjson)(\.gz|\.bz2|\.xz)?$")
_SPACE = re.compile(r"[ \t\r\n\x1a]*")

Placed = tuple[str, Any]


class _TextTable(TableFormat):
    """One of the known names marks the header. Rows of prose show too little of a table's shape to go by."""

    def is_header(self, cells: Sequence[str]) -> bool:
        return any(map(column_finder(cells), self.known))


def read_records(location: Location, data: DataSpec, columns: Collection[str]) -> Iterator[Placed]:
    """Each row with its place, such as "chats.jsonl, line 3". A table has some of `columns`."""
    if not location.files:
        raise DataError(f"{location.name} holds arrays, and a language model reads text")
    form = _TextTable(columns=data.columns, sheet=data.sheet, known=list(columns))
    with location.tree(location.is_archive()) as tree:
        names = sorted(filter(_JSON_NAME.search, tree)) or table_parts(tree) if len(tree) > 1 else list(tree)
        if not names:
            raise DataError(f"{location.name} has no file named *.jsonl, *.json, *.csv or *.parquet")
        if len(names) > 1 and _JSON_NAME.search(names[0]):
            table_parts([f"{name}.csv" for name in names])  # which refuses a training and a test set in one dataset
        for name in names:
            with tree[name]() as packed, naming(name):
                if text := _as_json(name, gunzipped(packed)):
                    yield from _json_records(name, text, location.limits)
                else:
                    yield from _table_records(name, packed, location.limits, form)


def _as_json(name: str, stream: IO[bytes]) -> IO[str] | None:
    encoding = json.detect_encoding(head := stream.read(4096))
    stream.seek(0)
    if _JSON_NAME.search(name) or re.match(r'\s*(\{\s*"|\[\s*\{)', head.decode(encoding, "replace")):
        return io.TextIOWrapper(stream, encoding, "surrogateescape")  # a row with such bytes is refused by its line
    return None


def _json_records(name: str, text: IO[str], limits: Limits) -> Iterator[Placed]:
    size, is_first = 0, True
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), start=1):
        if (size := size + len(line)) > limits.max_expanded_bytes:
            raise ValueError(f"it expands past PACELINE_MAX_EXPANDED_BYTES, which is {limits.max_expanded_bytes:,}")
        if not (row := line.strip(" \t\r\n\x1a\ufeff")):  # files that were joined each bring their byte order mark
            continue
        if is_first and row.startswith("["):
            yield from _array_records(name, "\n" * (number - 1) + line + text.read(MAX_ARRAY_CHARACTERS - len(line)))
            return
        if len(line) == MAX_LINE_CHARACTERS:
            raise DataError(f"{name}, line {number}: it is longer than {MAX_LINE_CHARACTERS:,} characters")
        is_first = False
        record, end = _decode(name, row, 0, number - 1)
        if row[end:].strip():
            raise DataError(f"{name}, line {number}: something follows the row; put one object on each line")
        yield f"{name}, line {number}", record


def _array_records(name: str, text: str) -> Iterator[Placed]:
    if len(text) >= MAX_ARRAY_CHARACTERS:
        raise ValueError(f"a JSON array may have {MAX_ARRAY_CHARACTERS:,} characters; save it as JSON Lines")

    def after_space(at: int) -> int:
        return _SPACE.match(text, at).end()  # type: ignore[union-attr]

    at, line, counted = after_space(text.index("[") + 1), 1, 0
    for row in itertools.count(1):
        if text.startswith("]", at):
            break
        line, counted = line + text.count("\n", counted, at), at
        record, end = _decode(name, text, at, 0)
        yield f"{name}, line {line} (row {row})", record
        at = after_space(end)
        if not text.startswith((",", "]"), at):
            raise DataError(f"{name}, line {text.count(chr(10), 0, at) + 1}: a comma or a ] must follow row {row}")
        at = after_space(at + text.startswith(",", at))
    if after_space(at + 1) < len(text):
        raise DataError(f"{name}, line {text.count(chr(10), 0, after_space(at + 1)) + 1}: something follows the array")


def _decode(name: str, text: str, at: int, lines_before: int) -> tuple[Any, int]:
    try:
        return json.JSONDecoder(strict=False).raw_decode(text, at)
    except json.JSONDecodeError as error:
        fault = f"it is not valid JSON ({error.msg.removesuffix(' at')}, at column {error.colno})"
        raise DataError(f"{name}, line {lines_before + error.lineno}: {fault}") from None
    except (RecursionError, ValueError):
        line = lines_before + text.count("\n", 0, at) + 1
        raise DataError(f"{name}, line {line}: it is nested too deeply, or has a number that is too long") from None


def _table_records(name: str, packed: IO[bytes], limits: Limits, form: TableFormat) -> Iterator[Placed]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        open_table(name, packed, Path(scratch, "table"), limits, form) as layout,
    ):
        yield from _parquet_records(name, layout) if layout.parquet else _csv_records(name, layout)


def _csv_records(name: str, layout: Layout) -> Iterator[Placed]:
    assert layout.rows
    lines = iter(lambda: layout.rows.readline(4 * HEAD_BYTES), "")  # type: ignore[union-attr]
    reader, width = csv.reader(lines, delimiter=layout.separator, strict=True), len(layout.columns)
    while True:
        place = f"{name}, line {layout.header_line + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except (csv.Error, UnicodeError) as error:
            raise DataError(f"{place}: it cannot be read ({error}); is a quote left open?") from None
        if cells is None:
            return
        if not "".join(cells).strip(" \t\x1a"):
            continue
        if len(cells) < width or any(cells[width:]):
            advice = f"put quotes around any text that holds a {layout.separator!r} or a line break"
            raise DataError(f"{place}: it has {len(cells)} cells, and the header has {width}; {advice}")
        yield place, dict(zip(layout.columns, cells, strict=False))


def _parquet_records(name: str, layout: Layout) -> Iterator[Placed]:
    with connect(None) as connection:
        try:
            connection.execute("FROM read_parquet(?)", [str(layout.parquet)])
            rows = itertools.chain.from_iterable(iter(lambda: connection.fetchmany(1000), []))
            for number, row in enumerate(rows, start=1):
                yield f"{name}, row {number}", dict(zip(layout.columns, row, strict=True))
        except duckdb.Error as error:
            raise ValueError(str(error).splitlines()[0]) from None
