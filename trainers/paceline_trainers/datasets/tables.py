"""Decodes a table into one matrix: numbers, dates as seconds, categories as positions, and NaN for gaps."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import duckdb
import numpy as np
from pydantic import BaseModel, TypeAdapter

from paceline.formats.roles import find_column
from paceline.formats.streams import DataError
from paceline.formats.tables import Layout, connect, open_table, pump
from paceline_trainers.datasets import cells
from paceline_trainers.datasets.cache import BLOCK_VALUES, Alive, Decoded, Location, NumpyArray, mapped, npy_writer
from paceline_trainers.datasets.kinds import Column, Conventions, TextColumn

SAMPLE_ROWS = 500
_COLUMNS = TypeAdapter(list[Column])
_NUMERIC_TYPES = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL.*")


class TableOptions(BaseModel):
    categories: list[str] = []
    decimal: str | None = None
    date_order: str | None = None


@dataclass(frozen=True)
class Table:
    file: str
    columns: dict[str, Column]
    values: NumpyArray  # (rows, columns)

    def usable(self, name: str) -> tuple[int, Column]:
        """A column and its position, or the error that keeps it from being used."""
        if (column := self.columns[name]).problem:
            raise DataError(f'{self.file}: the column "{name}" {column.problem}')
        return list(self.columns).index(name), column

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
        self._columns = {
            f"c{n}": Column(name=name, unnamed=name in layout.unnamed) for n, name in enumerate(layout.columns)
        }
        asked = {find_column(layout.columns, name) for name in options.categories}
        self._categories = {field for field, column in self._columns.items() if column.name in asked}
        self._mark = options.decimal

    def write(self, file: str, scratch: Path, folder: Path) -> None:
        try:
            source, quick = self._open_parquet() if self._layout.parquet else self._open_text(scratch)
            quick = self._load(source, {field: sql for field, sql in quick.items() if field not in self._categories})
        except duckdb.Error as error:
            raise ValueError(self._explain(str(error))) from None
        ((rows,),) = self._connection.execute("SELECT count(*) FROM cells").fetchall()
        if not rows:
            raise ValueError("it has a header, and no rows")
        read = {field: self._look_closer(field) for field in self._columns if field not in quick}

        step = max(1, BLOCK_VALUES // len(self._columns))
        with npy_writer(folder / "values.npy", (rows, len(self._columns)), np.float64, file) as out:
            for start in range(0, rows, step):
                block = {field: values[start : start + step] for field, values in read.items()}
                if quick:
                    query = f"SELECT {', '.join(quick)} FROM cells WHERE rowid >= {start} AND rowid < {start + step}"
                    block |= self._connection.execute(query).fetchnumpy()
                out.write(np.column_stack([block[field] for field in self._columns]).tobytes())
                self._alive()
        (folder / "columns.json").write_bytes(_COLUMNS.dump_json(list(self._columns.values())))

    def _open_parquet(self) -> tuple[str, dict[str, str]]:
        source = f"read_parquet({_quoted(self._layout.parquet)}) AS file({', '.join(self._columns)})"
        types = {row[0]: row[1] for row in self._connection.execute(f"DESCRIBE FROM {source}").fetchall()}
        numeric = (field for field, name in types.items() if _NUMERIC_TYPES.fullmatch(name))
        return source, {field: f"coalesce(CAST({field} AS DOUBLE), CAST('nan' AS DOUBLE))" for field in numeric}

    def _open_text(self, scratch: Path) -> tuple[str, dict[str, str]]:
        layout = self._layout
        with (path := scratch / "rows.csv").open("wb") as copy:
            pump(self._next_lines, copy.write, self._limits)
        types = ", ".join(f"{field}: 'VARCHAR'" for field in self._columns)
        source = f"""read_csv({_quoted(path)}, columns = {{{types}}}, delim = {_quoted(layout.separator)},
            quote = '"', escape = '"', new_line = '\\n', header = false, auto_detect = false)"""
        if len(self._columns) == 1:
            source = f"(FROM {source} WHERE c0 IS NOT NULL)"
        rows = self._connection.execute(f"FROM {source} LIMIT {SAMPLE_ROWS}").fetchall()
        samples = {
            field: {text for cell in column if (text := (cell or "").strip()).lower() not in cells.NUMBER_GAPS}
            for field, column in zip(self._columns, zip(*rows, strict=True), strict=False)
        }
        fitting = {field: cells.marks_that_fit(sample) for field, sample in samples.items()}
        shown = {mark for marks in fitting.values() if len(marks) == 1 for mark in marks}
        self._mark = next(iter(shown)) if len(shown) == 1 else self._mark
        usual = self._mark or (None if layout.separator == ";" else ".")
        quick = {}
        for field, sample in samples.items():
            mark = next(iter(fitting[field])) if len(fitting[field]) == 1 else usual
            plain = all(map(re.compile(cells.PLAIN[mark or "."]).fullmatch, sample))
            if plain and not all(map(re.compile(cells.COMPACT_DATE).fullmatch, sample)):
                quick[field] = cells.plain_number(field, mark)
        return source, quick

    def _next_lines(self, size: int) -> bytes:
        """Whole lines in UTF-8. One of nothing but separators is left empty, so that lines keep their numbers."""
        self._alive()
        assert self._layout.rows
        text = self._layout.rows.read(size) + self._layout.rows.readline(size)
        return re.sub(rf'\n(?:[ \t{re.escape(self._layout.separator)}\x1a]|"")+(?=\n|\Z)', "\n", "\n" + text)[
            1:
        ].encode()

    def _load(self, source: str, quick: dict[str, str]) -> dict[str, str]:
        """Fill the table `cells`, and return the columns that the quick reading held for."""
        fields = (f"{quick.get(f) or cells.trimmed(f'CAST({f} AS VARCHAR)')} AS {f}" for f in self._columns)
        self._connection.execute(f"CREATE OR REPLACE TABLE cells AS SELECT {', '.join(fields)} FROM {source}")
        self._alive()
        checks = ", ".join(["0", *(f"bool_or(isinf({field}))" for field in quick)])
        _, *failed = self._connection.execute(f"SELECT {checks} FROM cells LIMIT 1").fetchone() or (0,)
        held = {field: sql for (field, sql), bad in zip(quick.items(), failed, strict=True) if not bad}
        return self._load(source, held) if len(held) < len(quick) else held

    def _look_closer(self, field: str) -> NumpyArray:
        self._alive()
        text = TextColumn(self._connection, field, self._columns[field])
        if text.ends_with_a_total():
            raise ValueError("its last row is a total, and not a row of data; remove it")
        conventions = Conventions(self._mark, self._layout.separator == ";", self._options.date_order)
        return text.read(conventions, as_category=field in self._categories)

    def _explain(self, message: str) -> str:
        if not (line := re.search(r"CSV Error on Line: (\d+)", message)):
            return message.splitlines()[0]
        place = f"line {int(line[1]) + self._layout.header_line}"
        if counts := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", message):
            how = "fewer" if int(counts[2]) < int(counts[1]) else "more"
            return f"{place} has {how} cells than the header's {counts[1]}"
        return f"{place} has a quote that is not closed, or text after a closing quote, or is over 2 MB long"


def _quoted(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"
