"""The rows of JSON, of a table or of plain text, one at a time, with their text exactly as it was written."""

import csv
import io
import itertools
import json
import re
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import IO

import duckdb

from paceline.formats.files.streams import DataError, gunzipped, naming
from paceline.formats.limits import Limits
from paceline.formats.rules import RULES, Since
from paceline.formats.tables.columns import column_finder
from paceline.formats.tables.headers import HEAD_BYTES, Layout, TableFormat
from paceline.formats.tables.json_rows import MAX_LINE_CHARACTERS, Placed, as_json, json_records
from paceline.formats.tables.opening import connect, open_table, table_files
from paceline.spec import DataSpec
from paceline_trainers.data.cache import Location
from paceline_trainers.data.text.messages import without_padding

PARAGRAPH_CHARACTERS = 1 << 20
"""So much of a text shows whether it has paragraphs, and a longer paragraph goes on in the next row."""

_JSON_NAME = re.compile(r"(?i)\.(jsonl?|ndjson)(\.gz|\.bz2|\.xz)?$")
_TEXT_NAME = re.compile(r"(?i)\.(txt|text|md)(\.gz|\.bz2|\.xz)?$")
_EMPTY_LINE = re.compile(r"\S[^\S\n]*\n\s*\n\s*\S")


class _TextTable(TableFormat):
    """One of the known names marks the header. Rows of prose show too little of a table's shape to go by."""

    def is_header(self, cells: Sequence[str]) -> bool:
        return any(map(column_finder(cells), self.known))


def read_records(location: Location, data: DataSpec, columns: Collection[str], rules: int = RULES) -> Iterator[Placed]:
    """Each row with its place, such as "chats.jsonl, line 3". A table has some of `columns`."""
    records = _records(location, data, columns, rules)
    place = location.place
    return ((place(at), row) for at, (_, row) in enumerate(records)) if place else records


def _records(location: Location, data: DataSpec, columns: Collection[str], rules: int) -> Iterator[Placed]:
    if not location.files:
        raise DataError(f"{location.name} holds arrays, and a language model reads text")
    form = _TextTable(columns=data.columns, sheet=data.sheet, known=list(columns), rules=rules)
    finds_prose = rules >= Since.LONG_TEXTS and not (data.text or data.columns)
    with location.tree(location.is_archive()) as tree:
        names = sorted(filter(_JSON_NAME.search, tree)) or table_files(tree) if len(tree) > 1 else list(tree)
        if not names:
            raise DataError(f"{location.name} has no file named *.jsonl, *.json, *.csv, *.parquet or *.txt")
        if len(names) > 1 and _JSON_NAME.search(names[0]):
            table_files([f"{name}.csv" for name in names])  # which refuses a training and a test set in one dataset
        for name in names:
            with tree[name]() as packed, naming(name):
                if text := as_json(gunzipped(packed), named_so=bool(_JSON_NAME.search(name))):
                    yield from json_records(name, text, location.limits)
                elif finds_prose and (text := _as_prose(name, packed, form)):
                    yield from _text_records(name, text, location.limits)
                else:
                    yield from _table_records(name, packed, location.limits, form)


def _as_prose(name: str, packed: IO[bytes], form: TableFormat) -> IO[str] | None:
    """A .txt file, unless its first line is the header of a table."""
    if not _TEXT_NAME.search(name):
        return None
    packed.seek(0)
    stream = gunzipped(packed)
    encoding = json.detect_encoding(head := stream.read(4096))
    stream.seek(0)
    cells = [each.strip('" \r') for each in re.split("[,;\t|]", head.decode(encoding, "replace").partition("\n")[0])]
    is_table = form.is_header(cells) and all(len(each.split()) < 3 for each in cells)
    return None if is_table else io.TextIOWrapper(stream, encoding, "surrogateescape")


def _text_records(name: str, text: IO[str], limits: Limits) -> Iterator[Placed]:
    """Each paragraph is a row. Where no empty line sets any apart, each line is."""
    has_paragraphs = bool(_EMPTY_LINE.search(text.read(PARAGRAPH_CHARACTERS)))
    text.seek(0)
    held, size, total, place = list[str](), 0, 0, name
    lines = itertools.chain(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), [""])
    for number, line in enumerate(lines, start=1):
        if (total := total + len(line)) > limits.max_expanded_bytes:
            raise ValueError(f"it expands past PACELINE_MAX_EXPANDED_BYTES, which is {limits.max_expanded_bytes:,}")
        if "\0" in line:
            raise DataError(f"{name}, line {number}: it is not text; save the file as UTF-8")
        is_blank = not line.strip(" \t\n\x1a\ufeff")
        if held and (is_blank or not has_paragraphs or size > PARAGRAPH_CHARACTERS):
            yield place, {"text": "".join(held).removesuffix("\n")}
            held, size = [], 0
        if not is_blank:
            place = place if held else f"{name}, line {number}"
            held.append(line)
            size += len(line)


def _table_records(name: str, packed: IO[bytes], limits: Limits, form: TableFormat) -> Iterator[Placed]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        open_table(name, packed, Path(scratch, "table"), limits, form) as layout,
    ):
        yield from _parquet_records(name, layout, form.rules) if layout.parquet else _csv_records(name, layout)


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


def _parquet_records(name: str, layout: Layout, rules: int) -> Iterator[Placed]:
    is_padded = rules >= Since.CHAT_FORMATS
    with connect(None) as connection:
        try:
            connection.execute("FROM read_parquet(?)", [str(layout.parquet)])
            rows = itertools.chain.from_iterable(iter(lambda: connection.fetchmany(1000), []))
            for number, row in enumerate(rows, start=1):
                cells = (without_padding(each) if is_padded and isinstance(each, list | dict) else each for each in row)
                yield f"{name}, row {number}", dict(zip(layout.columns, cells, strict=True))
        except duckdb.Error as error:
            raise ValueError(str(error).splitlines()[0]) from None
