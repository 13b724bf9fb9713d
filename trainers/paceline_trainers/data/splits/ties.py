"""Finds what ties a dataset's rows together, so that a shuffled split would flatter: copies, an id, or time."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from paceline.formats.files.streams import DataError
from paceline.formats.roles import Columns
from paceline.formats.tables.columns import column_finder
from paceline_trainers.data.cache import Alive, Decoded, Location, NumpyArray, rows_in_block
from paceline_trainers.data.splits import fingerprints
from paceline_trainers.data.tables.table import Table

FEW = 10
"""A column with fewer values than this is a category, and data with fewer different rows repeats by its nature."""
SMALL_GROUP = 20
"""With more rows than this for each of its values, a model can learn what a `store_id` says, as of any category."""

_ID = re.compile(r"(.* )?(id|uuid|guid)|id .*")
_SOMEONE = re.compile(
    r"(.* )?(patient|subject|participant|person|individual|user|customer|client|speaker|student|respondent|household"
    r"|employee|member|account|animal|session|recording)( ?(id|uuid|no|nr|nbr|num|number|code|key|name))?"
)
_KIND_OF_THING = re.compile(
    r"\b(category|type|class|status|kind|level|grade|region|country|state|city|zip|postal|department|language|code)\b"
)
_CODE = re.compile(r"\S*\d\S*")
_TIME = re.compile(r"t|time|timestamp|time (stamp|idx|index|step)|date|datetime|year|step|period")
_CYCLIC_TIME = re.compile(r"quarter|month|week|day|hour")
_BIRTH = re.compile(r"birth|\b(born|dob)\b")


@dataclass(frozen=True)
class Ties:
    keys: NumpyArray
    """Each row's fingerprint, or its group's."""
    together: bool = True
    """Whether rows with one key stay on one side."""
    group: str | None = None
    """The column of ids that the keys come from."""
    time_columns: Sequence[str] = ()
    """The column by which the rows are a series, and after a year any finer ones."""
    times: Decoded | None = None

    def only(self, rows: NumpyArray) -> "Ties":
        times = self.times and replace(self.times, values=self.times.values[rows])
        return replace(self, keys=self.keys[rows], times=times)


def ties_of_array(inputs: Decoded, location: Location, alive: Alive) -> Ties | None:
    if inputs.values.dtype.kind in "US":  # which is refused when the inputs are fitted
        return None
    keys = fingerprints.of_array(inputs.values, location, alive)
    return Ties(keys, together=inputs.values.ndim > 2 or not _repeat_by_chance(inputs.values, slice(None), keys))


def ties_of_table(
    table: Table, chosen: Columns, features: list[str], target: Decoded | None, alive: Alive, sampled: bool = False
) -> Ties:
    """`target` is None if it must not decide the split."""
    keys = fingerprints.of_table(table, features, alive)
    is_rich = any(table.columns[name].kind in ("ngrams", "list") for name in features)
    ties = Ties(
        keys, is_rich or not _repeat_by_chance(table.values, [table.positions[name] for name in features], keys)
    )
    others = [
        name for name, each in table.columns.items() if not (name in chosen.targets or each.within or each.problem)
    ]
    ids = sorted(_ids(table, [name for name in others if name not in chosen.categories], target, sampled))
    if (not ids or ids[0].in_doubt) and (series := next(_series(table, others), None)):
        ties = replace(ties, time_columns=series[0], times=series[1])
    if ids:
        name = ids[0].name
        groups = np.where(
            np.isnan(table.values[:, table.positions[name]]), keys, fingerprints.of_table(table, [name], alive)
        )
        ties = replace(ties, keys=_merged(groups, keys) if ties.together else groups, together=True, group=name)
    return ties


def _repeat_by_chance(values: NumpyArray, columns: list[int] | slice, keys: NumpyArray) -> bool:
    """Whether new rows would equal these too, as with a few columns of few values. Equal rows are then no copies."""
    sample = values[:: math.ceil(len(values) / max(1000, rows_in_block(values)))]
    expected = float(len(keys))  # of rows that equal a given one, if the columns were independent
    for column in sample.reshape(len(sample), -1)[:, columns].T:
        known, counts = np.unique(column, return_counts=True)
        expected *= float(np.square(counts / len(column)).sum())
        if expected < 1 or (len(known) >= FEW and np.nan_to_num(known % 1.0).any()):
            return False
    return True


def _words(name: str) -> str:
    """patientID and Patient_Id are both `patient id`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


@dataclass(frozen=True, order=True)
class _Id:
    """The first in order is the one to split by."""

    in_doubt: bool
    disagreement: float
    distinct: int
    name: str


