"""A decoded table, which comes from the worker's cache if it has been read before."""

import json
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import duckdb
import numpy as np

from paceline.formats.files.streams import DataError, naming
from paceline.formats.rules import Since
from paceline.formats.tables.columns import column_finder
from paceline.formats.tables.opening import connect, table_files
from paceline_trainers.data.cache import Alive, Decoded, Location, NumpyArray, mapped
from paceline_trainers.data.tables.categories import as_written, classes_by_case
from paceline_trainers.data.tables.column_types import Column
from paceline_trainers.data.tables.decoding import Contents, TableDecoder
from paceline_trainers.data.tables.options import TableOptions
from paceline_trainers.data.tables.sources import TableSource
from paceline_trainers.data.text.ngrams import Ngrams

FRUGAL: dict[str, int | str] = {"memory_limit": "256MB", "threads": 1}
_ONLY_GAPS = ("", "?", "#N/A", "<NA>", "NaN", "nan", "NaT")
"""Programs write these for a missing value, and no one names a class so."""


def row_of_table(index: int) -> str:
    return f"row {index + 1}"


@dataclass(frozen=True)
class Table:
    file: str
    columns: dict[str, Column]
    values: NumpyArray  # (rows, columns)
    options: TableOptions
    marks: dict[str, str]
    folder: Path
    place: Callable[[int], str] = row_of_table
    """How the user would find one of its rows."""

    @cached_property
    def positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.columns)}

    def usable(self, name: str) -> tuple[int, Column]:
        """A column and its position, or the error that keeps it from being used."""
        if (column := self.columns[name]).problem:
            raise DataError(f'{self.file}: the column "{name}" {column.problem}')
        return self.positions[name], column

    def words(self, name: str) -> tuple[NumpyArray, list[str]]:
        """Of a column that was read verbatim: each row's place among the distinct cells, and those as written."""
        stem = f"c{self.positions[name]}"
        return np.load(self.folder / f"{stem}-codes.npy"), json.loads((self.folder / f"{stem}-words.json").read_text())

    def ngrams(self, name: str) -> Ngrams:
        """Of a column that was read as text. The matrix holds each row's place among them."""
        return Ngrams.load(self.folder / f"c{self.positions[name]}")

    def target(self, name: str, partial: bool, numbers: bool = False) -> Decoded:
        """If it is `partial`, a gap is NaN or an empty word. If not, the rows with gaps are left out.

        If it is known to hold `numbers`, and not classes, it does not matter how they are written.
        """
        position, column = self.usable(name)
        if column.kind in ("date", "text"):
            what = "dates" if column.kind == "date" else "text that hardly ever repeats"
            raise DataError(
                f"{self.origin(name)} is the target, and holds {what}. For classes, list it in data.categories; "
                "for several labels in a cell, set data.label_separator"
            )
        values, written = np.array(self.values[:, position]), None
        gaps = np.isnan(values)
        if column.kind == "category":
            values = np.array([*column.labels, ""])[np.where(gaps, -1, values).astype(int)]
            if self.options.strict and not partial:
                self._check_gaps(name, gaps)
            if apart := self.kept_apart(name):
                codes, words = self.words(name)
                values = np.where(np.isin(words, list(apart))[codes], np.array(words)[codes], values)
        elif self.options.rules >= Since.LITERAL_CODES and not numbers:
            written = as_written(values, *self.words(name), numeric=not column.notation)
        whole = Decoded(values, self.origin(name), written=written, place=self.place)
        return whole if partial else whole.only(~gaps)

    def kept_apart(self, name: str) -> set[str]:
        """Of the spellings that the target's column merged with another, those that are classes of their own."""
        if not (self.options.strict and (respelled := self.columns[name].respelled)):
            return set()
        codes, words = self.words(name)
        return classes_by_case(dict(zip(words, np.bincount(codes).tolist(), strict=True))) & set(respelled)

    def _check_gaps(self, name: str, gaps: NumpyArray) -> None:
        """Among classes, NA may be North America. In one row alone it is a gap, as it could not be learned."""
        if not gaps.any() or name in map(column_finder(self.columns), self.options.categories):
            return
        (codes, words), missing = self.words(name), {each.lower() for each in self.options.missing}
        for at in np.flatnonzero((counts := np.bincount(codes[gaps])) > 1):
            if (word := words[at]) not in _ONLY_GAPS and word.lower() not in missing:
                raise DataError(
                    f'{self.origin(name)} is the target, and its "{word}" in {counts[at]:,} rows, from '
                    f"{self.place(int((codes == at).argmax()))} on, may be a class or a missing value. For a class, "
                    f'list the column in data.categories; to leave those rows out, list "{word}" in data.missing'
                )

    def origin(self, name: str) -> str:
        return f'{self.file} (column "{name}")'


class Readers:
    """Databases that are kept between small tables, since opening one takes longer than reading such a table."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._idle = folder, list[duckdb.DuckDBPyConnection]()

    @contextmanager
    def borrowed(self) -> Iterator[duckdb.DuckDBPyConnection]:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = connect(
                self._folder / f"reader-{uuid.uuid4().hex}", threads=1, enable_external_file_cache=False
            )
        yield connection
        # Footers are read under names that recur, so a database that remembers any is not used again.
        if not connection.execute("SELECT current_setting('parquet_metadata_cache')").fetchall()[0][0]:
            self._idle.append(connection)


def read_table(
    location: Location,
    options: TableOptions,
    alive: Alive = lambda: None,
    only: str = "",
    readers: Readers | None = None,
) -> Table:
    """The table that a dataset's files hold, or else the one in its file `only`."""
    file = only or (next(iter(location.files)) if len(location.files) == 1 and not location.place else location.name)
    place = location.place or row_of_table
    # The rows of a streamed dataset's part must keep their numbers.
    asked = options.model_copy(update={"every_row": True}) if location.place else options

    def decode(folder: Path) -> None:
        with (
            tempfile.TemporaryDirectory(dir=folder) as scratch,
            location.tree(location.is_archive(), alive) as tree,
            readers.borrowed()
            if readers
            else connect(Path(scratch), **(FRUGAL if location.frugal else {})) as connection,
            naming(file),
        ):
            source = TableSource(Path(scratch), location.limits, asked, alive)
            source.copy(
                {name: tree[name] for name in ([only] if only else _files(list(tree)))}, connection if readers else None
            )
            TableDecoder(connection, source, location.limits, asked, alive, place).write(file, Path(scratch), folder)

    folder = location.decoded(["table", only, sorted(location.files)[1:], options.model_dump()], decode)
    contents = Contents.model_validate_json((folder / "contents.json").read_bytes())
    columns = {column.name: column for column in contents.columns}
    return Table(file, columns, mapped(folder / "values.npy"), options, contents.marks, folder, place)


def _files(names: list[str]) -> list[str]:
    return table_files(names) if len(names) > 1 else names
