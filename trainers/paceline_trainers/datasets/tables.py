"""Decodes a table into one matrix: numbers, dates as seconds, categories as positions, and NaN for gaps."""

import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import duckdb
import numpy as np
from pydantic import BaseModel, TypeAdapter, ValidationError

from paceline.formats.columns import column_finder
from paceline.formats.streams import DataError
from paceline.formats.tables import CATEGORIES_KEY, Layout, connect, open_table, pump
from paceline_trainers.datasets import cells
from paceline_trainers.datasets.cache import BLOCK_VALUES, Alive, Decoded, Location, NumpyArray, mapped, npy_writer
from paceline_trainers.datasets.kinds import Column, Conventions, TextColumn
from paceline_trainers.datasets.strips import UNCLOSED_QUOTE, cut_text, strips_of

SAMPLE_ROWS = 500
_COLUMNS = TypeAdapter(list[Column])
_NAMES = TypeAdapter(list[str])
_NUMERIC_TYPES = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL.*")

_Opened = tuple[list[str], dict[str, str], list[str]]
"""A source for each strip, the quick readings by field, and the columns that the file itself marks as categories."""


class TableOptions(BaseModel):
    categories: list[str] = []
    decimal: str | None = None
    date_order: str | None = None


@dataclass(frozen=True)
class Table:
    file: str
    columns: dict[str, Column]
    values: NumpyArray  # (rows, columns)

    @cached_property
    def positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.columns)}

    def usable(self, name: str) -> tuple[int, Column]:
        """A column and its position, or the error that keeps it from being used."""
        if (column := self.columns[name]).problem:
            raise DataError(f'{self.file}: the column "{name}" {column.problem}')
        return self.positions[name], column

    def target(self, name: str, partial: bool) -> Decoded:
        """If it is `partial`, a gap is NaN or an empty word."""
        position, column = self.usable(name)
        origin, values = f'{self.file} (column "{name}")', np.array(self.values[:, position])
        if (gaps := np.isnan(values)).any() and not partial:
            raise DataError(
                f"{origin} is the target, and has {gaps.sum():,} gaps; the first is in row {gaps.argmax() + 1}"
            )
        if column.kind in ("date", "text"):
            what = "dates" if column.kind == "date" else "text that hardly ever repeats"
            raise DataError(f"{origin} is the target, and holds {what}. For classes, list it in data.categories")
        if column.kind == "category":
            values = np.array([*column.labels, ""])[np.where(gaps, -1, values).astype(int)]
        return Decoded(values, origin)


def read_table(location: Location, options: TableOptions, alive: Alive = lambda: None) -> Table:
    (file,) = location.files

    def decode(folder: Path) -> None:
        with (
            tempfile.TemporaryDirectory(dir=folder) as scratch,
            location.open(file) as stream,
            open_table(file, stream, Path(scratch), location.limits) as layout,
            connect(Path(scratch)) as connection,
        ):
            _Decoder(connection, layout, location, options, alive).write(file, Path(scratch), folder)

    folder = location.decoded(["table", options.model_dump()], decode)
    columns = _COLUMNS.validate_json((folder / "columns.json").read_bytes())
    return Table(file, {column.name: column for column in columns}, mapped(folder / "values.npy"))