def _ids(table: Table, names: list[str], target: Decoded | None, sampled: bool) -> Iterator[_Id]:
    """A column is an id by its name and by how it repeats, or because it holds codes that each have one target."""
    answers = None
    for name in names:
        column, words = table.columns[name], _words(name)
        someone, named = bool(_SOMEONE.fullmatch(words)), bool(_ID.fullmatch(words))
        coded = column.kind == "category" and all(map(_CODE.fullmatch, column.labels))
        if column.kind not in ("number", "category", "text") or column.notation or not (someone or named or coded):
            continue
        if _KIND_OF_THING.search(words) and not someone:
            continue
        values = np.array(table.values[:, table.positions[name]])
        distinct = len(np.unique(known := values[~np.isnan(values)]))
        # In a sample, someone who has many rows in the whole table may have only one.
        if not FEW <= distinct <= (1 if sampled and someone else 0.99) * len(known) or (known % 1).any():
            continue
        if target and answers is None:
            answers = np.unique(target.values, axis=0 if target.values.ndim > 1 else None, return_inverse=True)[1]
        scored = values if target is None or target.rows is None else values[target.rows]
        disagreement = 1.0 if answers is None else _disagreement(scored, answers.ravel())
        small = len(known) <= SMALL_GROUP * distinct
        someone &= named or coded or small or column.kind != "category"  # a `subject` may be History
        if disagreement < 0.1 or someone or (named and small):
            is_sure = (someone and distinct <= 0.99 * len(known)) or disagreement < 0.01
            yield _Id(not is_sure, round(disagreement, 1), distinct, name)


def _disagreement(groups: NumpyArray, answers: NumpyArray) -> float:
    """How often two rows of one group have different targets, against any two rows. 1 is as good as unrelated."""
    order = np.lexsort([fingerprints.mixed(np.arange(len(groups))), groups])
    pairs = groups[order][1:] == groups[order][:-1]
    anyhow = 1 - np.square(np.bincount(answers) / len(answers)).sum()
    return float((np.diff(answers[order])[pairs] != 0).mean() / anyhow) if pairs.sum() * anyhow >= 5 else 1.0


def _merged(groups: NumpyArray, keys: NumpyArray) -> NumpyArray:
    """Groups that share a copied row become one, unless that would join most of the table."""
    names, group = np.unique(groups, return_inverse=True)
    _, first, key = np.unique(keys, return_index=True, return_inverse=True)
    links = coo_array((np.ones(len(keys), bool), (group, group[first[key]])), shape=(len(names), len(names)))
    part = connected_components(links, directed=False)[1]
    if np.bincount(part[group]).max() > len(keys) / 2:
        return groups
    return np.asarray(names[np.unique(part, return_index=True)[1]][part[group]])


def _series(table: Table, names: list[str]) -> Iterator[tuple[list[str], Decoded]]:
    """The columns of times that the rows follow: forwards or backwards, in one run or in one for each shop."""
    by_words = {_words(name): name for name in names if not table.columns[name].notation}

    numbers = [words for words, name in by_words.items() if table.columns[name].kind == "number"]
    for words, name in ((_words(name), name) for name in names if table.columns[name].kind == "date"):
        values = np.array(table.values[:, table.positions[name]])
        if not _BIRTH.search(words) and _is_ordered(values, 0.75):
            yield [name], Decoded((_early_gaps(values) * 1e6).round().astype("datetime64[us]"), table.origin(name))
    for words in numbers:
        if not (_TIME.fullmatch(words) or _CYCLIC_TIME.fullmatch(words)):
            continue
        finer = [each for each in ("quarter", "month", "week", "day") if words == "year" and each in numbers]
        values = times_in(table, columns := [by_words[each] for each in (words, *finer)])
        if _is_ordered(values, 0.75 if _TIME.fullmatch(words) else 1):
            yield columns, Decoded(_early_gaps(values), table.origin(columns[0]))


def times_in(table: Table, columns: Sequence[str]) -> NumpyArray:
    """One number for each row, from columns that are each finer than the one before."""
    times, find = np.zeros(len(table.values)), column_finder(table.columns)
    for name in columns:
        position, column = table.usable(find(name) or name)
        if column.kind not in ("date", "number", "empty"):
            raise DataError(f"{table.origin(name)} orders the rows for data.split, and must hold dates or numbers")
        times = 1000 * times + table.values[:, position]
    return times


def _is_ordered(values: NumpyArray, share: float) -> bool:
    """Whether this share of the changes from row to row go one way, and far more than in a shuffled file."""
    changes = np.sign(np.diff(known := values[~np.isnan(values)]))
    count, surplus = np.count_nonzero(changes), abs(changes.sum())
    return len(known) > 0.9 * len(values) and surplus >= (2 * share - 1) * count and surplus > 2.5 * math.sqrt(count)


def _early_gaps(times: NumpyArray) -> NumpyArray:
    """A row with no time is trained on."""
    return np.nan_to_num(times, nan=np.nanmin(times))
