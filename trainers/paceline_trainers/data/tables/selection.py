"""Which of a table's columns a job uses, and what to tell its user about the others."""

import json
import re
from collections import defaultdict
from typing import Literal

import numpy as np

from paceline.formats.files.streams import DataError
from paceline.formats.roles import Columns
from paceline_trainers.data.description import some
from paceline_trainers.data.tables.column_types import Column
from paceline_trainers.data.tables.table import Table

Reason = Literal["in data.ignore", "empty", "an index", "an id", "prose", "text", "mixed units", "the groups"]

_ID = re.compile(r"(?i)id|idx|level_0|uuid|row.?(id|number|num|no)")
_PERHAPS_AN_INDEX = re.compile(r"(?i)index|row|no\.?|nr\.?|#")
_ID_NAME = re.compile(r".*([\W_][iI][dD]|[a-z]I[dD])|[iI][dD][\W_].*")
_PROSE_NAME = re.compile(r"(?i)(.*[\W_])?(text|message|title|description|review|comment|query|question)s?")
_TIME = re.compile(
    r"(?i)t|(.*[\W_])?(time|step|period|second|minute|hour|day|date|week|month|quarter|year|age)s?([\W_].*)?"
)

_TO_KEEP = 'To use one, set data.features: ["*", {name}]'
_REMEDIES: dict[Reason, str] = {
    "an index": _TO_KEEP,
    "an id": _TO_KEEP,
    "the groups": "The validation rows come from other groups. " + _TO_KEEP,
    "prose": "To use its words, list it in data.text",
    "text": "To use one, list it in data.text or in data.categories",
    "mixed units": "To use one, write its numbers in one unit, or list it in data.categories",
}
_WORDS = {"text": "an id or free text", "prose": "it looks like prose", "the groups": "the groups of data.split"}


def choose_features(table: Table, chosen: Columns, grouped: bool) -> tuple[list[str], dict[str, Reason]]:
    """The columns to use, and why each of the others is left out. What the spec lists is never second-guessed."""
    left_out: dict[str, Reason] = dict.fromkeys(chosen.ignore, "in data.ignore")
    names = dict.fromkeys([*chosen.features, *chosen.text])
    if chosen.with_the_rest:
        spoken_for, rest = {*names, *chosen.targets, *chosen.ignore}, []
        for position, (name, column) in enumerate(table.columns.items()):
            if name in spoken_for or column.within:
                continue
            if grouped and name == chosen.split:
                left_out[name] = "the groups"
            elif name not in (*chosen.categories, chosen.split) and (why := _useless(table, position, name)):
                left_out[name] = why
            else:
                rest.append(name)
        names = dict.fromkeys(sorted([*names, *rest], key=table.positions.__getitem__))
    if not (used := [name for name in names if name not in left_out]):
        raise DataError(f"{table.file} has no column to predict from. {' '.join(explain(left_out))}")
    return used, left_out


def prose_among(table: Table, chosen: Columns) -> list[str]:
    """The columns of prose that a job would use, and that the spec does not say how to read."""
    spoken_for = {*chosen.targets, *chosen.ignore, *chosen.categories, chosen.split}
    wanted = table.columns if chosen.with_the_rest else chosen.features
    return [name for name in wanted if name not in spoken_for and _is_prose(table.columns[name])]


def _is_prose(column: Column) -> bool:
    return column.looks_like == "prose" or (column.kind == "text" and bool(_PROSE_NAME.fullmatch(column.name)))


def in_words(reason: Reason) -> str:
    return _WORDS.get(reason, reason)


def explain(left_out: dict[str, Reason]) -> list[str]:
    """For each reason, a message that names the columns and says how to keep them."""
    by_reason: dict[Reason, list[str]] = defaultdict(list)
    for name, reason in left_out.items():
        by_reason[reason].append(name)
    return [
        f"Left out: {some(names)} ({in_words(reason)})."
        + (f" {_REMEDIES[reason].format(name=_in_yaml(names[0]))}." if reason in _REMEDIES else "")
        for reason, names in by_reason.items()
    ]


def _in_yaml(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def _useless(table: Table, position: int, name: str) -> Reason | None:
    column = table.columns[name]
    if column.kind == "text" and column.problem and not (_ID.fullmatch(name) or _ID_NAME.fullmatch(name)):
        return None  # so that it is refused
    if column.kind == "text":
        return "prose" if column.looks_like == "prose" else "mixed units" if column.looks_like else "text"
    if column.kind in ("empty", "date", "list", "ngrams") or column.notation or column.writing.sign:
        return "empty" if column.kind == "empty" else None
    if not (
        position == 0 or column.unnamed or any(each.fullmatch(name) for each in (_ID, _PERHAPS_AN_INDEX, _ID_NAME))
    ):
        return None
    values = np.array(table.values[:, position])
    known = values[~np.isnan(values)]
    if not len(known) or (known % 1).any():  # whatever their name, decimals count nothing
        return None
    distinct, steps = len(np.unique(known)), np.diff(known)
    unique = distinct >= 0.9 * len(values)
    if _ID.fullmatch(name) or (column.unnamed and position == 0):
        return "an index"
    if _PERHAPS_AN_INDEX.fullmatch(name):  # it may also be nitric oxide, a price index or a row of seats
        ordered = column.kind == "number" and ((steps > 0).all() or (steps == 1).mean() > 0.9)
        return "an index" if ordered or (distinct == len(known) and np.ptp(known) < 20 * distinct) else None
    if column.unnamed or _ID_NAME.fullmatch(name):
        return "an id" if unique else None
    counts_rows = column.kind == "number" and values[0] in (0, 1) and (steps == 1).all() and len(known) > 10
    return "an index" if counts_rows and len(table.columns) > 2 and not _TIME.fullmatch(name) else None
