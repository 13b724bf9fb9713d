"""Decides whether a column of text holds numbers, dates or categories, and says so where that is in doubt."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal
from zlib import crc32

import duckdb
import numpy as np
from pydantic import BaseModel

from paceline.formats.rules import Since
from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.tables import cells, dates, quantities
from paceline_trainers.data.tables.categories import code
from paceline_trainers.data.tables.column_formats import Writing
from paceline_trainers.data.tables.options import TableOptions

Kind = Literal["number", "date", "category", "text", "ngrams", "list", "empty"]
"""`text` hardly ever repeats, and cannot be used. `ngrams` is text whose words are read."""

PROBE = 200
"""Distinct values that a reading is tried on, before it is tried on all."""
STRAY_WORDS = 20
"""A column of numbers with no more kinds of other text than this has mistakes in it. With more, it is text."""
FEW_MEASURES = 10
"""So few distinct values with a unit, as in "4G" and "5G", are categories."""
PROSE_WORDS = 4
"""The words in an average cell of prose."""

_MIXED = "is in more than one unit"
_ONE_UNIT = "Write its numbers in one, or list the column in data.ignore or data.categories"


class Column(BaseModel):
    name: str
    kind: Kind = "number"
    unnamed: bool = False
    labels: list[str] = []
    """Of a category. A row holds the label's position here."""
    respelled: dict[str, str] = {}
    problem: str | None = None
    """Why the column cannot be used. It is an error only for a job that uses it."""
    hint: str | None = None
    """The decimal mark or the order of dates that it was read with."""
    notation: str | None = None
    """Of numbers that are written as a clock, as a duration or with this unit."""
    looks_like: Literal["prose", "measures"] | None = None
    """Of categories or text. `measures` are numbers in more than one unit."""
    members: list[str] = []
    """Of a list, the columns that hold its places."""
    within: str | None = None
    """The list of which this is one place."""
    writing: Writing = Writing()


@dataclass(frozen=True)
class Conventions:
    """What the spec, the training file or the other columns show of how a column was written."""

    mark: str | None
    semicolons: bool
    date_order: str | None
    expected: str | None
    """How training read it: as a number, a date, a clock or a duration."""
    trained: Writing
    dated: bool
    """Whether its name, or training, says that it holds dates even if they are written as numbers."""


def distinct_words(connection: duckdb.DuckDBPyConnection, field: str) -> NumpyArray:
    """Fill the table `words` from a column of the table `cells`, and give each row's place in it."""
    connection.execute(
        f"""CREATE OR REPLACE TABLE words AS
        SELECT {field} AS word, count(*) AS rows, min(rowid) AS first FROM cells GROUP BY ALL ORDER BY first"""
    )
    join = f"SELECT words.rowid AS code FROM cells JOIN words ON word = {field} ORDER BY cells.rowid"
    return np.asarray(connection.execute(join).fetchnumpy()["code"])