class _Decoder:
    """A sample picks out the columns of plain numbers, which are read at speed. The rest get a closer look."""

    def __init__(
        self,
        connection: duckdb.DuckDBPyConnection,
        layout: Layout,
        location: Location,
        options: TableOptions,
        alive: Alive,
    ) -> None:
        self._connection = connection
        self._layout = layout
        self._limits = location.limits
        self._options = options
        self._alive = alive
        unnamed = set(layout.unnamed)
        self._columns = {f"c{n}": Column(name=name, unnamed=name in unnamed) for n, name in enumerate(layout.columns)}
        self._strips = strips_of(list(self._columns))
        self._mark = options.decimal

    def write(self, file: str, scratch: Path, folder: Path) -> None:
        try:
            sources, quick, marked = self._open_parquet() if self._layout.parquet else self._open_text(scratch)
            asked = set(map(column_finder(self._layout.columns), [*self._options.categories, *marked]))
            categories = {field for field, column in self._columns.items() if column.name in asked}
            paths = [scratch / f"values-{number}.npy" for number in range(len(sources))]
            for fields, source, path in zip(self._strips, sources, paths, strict=True):
                held = self._load(fields, source, {f: quick[f] for f in fields if f in quick and f not in categories})
                read = {field: self._look_closer(field, field in categories) for field in fields if field not in held}
                self._write_strip(fields, read, path, file)
        except duckdb.Error as error:
            raise ValueError(self._explain(str(error))) from None
        self._join(paths, folder / "values.npy", file)
        (folder / "columns.json").write_bytes(_COLUMNS.dump_json(list(self._columns.values())))

    def _write_strip(self, fields: Sequence[str], read: dict[str, NumpyArray], path: Path, file: str) -> None:
        """The columns that are not among those `read` are numbers in the table `cells`."""
        rows, step = self._rows(), max(1, BLOCK_VALUES // len(fields))
        quick = ", ".join(field for field in fields if field not in read)
        with npy_writer(path, (rows, len(fields)), np.float64, file) as out:
            for start in range(0, rows, step):
                block = {field: values[start : start + step] for field, values in read.items()}
                if quick:
                    query = f"SELECT {quick} FROM cells WHERE rowid >= {start} AND rowid < {start + step}"
                    block |= self._connection.execute(query).fetchnumpy()
                out.write(np.column_stack([block[field] for field in fields]).tobytes())
                self._alive()

    def _join(self, paths: list[Path], target: Path, file: str) -> None:
        if len(paths) == 1:
            paths[0].rename(target)
            return
        strips, step = list(map(mapped, paths)), max(1, BLOCK_VALUES // len(self._columns))
        with npy_writer(target, (rows := len(strips[0]), len(self._columns)), np.float64, file) as out:
            for start in range(0, rows, step):
                out.write(np.hstack([strip[start : start + step] for strip in strips]).tobytes())
                self._alive()

    def _rows(self) -> int:
        ((rows,),) = self._connection.execute("SELECT count(*) FROM cells").fetchall()
        return int(rows)

    def _open_parquet(self) -> _Opened:
        path = _quoted(self._layout.parquet)
        self._connection.execute("SET parquet_metadata_cache = true")
        found = self._connection.execute(f"DESCRIBE FROM read_parquet({path})").fetchall()
        names, types = ({field: row[at] for field, row in zip(self._columns, found, strict=True)} for at in (0, 1))
        picks = (", ".join(f"{_identifier(names[field])} AS {field}" for field in strip) for strip in self._strips)
        numeric = (field for field, name in types.items() if _NUMERIC_TYPES.fullmatch(name))
        quick = {field: f"coalesce(CAST({field} AS DOUBLE), CAST('nan' AS DOUBLE))" for field in numeric}
        marked: list[str] = []
        metadata = f"SELECT value FROM parquet_kv_metadata({path}) WHERE key = '{CATEGORIES_KEY}'"
        for (value,) in self._connection.execute(metadata).fetchall():
            with suppress(ValidationError):
                marked = _NAMES.validate_json(value)
        return [f"(SELECT {pick} FROM read_parquet({path}))" for pick in picks], quick, marked

    def _open_text(self, scratch: Path) -> _Opened:
        layout = self._layout
        with (whole := scratch / "rows.csv").open("wb") as copy:
            pump(self._next_lines, copy.write, self._limits)
        paths = cut_text(whole, layout.separator, list(map(len, self._strips)), layout.header_line)
        sources = list(map(self._read_csv, paths, self._strips))
        # Only the verdicts are kept, as the samples of all the strips would be large.
        fitting, plain = {}, {}
        for fields, source in zip(self._strips, sources, strict=True):
            self._alive()
            rows = self._connection.execute(f"FROM {source} LIMIT {SAMPLE_ROWS}").fetchall()
            for field, column in zip(fields, zip(*rows, strict=True), strict=False):
                sample = {text for cell in column if (text := (cell or "").strip()).lower() not in cells.NUMBER_GAPS}
                fitting[field], plain[field] = cells.marks_that_fit(sample), cells.plain_marks(sample)
        shown = {mark for marks in fitting.values() if len(marks) == 1 for mark in marks}
        self._mark = next(iter(shown)) if len(shown) == 1 else self._mark
        usual = self._mark or (None if layout.separator == ";" else ".")
        marks = {field: next(iter(fit)) if len(fit) == 1 else usual for field, fit in fitting.items()}
        quick = {
            field: cells.plain_number(field, mark) for field, mark in marks.items() if (mark or ".") in plain[field]
        }
        return sources, quick, []

    def _read_csv(self, path: Path, fields: Sequence[str]) -> str:
        types = ", ".join(f"{field}: 'VARCHAR'" for field in fields)
        source = f"""read_csv({_quoted(path)}, columns = {{{types}}}, delim = {_quoted(self._layout.separator)},
            quote = '"', escape = '"', new_line = '\\n', header = false, auto_detect = false)"""
        return f"(FROM {source} WHERE c0 IS NOT NULL)" if len(fields) == 1 else source

    def _next_lines(self, size: int) -> bytes:
        """Whole lines in UTF-8. One of nothing but separators is left empty, so that lines keep their numbers."""
        self._alive()
        assert self._layout.rows
        text = self._layout.rows.read(size) + self._layout.rows.readline(size)
        return re.sub(rf'\n(?:[ \t{re.escape(self._layout.separator)}\x1a]|"")+(?=\n|\Z)', "\n", "\n" + text)[
            1:
        ].encode()

    def _load(self, fields: Sequence[str], source: str, quick: dict[str, str]) -> dict[str, str]:
        """Fill the table `cells`, and return the columns that the quick reading held for."""
        readings = (f"{quick.get(f) or cells.trimmed(f'CAST({f} AS VARCHAR)')} AS {f}" for f in fields)
        self._connection.execute(f"CREATE OR REPLACE TABLE cells AS SELECT {', '.join(readings)} FROM {source}")
        if not self._rows():
            raise ValueError("it has a header, and no rows")
        self._alive()
        checks = ", ".join(["0", *(f"bool_or(isinf({field}))" for field in quick)])
        _, *failed = self._connection.execute(f"SELECT {checks} FROM cells LIMIT 1").fetchone() or (0,)
        held = {field: sql for (field, sql), bad in zip(quick.items(), failed, strict=True) if not bad}
        return self._load(fields, source, held) if len(held) < len(quick) else held

    def _look_closer(self, field: str, as_category: bool) -> NumpyArray:
        self._alive()
        text = TextColumn(self._connection, field, self._columns[field])
        if text.ends_with_a_total():
            raise ValueError("its last row is a total, and not a row of data; remove it")
        conventions = Conventions(self._mark, self._layout.separator == ";", self._options.date_order)
        return text.read(conventions, as_category)

    def _explain(self, message: str) -> str:
        if not (line := re.search(r"CSV Error on Line: (\d+)", message)):
            return message.splitlines()[0]
        place = f"line {int(line[1]) + self._layout.header_line}"
        if counts := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", message):
            how = "fewer" if int(counts[2]) < int(counts[1]) else "more"
            return f"{place} has {how} cells than the header's {len(self._columns)}"
        return f"{place} {UNCLOSED_QUOTE}, or is over 2 MB long"


def _identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _quoted(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"
