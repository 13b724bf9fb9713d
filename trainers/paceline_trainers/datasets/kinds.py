"""Decides whether a column of text holds numbers, dates or categories, and says so where that is in doubt."""

import re
from dataclasses import dataclass
from typing import Literal

import duckdb
import numpy as np
from pydantic import BaseModel

from paceline_trainers.datasets import cells
from paceline_trainers.datasets.cache import NumpyArray

Kind = Literal["number", "date", "category", "text", "empty"]

PROBE = 200
"""Distinct values that a reading is tried on, before it is tried on all."""
STRAY_WORDS = 20
"""A column of numbers with no more kinds of other text than this has mistakes in it. With more, it is text."""


class Column(BaseModel):
    name: str
    kind: Kind = "number"
    unnamed: bool = False
    labels: list[str] = []
    """Of a category or text. A row holds the label's position here."""
    respelled: dict[str, str] = {}
    problem: str | None = None
    """Why the column cannot be used. It is an error only for a job that uses it."""
    hint: str | None = None
    """The decimal mark or the order of dates that it was read with."""


@dataclass(frozen=True)
class Conventions:
    """What the spec, the training file or the other columns show of how a table was written."""

    mark: str | None
    semicolons: bool
    date_order: str | None


class TextColumn:
    """One column of the table `cells`, read through its distinct values."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, field: str, column: Column) -> None:
        self._connection = connection
        self._column = column
        connection.execute(
            f"""CREATE OR REPLACE TABLE words AS
            SELECT {field} AS word, count(*) AS rows, min(rowid) AS first FROM cells GROUP BY ALL ORDER BY first"""
        )
        join = f"SELECT words.rowid AS code FROM cells JOIN words ON word = {field} ORDER BY cells.rowid"
        self._codes = np.asarray(connection.execute(join).fetchnumpy()["code"])
        found = connection.execute(f"SELECT *, {cells.is_gap('word')} AS gap FROM words").fetchnumpy()
        self._words, self._rows, self._first = (np.asarray(found[name]) for name in ("word", "rows", "first"))
        self._filled = ~np.asarray(found["gap"])

    def ends_with_a_total(self) -> bool:
        last = self._codes[-1]
        return self._rows[last] == 1 and bool(re.fullmatch(r"(?i)((grand )?totals?|sum|average):?", self._words[last]))

    def read(self, conventions: Conventions, as_category: bool) -> NumpyArray:
        """The column's values, with NaN for gaps. Its kind is written into its Column."""
        if not as_category and not self._filled.any():
            self._column.kind = "empty"
            return np.full(len(self._codes), np.nan)
        values = None if as_category else self._dates_or_numbers(conventions)
        return np.asarray((self._categories(as_category) if values is None else values)[self._codes])

    def _dates_or_numbers(self, conventions: Conventions) -> NumpyArray | None:
        if not any(map(re.compile(r"\d").search, self._words)):  # the queries below cost far more to plan than this
            return None
        dates = self._readings({order: cells.date("word", order) for order in ("dmy", "mdy")})
        numbers = self._readings({mark: cells.number("word", mark) for mark in ".,"})
        # 20240102 is a number too, and a date only if every value is one.
        if dates and (not numbers or not self._strays(next(iter(dates.values()))).any()):
            advice = "set data.date_order to dmy or mdy, or write dates as 2024-12-31"
            return self._choose("date", dates, conventions.date_order, f"may have the day or the month first; {advice}")
        if not numbers:
            return None
        # Unless something shows otherwise, 1.234 has a decimal point; but not between semicolons. 1,234 never tells.
        points_only = not conventions.semicolons and not any("," in word for word in self._words)
        doubt = 'may have a decimal mark or a thousands mark; set data.decimal to "." or ","'
        return self._choose("number", numbers, conventions.mark or ("." if points_only else None), doubt)

    def _readings(self, expressions: dict[str, str]) -> dict[str, NumpyArray]:
        """Of the readings that suit most of the column, those that suit the most of it."""
        found = {}
        for name, expression in expressions.items():
            probe = f"(FROM words WHERE NOT {cells.is_gap('word')} ORDER BY hash(word) LIMIT {PROBE})"
            if self._connection.execute(f"SELECT count({expression}) FROM {probe}").fetchall()[0][0]:
                query = f"SELECT coalesce({expression}, CAST('nan' AS DOUBLE)) AS value FROM words"
                if self._mostly(values := np.asarray(self._connection.execute(query).fetchnumpy()["value"])):
                    found[name] = values
        fewest = min((self._strays(values).sum() for values in found.values()), default=0)
        return {name: values for name, values in found.items() if self._strays(values).sum() == fewest}

    def _strays(self, values: NumpyArray) -> NumpyArray:
        return np.asarray(self._filled & np.isnan(values))

    def _mostly(self, values: NumpyArray) -> bool:
        strays, read = self._strays(values), ~np.isnan(values)
        share = self._rows[read].sum() / self._rows[self._filled].sum()
        # "2", "4" and "more" are categories. Many numbers and a few words are numbers with mistakes.
        return bool(share >= 0.9 or (share > 0.5 and read.sum() > 4 and strays.sum() <= STRAY_WORDS))

    def _choose(self, kind: Kind, readings: dict[str, NumpyArray], preferred: str | None, doubt: str) -> NumpyArray:
        chosen = preferred if preferred in readings else next(iter(readings))
        values = readings[chosen]
        differing = np.any([(other != values) & ~np.isnan(values) for other in readings.values()], axis=0)
        self._column.kind = kind
        self._column.hint = chosen if len(readings) == 1 or differing.any() else None
        if (strays := self._strays(values)).any():
            advice = "Correct it, empty it, or list the column in data.categories or data.ignore"
            self._column.problem = f"holds {kind}s, but {self._place(strays)} is not one. {advice}"
        elif differing.any() and preferred not in readings:
            self._column.problem = f"is in doubt: {self._place(differing)} {doubt}"
        return values

    def _place(self, words: NumpyArray) -> str:
        first = words.argmax()
        return f'"{self._words[first][:80]}" in row {self._first[first] + 1}'

    def _categories(self, as_asked: bool) -> NumpyArray:
        gaps = np.array([word.lower() in cells.TEXT_GAPS for word in self._words])
        distinct, rows = (~gaps).sum(), self._rows[~gaps].sum()
        nearly_all_different = distinct > max(rows / 2, 50) or distinct == rows > 10
        self._column.kind = "text" if nearly_all_different and not as_asked else "category"
        if self._column.kind == "text":  # no job can use it as it is, so its words are not kept
            return np.where(gaps, np.nan, 0.0)
        codes, labels = np.full(len(gaps), np.nan), self._column.labels
        known: dict[str, int] = {}
        for index in np.argsort(-self._rows, kind="stable"):  # so that the commonest spelling is the one kept
            if not gaps[index]:
                word = self._words[index]
                codes[index] = code = known.setdefault(word if as_asked else cells.spelling(word), len(labels))
                if code == len(labels):
                    labels.append(word)
                else:
                    self._column.respelled[word] = labels[code]
        return codes
