"""Decodes a table into one matrix: numbers, dates as seconds, categories as positions, and NaN for gaps."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import duckdb
import numpy as np
from pydantic import BaseModel

from paceline.formats.limits import Limits
from paceline.formats.roles import TARGET_NAMES
from paceline.formats.tables.columns import column_finder
from paceline_trainers.data.cache import BLOCK_VALUES, Alive, NumpyArray, mapped, npy_writer
from paceline_trainers.data.tables import cells, dates, quantities
from paceline_trainers.data.tables.column_formats import Writing
from paceline_trainers.data.tables.column_types import Column, Conventions, TextColumn, distinct_words
from paceline_trainers.data.tables.options import TableOptions
from paceline_trainers.data.tables.sources import TableSource
from paceline_trainers.data.text.ngrams import write_ngrams


class Contents(BaseModel):
    """What there is to know about a decoded table beside its matrix."""

    columns: list[Column]
    marks: dict[str, str]
    """The decimal mark by the separator, if the table showed one."""


class TableDecoder:
    """A sample picks out the columns of plain numbers, which are read at speed. The rest get a closer look."""

    def __init__(
        self,
        connection: duckdb.DuckDBPyConnection,
        source: TableSource,
        limits: Limits,
        options: TableOptions,
        alive: Alive,
        place: Callable[[int], str],
    ) -> None:
        self._connection, self._source, self._limits, self._options = connection, source, limits, options
        self._alive, self._place = alive, place
        unnamed, self._find = set(source.layout.unnamed), column_finder(source.names.values())
        self._columns = {field: Column(name=name, unnamed=name in unnamed) for field, name in source.names.items()}
        self._fields = {name: field for field, name in source.names.items()}
        self._kinds, self._hints = (
            {self._find(name): value for name, value in each.items()} for each in (options.kinds, options.hints)
        )
        self._trained = {self._find(name): each for name, each in options.writings.items()}
        self._text, self._literal = self._among(options.text), self._among(options.literal)
        usual = (name for name in self._fields if name.lower() in TARGET_NAMES)
        self._verbatim = self._among([*options.verbatim, *usual, *(options.text if options.whole_text else [])])
        self._dated = set(filter(self._is_dated, self._columns)) if options.strict else set()
        self._missing = cells.numbers_among(options.missing)
        self._lists: list[tuple[Column, Path]] = []

    def _among(self, names: Iterable[str]) -> set[str]:
        return {self._fields[name] for name in filter(None, map(self._find, names))}

    def _is_dated(self, field: str) -> bool:
        name = self._columns[field].name
        if self._options.known:
            return self._kinds.get(name) == "date"
        return field not in self._verbatim and dates.names_dates(name)  # a target cannot be a date

    def write(self, file: str, scratch: Path, folder: Path) -> None:
        source, paths = self._source, list[Path]()
        self._file, self._scratch, self._folder = file, scratch, folder
        try:
            source.open(self._connection)
            marked = self._among(source.marked) - self._among(self._options.kinds)
            self._categories = (self._among(self._options.categories) | marked) - self._text
            slow = self._categories | self._text | self._dated
            quick = {field: sql for field, sql in source.quick.items() if field not in slow}
            for fields, rows in source.strips:
                held = self._load(fields, rows, {field: quick[field] for field in fields if field in quick})
                for field in self._verbatim.intersection(fields):
                    self._keep_words(field, f"written_{field}" if field in held else field)
                read = {field: self._look_closer(field) for field in fields if field not in held}
                for field in fields:
                    if self._options.strict and self._columns[field].kind == "number":
                        self._note_writing(field, read.get(field))
                self._write_strip(fields, read, path := scratch / f"values-{len(paths)}.npy")
                paths.append(path)
        except duckdb.Error as error:
            raise ValueError(source.explain(str(error))) from None
        for field in source.durations:
            self._columns[field].notation = "duration"
        columns = [*self._columns.values()]
        columns += [Column(name=name, within=column.name) for column, _ in self._lists for name in column.members]
        if len({column.name for column in columns}) < len(columns):
            raise ValueError("a column has the name of a place in another column's lists; rename it")
        self._join([*paths, *(path for _, path in self._lists)], folder / "values.npy", len(columns))
        marks = {source.layout.separator: source.mark} if source.mark and not source.layout.parquet else {}
        (folder / "contents.json").write_text(Contents(columns=columns, marks=marks).model_dump_json(), "utf-8")

    def _note_writing(self, field: str, values: NumpyArray | None) -> None:
        """Record a column's decimal mark, and hold its sign against training's. `values` are None if it was quick."""
        column, source = self._columns[field], self._source
        slow_mark = column.hint or source.marks.get(field) or source.mark
        column.writing.mark = source.quick_marks.get(field) if values is None else slow_mark
        if not (trained := self._trained.get(column.name)) or (sign := column.writing.sign) == trained.sign:
            return
        # A bare number is in training's currency, but 5 may be 5% or 500%.
        if sign or (trained.sign == "%" and self._has_amounts(field, values)):
            theirs, ours = map(quantities.describe, (sign, trained.sign))
            advice = "Write it as the training file does"
            column.problem = column.problem or f"holds {theirs}; in training, {ours}. {advice}"

    def _has_amounts(self, field: str, values: NumpyArray | None) -> bool:
        if values is None:
            values = np.asarray(self._connection.execute(f"SELECT {field} FROM cells").fetchnumpy()[field])
        return bool((~np.isnan(values) & ~np.isin(values, [0, *self._missing])).any())

    def _load(self, fields: Sequence[str], source: str, quick: dict[str, str]) -> dict[str, str]:
        """Fill the table `cells`, and return the columns that the quick reading held for."""
        written = {field: cells.trimmed(f"CAST(source.{field} AS VARCHAR)") for field in fields}
        readings = [f"{quick.get(field) or written[field]} AS {field}" for field in fields]
        readings += [f"{written[field]} AS written_{field}" for field in quick if field in self._verbatim]
        self._connection.execute(f"CREATE OR REPLACE TABLE cells AS SELECT {', '.join(readings)} FROM {source} source")
        if not self._rows():
            raise ValueError("it has a header, and no rows")
        self._alive()
        checks = ", ".join(["0", *(f"bool_or(isinf({field}))" for field in quick)])
        _, *failed = self._connection.execute(f"SELECT {checks} FROM cells LIMIT 1").fetchone() or (0,)
        held = {field: sql for (field, sql), bad in zip(quick.items(), failed, strict=True) if not bad}
        return self._load(fields, source, held) if len(held) < len(quick) else held

    def _rows(self) -> int:
        ((rows,),) = self._connection.execute("SELECT count(*) FROM cells").fetchall()
        return int(rows)

    def _keep_words(self, field: str, written: str) -> None:
        codes = distinct_words(self._connection, written)
        words = self._connection.execute("SELECT word FROM words").fetchnumpy()["word"]
        np.save(self._folder / f"{field}-codes.npy", codes)
        (self._folder / f"{field}-words.json").write_text(json.dumps(words.tolist()))

    def _look_closer(self, field: str) -> NumpyArray:
        self._alive()
        column, options = self._columns[field], self._options
        text = TextColumn(self._connection, field, column, options, self._place)
        if field in self._text:
            column.kind = "ngrams"
            if not options.whole_text:
                write_ngrams(text.filled_words(), self._folder / field, self._alive)
            return text.codes.astype(np.float64)
        if not options.every_row and text.ends_with_a_total():
            raise ValueError("its last row is a total, and not a row of data; remove it")
        if field in self._categories:
            return text.as_categories(literal=field in self._literal)
        room = self._limits.max_columns - len(self._columns) - sum(len(each.members) for each, _ in self._lists)
        if (lists := text.as_lists(room)) is not None:
            self._lists.append((column, path := self._scratch / f"{field}-lists.npy"))
            with npy_writer(path, (len(text.codes), lists.shape[1]), np.float64, self._file) as out:
                for start in range(0, len(text.codes), step := max(1, BLOCK_VALUES // lists.shape[1])):
                    out.write(lists[text.codes[start : start + step]].tobytes())
            return np.full(len(text.codes), np.nan)
        order, semicolons = self._hints.get(column.name, options.date_order), self._source.layout.separator == ";"
        mark, trained = self._source.marks.get(field) or self._source.mark, self._trained.get(column.name, Writing())
        expected = self._kinds.get(column.name)
        return text.read(Conventions(mark, semicolons, order, expected, trained, field in self._dated))

    def _write_strip(self, fields: Sequence[str], read: dict[str, NumpyArray], path: Path) -> None:
        """The columns that are not among those `read` are numbers in the table `cells`."""
        rows, step = self._rows(), max(1, BLOCK_VALUES // len(fields))
        quick = ", ".join(field for field in fields if field not in read)
        numbers = np.array([self._columns[field].kind == "number" for field in fields])
        with npy_writer(path, (rows, len(fields)), np.float64, self._file) as out:
            for start in range(0, rows, step):
                block = {field: values[start : start + step] for field, values in read.items()}
                if quick:
                    query = f"SELECT {quick} FROM cells WHERE rowid >= {start} AND rowid < {start + step}"
                    block |= self._connection.execute(query).fetchnumpy()
                values = np.column_stack([block[field] for field in fields])
                if self._missing:
                    values[np.isin(values, self._missing) & numbers] = np.nan
                out.write(values.tobytes())
                self._alive()

    def _join(self, paths: list[Path], target: Path, width: int) -> None:
        if len(paths) == 1:
            paths[0].rename(target)
            return
        strips, step = list(map(mapped, paths)), max(1, BLOCK_VALUES // width)
        with npy_writer(target, (rows := len(strips[0]), width), np.float64, self._file) as out:
            for start in range(0, rows, step):
                out.write(np.hstack([strip[start : start + step] for strip in strips]).tobytes())
                self._alive()
