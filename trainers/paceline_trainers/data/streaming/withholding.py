"""Carries the split of a stream's sample over to the rest: a row that is tied to a held-out one is withheld."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from paceline.formats.files.streams import DataError
from paceline.formats.tables.columns import column_finder
from paceline.spec.data import SplitSpec
from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.description import HeldOut
from paceline_trainers.data.splits import fingerprints
from paceline_trainers.data.splits.holdout import split_column
from paceline_trainers.data.splits.ties import Ties, times_in
from paceline_trainers.data.tables.features import TableInputs
from paceline_trainers.data.tables.table import Table


@dataclass(frozen=True)
class Sides:
    """How the sample was split."""

    training: NumpyArray
    held_out: NumpyArray
    split: SplitSpec
    ties: Ties | None
    record: HeldOut | None

    def held_keys(self, keys: NumpyArray) -> NumpyArray:
        """Of the sample's rows' keys, those that only held-out rows have."""
        return np.setdiff1d(keys[self.held_out], keys[self.training])

    @property
    def keeps_copies(self) -> bool:
        """Whether equal rows stay on one side."""
        return bool(self.ties and self.ties.together and not self.by_time)

    @property
    def by_time(self) -> bool:
        return bool(self.record and self.record.by in ("time", "folds of time"))


def among(keys: NumpyArray, held: NumpyArray) -> NumpyArray:
    """`held` is sorted."""
    if not len(held):
        return np.zeros(len(keys), bool)
    return np.asarray(held[np.searchsorted(held, keys).clip(max=len(held) - 1)] == keys)


@dataclass
class TableTies:
    """Tells which rows of any part of a table are tied to the sample's held-out rows."""

    columns: list[str] = field(default_factory=list)
    """Those that it reads beside the features."""
    verbatim: list[str] = field(default_factory=list)
    tests: list[Callable[[Table], NumpyArray]] = field(default_factory=list)

    @classmethod
    def of(cls, sides: Sides, fitted: TableInputs, read_sample: Callable[["TableTies"], Table]) -> "TableTies":
        """`read_sample` reads the sample as a block would be read for these ties."""
        split, ties, found = sides.split, sides.ties, cls()
        if not len(sides.held_out):
            return found
        if sides.by_time:
            found.columns = [split.time] if split.time else list(ties.time_columns if ties else ())
            times = times_in(read_sample(found), found.columns)[sides.held_out]
            first, last = np.nanmin(times), np.nanmax(times) if split.folds else np.inf
            found.tests.append(lambda table: _between(table, found.columns, first, last, bool(split.time)))
            return found
        ways: list[Callable[[Table], NumpyArray]] = []
        if group := split.group or (ties and ties.group):
            found.columns = found.verbatim = [group]
            ways.append(lambda table: _groups(table, group))
        if sides.keeps_copies:
            ways.append(lambda table: _copies(table, fitted))
        sample = read_sample(found) if ways else None
        for keys in ways:
            assert sample
            found.tests.append(_held_by(keys, sides.held_keys(keys(sample))))
        return found

    def withheld(self, table: Table) -> NumpyArray:
        return np.asarray(np.any([np.zeros(len(table.values), bool), *(test(table) for test in self.tests)], axis=0))


def _held_by(keys: Callable[[Table], NumpyArray], held: NumpyArray) -> Callable[[Table], NumpyArray]:
    return lambda table: among(keys(table), held)


def _between(table: Table, columns: list[str], first: float, last: float, needs_times: bool) -> NumpyArray:
    times = times_in(table, columns)
    if needs_times and (gaps := np.isnan(times) & ~np.isnan(table.values).all(1)).any():
        where = table.place(int(gaps.argmax()))
        raise DataError(f"{table.origin(columns[0])} is data.split.time, and has a gap in {where}. Fill it in")
    return np.asarray((first <= times) & (times <= last))


def _groups(table: Table, name: str) -> NumpyArray:
    groups = split_column(table, column_finder(table.columns)(name) or name, SplitSpec(group=name))
    return np.asarray(fingerprints.of_words(groups.names)[groups.values])


def _copies(table: Table, fitted: TableInputs) -> NumpyArray:
    """A place that this part's lists do not reach is a gap, as the list's own column holds."""
    find = column_finder(table.columns)
    places = [find(each.name) or find(each.within or "") or "" for _, each in fitted.in_order()]
    return fingerprints.of_places(table, places, lambda: None)
