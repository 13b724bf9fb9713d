"""Presents the files of a table to DuckDB as one, in strips of columns that are called c0, c1 and so on."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import duckdb
from pydantic import TypeAdapter, ValidationError

from paceline.formats.files.streams import BLOCK_BYTES, DataError
from paceline.formats.limits import Limits
from paceline.formats.rules import Since
from paceline.formats.tables.columns import column_finder
from paceline.formats.tables.headers import Layout
from paceline.formats.tables.opening import CATEGORIES_KEY, open_table, partition_of, pump
from paceline_trainers.data.cache import Alive
from paceline_trainers.data.tables import cells
from paceline_trainers.data.tables.column_strips import UNCLOSED_QUOTE, cut_text, strips_of
from paceline_trainers.data.tables.options import TableOptions
from paceline_trainers.data.tables.quotes import settle_quotes

SAMPLE_ROWS = 500
_NAMES = TypeAdapter(list[str])
_NUMERIC_TYPES = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL.*")
_TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

Openers = Mapping[str, Callable[[], IO[bytes]]]


class TableSource:
    """Attributes:
    names: Each column's name, by its field.
    strips: The fields of each strip, with the SQL that gives its rows.
    quick: By field, the SQL that reads a column that seems to hold plain numbers.
    marked: The columns that the file itself marks as categories.
    durations: The fields that the file itself marks as durations. They are given in seconds.
    mark: The decimal mark, if the table or the options show it.
    marks: By field, the decimal mark that comes before that one: the column's own, or the one it had in training.
    quick_marks: By field, the decimal mark of the `quick` reading.
    """

    def __init__(self, scratch: Path, limits: Limits, options: TableOptions, alive: Alive) -> None:
        self._scratch, self._limits, self._options, self._alive = scratch, limits, options, alive
        self._text = scratch / "rows.csv"
        self._files: list[tuple[str, Layout, int]] = []
        """Each with the number of lines that the files before it have put in `_text`."""
        self._lines = 0
        self.strips: list[tuple[Sequence[str], str]] = []
        self.quick: dict[str, str] = {}
        self.marked: list[str] = []
        self.durations: list[str] = []
        self.mark = options.decimal
        self.marks: dict[str, str] = {}
        self.quick_marks: dict[str, str | None] = {}

    def copy(self, files: Openers, lent: duckdb.DuckDBPyConnection | None = None) -> None:
        for number, (file, open_file) in enumerate(files.items()):
            with (
                open_file() as stream,
                open_table(file, stream, self._scratch / f"file-{number}", self._limits, self._options, lent) as layout,
            ):
                self._files.append((file, layout, self._lines))
                self._check_alike(file, layout)
                if not layout.parquet:
                    blocks = self._blocks(layout, partition_of(file))
                    with self._text.open("ab") as copy:
                        pump(lambda _: next(blocks, b""), copy.write, self._limits)  # noqa: B023
            self._alive()
        file, self.layout, _ = self._files[0]
        self.names = {f"c{n}": name for n, name in enumerate([*self.layout.columns, *self._folders(file)])}

    def _folders(self, file: str) -> list[str]:
        return [name for name in partition_of(file) if name not in self._files[0][1].columns]

    def _check_alike(self, file: str, layout: Layout) -> None:
        name, first, _ = self._files[0]
        if (bool(layout.parquet), layout.separator) != (bool(first.parquet), first.separator):
            raise DataError(f"{name} and {file} differ in their format or separator; save all the files alike")
        ours, theirs = ([*each.columns, *partition_of(path)] for path, each in ((file, layout), (name, first)))
        if odd := sorted(set(ours) ^ set(theirs)):
            raise DataError(
                f'{name} and {file} are not parts of one table, as only one of them has the column "{odd[0]}"; '
                "make each a dataset, or leave one out"
            )
        if ours != theirs and not layout.parquet:
            raise DataError(f"{name} and {file} have their columns in different orders; save all the files alike")

    def _blocks(self, layout: Layout, partition: dict[str, str]) -> Iterator[bytes]:
        """Whole lines in UTF-8. One that is no row is left empty, so that lines keep their numbers."""
        separator, held = layout.separator, ""
        blank = re.compile(rf'\n(?:[ \t{re.escape(separator)}\x1a]|"")+(?=\n)')
        filler = separator.join(["", *(partition[name] for name in self._folders(self._files[-1][0]))])

        def kept(line: re.Match[str]) -> str:
            return line[0] if line[0].count(separator) == len(layout.columns) - 1 else "\n"

        while text := layout.read_lines(BLOCK_BYTES):
            self._alive()
            text = f"\n{held}{text}" + "\n" * (not text.endswith("\n"))
            if self._options.every_row:  # empty rows count only if another row follows them
                end = text.index("\n", len(text.rstrip(f' \t\n\x1a"{separator}'))) + 1
                text, held = text[:end], text[end:]
            text = blank.sub(kept if self._options.every_row else "\n", text)[1:]
            if filler:
                if '"' in text + filler:
                    raise ValueError("a partitioned table with quoted cells must be saved as Parquet")
                text = "".join(line + filler * bool(line) + "\n" for line in text.split("\n")[:-1])
            self._lines += text.count("\n")
            if text:
                yield text.encode()

    def open(self, connection: duckdb.DuckDBPyConnection) -> None:
        find = column_finder(self.names.values())
        trained = {find(name): each.mark for name, each in self._options.writings.items()}
        self.marks = {field: mark for field, name in self.names.items() if (mark := trained.get(name))}
        (self._open_parquet if self.layout.parquet else self._open_text)(connection, strips_of(list(self.names)))

    def _open_parquet(self, connection: duckdb.DuckDBPyConnection, strips: list[Sequence[str]]) -> None:
        if len(strips) > 1:
            connection.execute("SET parquet_metadata_cache = true")
        paths = [cells.literal(layout.parquet) for _, layout, _ in self._files]
        source = f"read_parquet([{', '.join(paths)}], union_by_name = true, hive_partitioning = false)"
        found = dict(zip(self.names, connection.execute(f"DESCRIBE FROM {source}").fetchall(), strict=False))
        picks = {field: cells.identifier(name) for field, (name, *_) in found.items()}
        ticks = self._read_metadata(connection, paths[0])
        for field, (name, sql_type, *_) in found.items():
            if _NUMERIC_TYPES.fullmatch(sql_type):
                self.quick[field] = f"coalesce(CAST({field} AS DOUBLE), CAST('nan' AS DOUBLE))"
                if name in ticks and self._options.rules >= Since.NOTATIONS:
                    picks[field] += f" / {ticks[name]}"
                    self.durations.append(field)
        for field in self.names.keys() - found.keys():
            values = (cells.literal(partition_of(file)[self.names[field]]) for file, _, _ in self._files)
            picks[field] = f"map([{', '.join(paths)}], [{', '.join(values)}])[filename]"
        for fields in strips:
            self.strips.append((fields, f"(SELECT {', '.join(f'{picks[f]} AS {f}' for f in fields)} FROM {source})"))

    def _read_metadata(self, connection: duckdb.DuckDBPyConnection, path: str) -> dict[str, int]:
        """Gives the ticks in a second of each of pandas' durations, which Parquet itself holds as bare integers."""
        metadata = dict(connection.execute(f"SELECT key, value FROM parquet_kv_metadata({path})").fetchall())
        with suppress(ValidationError):
            self.marked = _NAMES.validate_json(metadata.get(CATEGORIES_KEY.encode(), "[]"))
        with suppress(ValueError, LookupError, TypeError):
            types = {each["field_name"]: each["numpy_type"] for each in json.loads(metadata[b"pandas"])["columns"]}
            units = {name: re.match(r"(?:timedelta64|duration)\[(\w+)\]", dtype) for name, dtype in types.items()}
            return {name: _TICKS[unit[1]] for name, unit in units.items() if unit}
        return {}

    def _open_text(self, connection: duckdb.DuckDBPyConnection, strips: list[Sequence[str]]) -> None:
        separator, strict = self.layout.separator, self._options.strict
        if strict and not (self.layout.converted or self.layout.spaced):
            settle_quotes(self._text, separator, len(self.names), self._place)
        paths = cut_text(self._text, separator, list(map(len, strips)), self._place)
        self.strips = [(fields, self._read_csv(path, fields)) for path, fields in zip(paths, strips, strict=True)]
        # Only the verdicts are kept, as the samples of all the strips would be large.
        fitting, plain, pointed = {}, {}, []
        as_words = set(map(column_finder(self.names.values()), self._options.categories + self._options.text))
        for fields, source in self.strips:
            self._alive()
            rows = connection.execute(f"FROM {source} LIMIT {SAMPLE_ROWS}").fetchall()
            for field, column in zip(fields, zip(*rows, strict=True), strict=False):
                if self.names[field] in as_words and self._options.rules >= Since.LITERAL_CODES:
                    continue  # the section 1.10 shows no decimal mark
                sample = {text for cell in column if (text := (cell or "").strip()).lower() not in cells.NUMBER_GAPS}
                fitting[field], plain[field] = cells.marks_that_fit(sample), cells.plain_marks(sample)
                pointed += [field] * ("." in (joined := "".join(sample)) and "," not in joined)
        shown = {mark for marks in fitting.values() if len(marks) == 1 for mark in marks}
        self.mark = next(iter(shown)) if len(shown) == 1 else self.mark or self._options.marks.get(separator)
        own = {field: next(iter(fit)) for field, fit in fitting.items() if len(fit) == 1}
        if strict:
            self._weigh_marks(own, pointed)
        usual = self.mark or (None if separator == ";" else ".")
        marks = {field: own.get(field) or self.marks.get(field) or usual for field in fitting}
        self.quick_marks = {field: mark for field, mark in marks.items() if (mark or ".") in plain[field]}
        self.quick = {field: cells.plain_number(field, mark) for field, mark in self.quick_marks.items()}

    def _weigh_marks(self, own: dict[str, str], pointed: list[str]) -> None:
        """Training's marks hold unless the file shows that it was written otherwise. `pointed` fields have no comma."""
        if any(self.marks.get(field, mark) != mark for field, mark in own.items()):
            self.marks = {}
        for field in pointed:
            if self.layout.converted:
                self.marks[field] = "."
            elif self.layout.separator == ",":  # where 1.234 is a program's number, whatever the training file was
                self.marks.pop(field, None)
        self.marks |= own

    def _read_csv(self, path: Path, fields: Sequence[str]) -> str:
        types = ", ".join(f"{field}: 'VARCHAR'" for field in fields)
        file, separator = cells.literal(path), cells.literal(self.layout.separator)
        source = f"""read_csv({file}, columns = {{{types}}}, delim = {separator},
            quote = '"', escape = '"', new_line = '\\n', header = false, auto_detect = false)"""
        return f"(FROM {source} WHERE c0 IS NOT NULL)" if len(fields) == 1 and not self._options.every_row else source

    def _place(self, line: int) -> str:
        """Where a line of the copy, counting from 1, stands in the user's files."""
        file, layout, before = next(each for each in reversed(self._files) if each[2] < line)
        return f"line {line - before + layout.header_line}" + (f" of {file}" if len(self._files) > 1 else "")

    def explain(self, message: str) -> str:
        """An error of DuckDB's, in the terms of the user's files."""
        if not (line := re.search(r"CSV Error on Line: (\d+)", message)):
            return message.splitlines()[0]
        place = self._place(int(line[1]))
        if counts := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", message):
            how = "fewer" if int(counts[2]) < int(counts[1]) else "more"
            return f"{place} has {how} cells than the header's {len(self.names)}"
        return f"{place} {UNCLOSED_QUOTE}, or is over 2 MB long"
