"""The rows of JSON Lines or of a JSON array, one at a time or as a table."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from paceline.formats.files.streams import BLOCK_BYTES, DataError
from paceline.formats.limits import Limits

MAX_LINE_CHARACTERS = 1 << 24
MAX_ARRAY_CHARACTERS = 1 << 28
"""A JSON array is read whole. JSON Lines may be of any length."""

_SPACE = re.compile(r"[ \t\r\n\x1a]*")

Placed = tuple[str, Any]


def as_json(stream: IO[bytes], named_so: bool = False) -> IO[str] | None:
    """The stream's text, if it begins as rows in JSON do."""
    stream.seek(0)
    encoding = json.detect_encoding(head := stream.read(4096))
    stream.seek(0)
    if named_so or re.match(r'\s*(\{\s*"|\[\s*\{)', head.decode(encoding, "replace")):
        return io.TextIOWrapper(stream, encoding, "surrogateescape")  # a row with such bytes is refused by its line
    return None


def first_keys(name: str, text: IO[str], limits: Limits) -> list[str]:
    """The keys of the rows with which the file begins."""
    head, keys = text.read(BLOCK_BYTES), dict[str, None]()
    try:
        _gather_keys(json_records(name, io.StringIO(head), limits), keys, limits)
    except DataError:
        if len(head) < BLOCK_BYTES:  # or else a row has been cut in two
            raise
    return list(keys)


def keys_of(name: str, text: IO[str], limits: Limits, lines_before: int = 0) -> list[str]:
    """The keys of all the rows."""
    _gather_keys(json_records(name, text, limits, lines_before), keys := dict[str, None](), limits)
    return list(keys)


def write_rows(name: str, text: IO[str], target: Path, limits: Limits) -> list[str]:
    """Write the rows with tabs between their cells, and give the columns' names. A key that a row lacks is a gap."""
    if not (keys := keys_of(name, text, limits)):
        raise ValueError("it is empty")
    text.seek(0)
    with target.open("w", encoding="utf-8", newline="") as file:
        writer, size = csv.writer(file, delimiter="\t"), 0
        for place, row in json_records(name, text, limits):
            try:
                size += writer.writerow([cell_of(row.get(key)) for key in keys])
            except UnicodeError:
                raise DataError(f"{place}: it is not valid Unicode; save the file as UTF-8") from None
            if size > (most := limits.max_expanded_bytes):
                raise ValueError(f"it expands past PACELINE_MAX_EXPANDED_BYTES, which is {most:,}")
    return keys


def _gather_keys(rows: Iterator[Placed], keys: dict[str, None], limits: Limits) -> None:
    for place, row in rows:
        if not isinstance(row, dict):
            raise DataError(f"{place}: a row of a table must be an object, with a key for each column")
        keys.update(dict.fromkeys(row))
        if len(keys) > limits.max_columns:
            raise ValueError(f"its rows have more keys than PACELINE_MAX_COLUMNS, which is {limits.max_columns:,}")


def cell_of(value: Any) -> str:
    if type(value) is int:
        return str(value)
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def json_records(name: str, text: IO[str], limits: Limits, lines_before: int = 0) -> Iterator[Placed]:
    size, is_first = 0, not lines_before
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), start=lines_before + 1):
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