class TextColumn:
    """One column of the table `cells`, read through its distinct values. What it finds is written into `column`."""

    def __init__(
        self,
        connection: duckdb.DuckDBPyConnection,
        field: str,
        column: Column,
        options: TableOptions,
        place: Callable[[int], str],
    ) -> None:
        self._connection, self._column, missing = connection, column, options.missing
        self._rules, self._strict, self._place_of_row = options.rules, options.strict, place
        self.codes = distinct_words(connection, field)
        found = connection.execute(f"SELECT *, {cells.is_gap('word')} AS gap FROM words").fetchnumpy()
        self._words, self._rows, self._first = (np.asarray(found[name]) for name in ("word", "rows", "first"))
        self._missing = {"", *(code(word).lower() for word in missing)}
        self._filled = ~np.asarray(found["gap"]) & ~(self._among(self._missing) if missing else np.False_)
        filled = self._words[self._filled]
        self._probe: list[str] = filled[:: max(1, len(filled) // PROBE)].tolist()

    def _among(self, gaps: Collection[str]) -> NumpyArray:
        words = map(code, self._words) if len(self._missing) > 1 else self._words
        return np.array([word.lower() in gaps for word in words])

    def ends_with_a_total(self) -> bool:
        last = self.codes[-1]
        return self._rows[last] == 1 and bool(re.fullmatch(r"(?i)((grand )?totals?|sum|average):?", self._words[last]))

    def filled_words(self) -> list[str]:
        """The distinct cells, with each gap empty."""
        return list(np.where(self._filled, self._words, ""))

    def as_categories(self, literal: bool) -> NumpyArray:
        """Each row's position among the labels, with NaN for gaps."""
        return np.asarray(self._categories(as_asked=True, literal=literal)[self.codes])

    def as_lists(self, room: int) -> NumpyArray | None:
        """If each cell is a list of numbers: for each distinct one a row, which NaN fills up to the longest."""
        if self._rules < Since.NOTATIONS or not self._probe or None in map(quantities.numbers_in, self._probe):
            return None
        lists = []
        for word in self.filled_words():
            if (numbers := quantities.numbers_in(word or "[]")) is None:
                return None
            lists.append(np.array(numbers))
        if not (width := max(map(len, lists))):
            return None
        if width > room:
            advice = "raise PACELINE_MAX_COLUMNS, or list the column in data.ignore"
            self._column.problem = f"holds lists of {width:,} numbers, which would be too many columns; {advice}"
            return None
        self._column.kind, self._column.members = "list", [f"{self._column.name}[{at}]" for at in range(width)]
        padded = np.full((len(lists), width), np.nan)
        for row, each in zip(padded, lists, strict=True):
            row[: len(each)] = each
        return padded

    def read(self, conventions: Conventions) -> NumpyArray:
        """The column's values, with NaN for gaps."""
        if not self._filled.any() or self._column.problem:
            self._column.kind = "list" if self._column.problem else "empty"
            return np.full(len(self.codes), np.nan)
        values = self._dates_or_numbers(conventions)
        if (
            self._rules >= Since.NOTATIONS
            and (values is None or self._column.problem)
            and not self._column.writing.sign
        ):
            values = next((each for each in (self._in_a_notation(conventions), values) if each is not None), None)
        values = self._categories() if values is None else values
        if len(self._missing) > 1:
            values = np.where(self._among(self._missing), np.nan, values)
        if self._strict and not self._column.problem:
            values = self._as_dates(values, conventions)
        return np.asarray(values[self.codes])

    def _as_dates(self, values: NumpyArray, conventions: Conventions) -> NumpyArray:
        """Serial numbers become dates, and years of two digits get their century. Other values stay as they are."""
        column, trained, known = self._column, conventions.trained, ~np.isnan(values)
        short = np.zeros(len(values), bool)
        is_bare = column.kind == "number" and not (column.notation or column.writing.sign)
        if column.kind == "date":
            short[known] = list(map(dates.has_short_year, self._words[known]))
        elif conventions.dated and is_bare and (serial := dates.serial_of(values) or trained.serial):
            column.kind, column.hint, column.writing.serial = "date", None, serial
            values = dates.from_serials(values, serial)
        if column.kind != "date" or not known.any():
            return values
        century = trained.century or dates.century_of(dates.years_of(values[known]), short[known], column.name)
        if century:
            column.writing.century, values[short] = century, dates.in_century(values[short], century)
        else:
            advice = "Write the years with four digits, or list the column in data.ignore"
            column.problem = f"is in doubt: its years span a century, and {self._place(short)} has two digits. {advice}"
        return values

    def _dates_or_numbers(self, conventions: Conventions) -> NumpyArray | None:
        if not any(map(re.compile(r"\d").search, self._words)):  # the queries below cost far more to plan than this
            return None
        days = self._readings({order: cells.date("word", order) for order in ("dmy", "mdy")})
        numbers = self._readings({mark: cells.number("word", mark) for mark in ".,"})
        # 20240102 is a number too, and a date only if every value is one.
        all_dates = days and not self._strays(next(iter(days.values()))).any()
        if days and (not numbers or (all_dates and conventions.expected != "number")):
            advice = "set data.date_order to dmy or mdy, or write dates as 2024-12-31"
            return self._choose("date", days, conventions.date_order, f"may have the day or the month first; {advice}")
        return self._numbers(numbers, conventions) if numbers else None

    def _numbers(self, numbers: dict[str, NumpyArray], conventions: Conventions) -> NumpyArray:
        # Unless something shows otherwise, 1.234 has a decimal point; but not between semicolons. 1,234 never tells.
        points_only = not conventions.semicolons and not any("," in word for word in self._words)
        doubt = 'may have a decimal mark or a thousands mark; set data.decimal to "." or ","'
        values = self._choose("number", numbers, conventions.mark or ("." if points_only else None), doubt)
        if self._strict:
            self._heed_signs(self._filled & ~np.isnan(values) & (values != 0))
        return values

    def _heed_signs(self, counted: NumpyArray) -> None:
        """A sign is a unit. Beside $5, a bare 7 is in dollars; beside 5%, it may be 7% or 700%."""
        signs = np.array(list(map(quantities.sign_of, self._words)))
        if not (signed := counted & (signs != "")).any():
            return
        self._column.writing.sign = sign = str(signs[signed.argmax()])
        others = (counted if sign == "%" else signed) & (signs != sign)
        if self._column.notation:
            others |= counted & np.array([bool(quantities.unit_of(word)) for word in self._words]) & ~signed
        if others.any() and not self._column.problem:
            self._column.problem = f"{_MIXED}, as {self._place(signed)} and {self._place(others)} are. {_ONE_UNIT}"

    def _in_a_notation(self, conventions: Conventions) -> NumpyArray | None:
        """As numbers with a unit, or as months, times or durations. Categories stay so unless every cell fits."""
        timed = conventions.expected in quantities.READINGS
        units = Counter(map(quantities.unit_of, self._probe))
        if not timed and len(self._probe) - units[None] - units[""] > len(self._probe) / 2:
            named = Counter(quantities.same_unit(unit) for unit in units.elements() if unit)
            if (commonest := named.most_common(1)[0])[1] >= 0.9 * named.total():
                return self._measures(commonest[0], conventions)
            self._column.looks_like = "measures"
        for name, reading in quantities.READINGS.items():
            if np.isfinite(list(map(reading, self._probe))).mean() > 0.5:
                values = np.array([reading(word) for word in self.filled_words()], np.float64)
                if self._fits(values, conventions) and not (name == quantities.DURATION and self._has_two_clocks()):
                    self._column.notation, self._column.problem = None if name == "date" else name, None
                    return self._choose("date" if name == "date" else "number", {"": values}, "", "")
        return None

    def _has_two_clocks(self) -> bool:
        """Beside 1:02:03, the cell 45:30 may be in minutes or in hours."""
        return {1, 2} <= {word.count(":") for word in self._words}

    def _fits(self, values: NumpyArray, conventions: Conventions) -> bool:
        """With a few strays, a column that would be of no use as text is taken, so that the error can name them."""
        if not self._strays(values).any():
            return True
        durations = np.isfinite(list(map(quantities.duration, self._words[self._strays(values)][:PROBE])))
        useless = bool(conventions.expected) or self._hardly_repeats(~self._filled)
        return useless and self._share(values) >= 0.9 and not durations.all()

    def _measures(self, unit: str, conventions: Conventions) -> NumpyArray | None:
        if self._filled.sum() <= FEW_MEASURES and not conventions.expected:
            return None
        units = [quantities.unit_of(word) for word in self._words]
        # Among "12k" and "1.5k", a bare 500 is not in thousands.
        allowed = {unit} if unit in ("k", "m", "b", "mn", "bn") else {unit, ""}
        fitting = np.array([each is not None and quantities.same_unit(each) in allowed for each in units])
        digits = f"regexp_extract(word, {cells.literal(quantities.DIGITS)})"
        numbers = self._readings({mark: cells.number(digits, mark) for mark in ".,"}, fitting | (self._words == "0"))
        if not numbers or not self._fits(next(iter(numbers.values())), conventions):
            return None
        self._column.notation = next(each for each in units if each and quantities.same_unit(each) == unit)
        self._column.problem = None
        return self._numbers(numbers, conventions)

    def _readings(self, expressions: dict[str, str], only: NumpyArray | bool = True) -> dict[str, NumpyArray]:
        """Of the readings that suit most of the column, those that suit the most of it."""
        found = {}
        for name, expression in expressions.items():
            probe = f"(FROM words WHERE NOT {cells.is_gap('word')} ORDER BY hash(word) LIMIT {PROBE})"
            if self._connection.execute(f"SELECT count({expression}) FROM {probe}").fetchall()[0][0]:
                query = f"SELECT coalesce({expression}, CAST('nan' AS DOUBLE)) AS value FROM words"
                values = np.where(only, self._connection.execute(query).fetchnumpy()["value"], np.nan)
                if self._mostly(values):
                    found[name] = values
        fewest = min((self._strays(values).sum() for values in found.values()), default=0)
        return {name: values for name, values in found.items() if self._strays(values).sum() == fewest}

    def _strays(self, values: NumpyArray) -> NumpyArray:
        return np.asarray(self._filled & np.isnan(values))

    def _share(self, values: NumpyArray) -> float:
        return float(self._rows[~np.isnan(values)].sum() / self._rows[self._filled].sum())

    def _mostly(self, values: NumpyArray) -> bool:
        strays, read, share = self._strays(values), ~np.isnan(values), self._share(values)
        # "2", "4" and "more" are categories. Many numbers and a few words are numbers with mistakes.
        return bool(share >= 0.9 or (share > 0.5 and read.sum() > 4 and strays.sum() <= STRAY_WORDS))

    def _choose(self, kind: Kind, readings: dict[str, NumpyArray], preferred: str | None, doubt: str) -> NumpyArray:
        chosen = preferred if preferred in readings else next(iter(readings))
        values = readings[chosen]
        differing = np.any([(other != values) & ~np.isnan(values) for other in readings.values()], axis=0)
        self._column.kind = kind
        self._column.hint = chosen if len(readings) == 1 or differing.any() else None
        if (strays := self._strays(values)).any():
            advice = "Correct it, list it in data.missing, or list the column in data.categories or data.ignore"
            held = quantities.describe(self._column.notation) if self._column.notation else f"{kind}s"
            self._column.problem = f"holds {held}, but {self._place(strays)} is not one. {advice}"
        elif differing.any() and preferred not in readings:
            self._column.problem = f"is in doubt: {self._place(differing)} {doubt}"
        return values

    def _place(self, words: NumpyArray) -> str:
        first = words.argmax()
        return f'"{self._words[first][:80]}" in {self._place_of_row(int(self._first[first]))}'

    def _hardly_repeats(self, gaps: NumpyArray) -> bool:
        distinct, rows = (~gaps).sum(), self._rows[~gaps].sum()
        return bool(distinct > max(rows / 2, 50) or distinct == rows > 10)

    def _is_varied(self) -> bool:
        """Whether new rows will often have values that these have not."""
        return bool(self._filled.sum() > min(50, max(self._rows[self._filled].sum() / 2, FEW_MEASURES)))

    def _units_apart(self) -> str:
        units = np.array(list(map(quantities.measured_in, self._words)), object)
        measures = np.array([unit is not None for unit in units])
        return f"{self._place(measures)} and {self._place(measures & (units != units[measures.argmax()]))}"

    def _categories(self, as_asked: bool = False, literal: bool = False) -> NumpyArray:
        gaps, column = self._among(self._missing if literal else {*self._missing, *cells.TEXT_GAPS}), self._column
        column.kind = "text" if self._hardly_repeats(gaps) and not as_asked else "category"
        varied = column.kind == "text" or len(self._probe) > 50 or (self._strict and self._is_varied())
        if varied and not as_asked and np.mean([_words_in(each) for each in self._probe]) >= PROSE_WORDS:
            column.looks_like = "prose"
        if self._strict and not as_asked and self._is_varied() and quantities.in_several_units(self._probe):
            column.problem = f"{_MIXED}, as {self._units_apart()} are. {_ONE_UNIT}"
        if column.kind == "text":  # no job can use it as it is, so its words are not kept
            return np.where(gaps, np.nan, [crc32(word.casefold().encode()) for word in self._words])  # for the split
        codes, labels = np.full(len(gaps), np.nan), column.labels
        known: dict[str, int] = {}
        for index in np.argsort(-self._rows, kind="stable"):  # so that the commonest spelling is the one kept
            if not gaps[index]:
                word = self._words[index]
                key = code(word) if self._rules >= Since.LITERAL_CODES else word
                codes[index] = at = known.setdefault(key if as_asked else cells.spelling(key), len(labels))
                if at == len(labels):
                    labels.append(word)
                elif key != code(labels[at]):
                    column.respelled[word] = labels[at]
        return codes


def _words_in(text: str) -> float:
    """In the scripts that have no spaces, a word has about two characters."""
    return len(text.split()) + sum(letter >= "\u2e80" for letter in text[:100]) / 2
