"""Which of a table's columns a job uses, and how they become a network's input. Fitted on the training rows."""

import math
import re
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from paceline.formats.columns import column_finder
from paceline.formats.roles import Columns
from paceline.formats.streams import DataError
from paceline.spec.fields import unknown
from paceline_trainers.datasets.cache import Alive, NumpyArray
from paceline_trainers.datasets.cells import spelling
from paceline_trainers.datasets.moments import Moments
from paceline_trainers.datasets.tables import Table, TableOptions

_INDEX_NAME = re.compile(r"(?i)id|idx|index|level_0|uuid|row|row.?(id|number|num|no)|no\.?|nr\.?|#")
_ID_NAME = re.compile(r".*([\W_][iI][dD]|[a-z]I[dD])|[iI][dD][\W_].*")
_BOOLEANS = {"true": "true", "yes": "true", "false": "false", "no": "false"}
_CYCLES = (86_400.0, 7 * 86_400.0, 365.25 * 86_400.0)


class Feature(BaseModel):
    name: str
    kind: Literal["number", "date", "category"]
    mean: float = 0.0
    std: float = 1.0
    low: float = 0.0
    high: float = 0.0
    unit: float = 0.0
    """If not 0, every training value is a multiple of it."""
    flagged: bool = False
    """Training rows have gaps in it, so the network is told of each."""
    categories: list[str] = []
    spellings: dict[str, str] = {}
    """How the training rows write "true" and "false"."""


class TableInputs(BaseModel):
    form: Literal["table"] = "table"
    features: list[Feature]
    options: TableOptions
    """How to read another file with these columns."""
    target_position: int = 0
    """How many of the features stand left of the target."""

    @classmethod
    def fit(
        cls, table: Table, names: list[str], options: TableOptions, rows: NumpyArray, most: int, alive: Alive
    ) -> "TableInputs":
        columns = [table.usable(name) for name in names]
        moments = Moments.of(table.values, rows, lambda block: block[:, [at for at, _ in columns]], table.file, alive)
        features = []
        for index, (position, column) in enumerate(columns):
            if column.kind == "text":
                advice = "List it in data.categories to use it all the same"
                raise DataError(
                    f'{table.file}: the column "{column.name}" holds text that hardly ever repeats. {advice}'
                )
            feature = Feature(name=column.name, kind="number" if column.kind == "empty" else column.kind)
            feature.flagged = bool(moments.gaps[index])
            if feature.kind == "category":
                codes = np.unique(table.values[rows, position])
                labels = [column.labels[int(code)] for code in codes[~np.isnan(codes)]]
                feature.categories = sorted(_vocabulary(labels), key=lambda label: (label.casefold(), label))
                if set(feature.categories) != set(labels):
                    feature.spellings = {_BOOLEANS[label.lower()]: label for label in sorted(labels)}
                if len(feature.categories) > most:
                    raise DataError(
                        f'{table.file}: the column "{column.name}" has {len(feature.categories):,} categories, and '
                        f"PACELINE_MAX_CATEGORIES is {most:,}; list it in data.ignore"
                    )
            else:
                feature.mean, feature.std = moments.mean[index], moments.std[index]
                feature.low, feature.high, feature.unit = moments.low[index], moments.high[index], moments.unit[index]
            features.append(feature)
        orders = {column.hint for _, column in columns if column.kind == "date" and column.hint}
        later = TableOptions(
            categories=[feature.name for feature in features if feature.kind == "category"],
            decimal=options.decimal,
            date_order=orders.pop() if len(orders) == 1 else options.date_order,
        )
        return cls(features=features, options=later)

    @property
    def network_shape(self) -> tuple[int, ...]:
        return tuple(self.encoder()(self.example()).shape[1:])

    def example(self) -> Tensor:
        """Two rows as the encoder takes them, in the narrowest type that is exact enough."""
        far_from_zero = any(each.kind == "date" or abs(each.mean) > 100 * each.std for each in self.features)
        return torch.zeros(2, len(self.features), dtype=torch.float64 if far_from_zero else torch.float32)

    def encoder(self) -> nn.Module:
        return _Encoder(self.in_order())

    def owners(self) -> Tensor:
        """For each number that the encoder gives, which feature it comes from, counting in their order by name."""
        encoder = _Encoder(list(enumerate(each for _, each in self.in_order())))
        return torch.cat([encoder.numbers, encoder.flagged, encoder.slots, encoder.dates, encoder.dates])

    def in_order(self) -> list[tuple[int, Feature]]:
        """By name, with their positions, so that the order of a file's columns does not change the model."""
        return sorted(enumerate(self.features), key=lambda item: (item[1].name.casefold(), item[1].name))

    def conform(self, table: Table) -> tuple[Tensor, nn.Module]:
        """Another table's matrix, and a module that picks these features from its rows, matching them by name."""
        positions, lookups, find = [], {}, column_finder(table.columns)
        for index, feature in enumerate(self.features):
            if not (name := find(feature.name)):
                raise DataError(f"{table.file} has {unknown('column', feature.name, table.columns)}")
            position, column = table.usable(name)
            if column.kind not in (feature.kind, "empty"):
                example = f', such as "{column.labels[0][:80]}"' if column.labels else ""
                found = "text" if column.kind in ("category", "text") else f"{column.kind}s"
                raise DataError(
                    f'{table.file}: the column "{name}" holds {found}{example}; in training, {feature.kind}s'
                )
            positions.append(position)
            if feature.kind == "category":
                lookups[index] = _renumber(column.labels, feature.categories)
        return torch.from_numpy(table.values), _Picker(positions, lookups)


def choose_features(table: Table, chosen: Columns) -> tuple[list[str], dict[str, str]]:
    """The columns to use, and why each of the others is left out. What the spec lists is never second-guessed."""
    left_out = dict.fromkeys(chosen.ignore, "in data.ignore")
    if not chosen.features:
        named = {chosen.target, *chosen.categories, *chosen.ignore}
        for position, name in enumerate(table.columns):
            if name not in named and (why := _useless(table, position, name)):
                left_out[name] = why
    names = [name for name in chosen.features or table.columns if name != chosen.target and name not in left_out]
    if not names:
        reasons = "; ".join(f'"{name}" is {why}' for name, why in left_out.items())
        raise DataError(f"{table.file} has no column to predict from. {reasons}")
    return names, left_out


def _useless(table: Table, position: int, name: str) -> str | None:
    column = table.columns[name]
    if column.kind in ("empty", "text"):
        return "empty" if column.kind == "empty" else "an id or free text"
    if (column.unnamed and position == 0) or _INDEX_NAME.fullmatch(name):
        return "an index"
    if column.unnamed or position == 0 or _ID_NAME.fullmatch(name):
        values = np.array(table.values[:, position])
        distinct = np.unique(values)
        if (column.unnamed or _ID_NAME.fullmatch(name)) and len(distinct) >= 0.9 * len(values):
            return "an id"
        counts_rows = column.kind == "number" and values[0] in (0, 1) and (np.diff(values) == 1).all()
        if counts_rows and len(values) > 10 and len(table.columns) > 2:
            return "an index"
    return None


def _vocabulary(labels: list[str]) -> set[str]:
    """Booleans are the same two categories however they are spelled."""
    booleans = all(label.lower() in _BOOLEANS for label in labels)
    return {_BOOLEANS[label.lower()] for label in labels} if booleans else set(labels)


def _renumber(labels: list[str], categories: list[str]) -> list[float]:
    """Each label's position among the training set's categories, or -1. An exact match beats another spelling."""
    known = {spelling(each): at for at, each in enumerate(categories)} | {
        each: at for at, each in enumerate(categories)
    }
    if set(categories) <= {"true", "false"}:
        known |= {word: known[to] for word, to in (_BOOLEANS | {"1": "true", "0": "false"}).items() if to in known}
    return [float(known.get(label, known.get(spelling(label), -1))) for label in labels]


class _Picker(nn.Module):
    def __init__(self, positions: list[int], lookups: dict[int, list[float]]) -> None:
        super().__init__()
        sizes = [len(lookup) for lookup in lookups.values()]
        self.positions = nn.Buffer(torch.tensor(positions))
        self.coded = nn.Buffer(torch.tensor(list(lookups), dtype=torch.long))
        self.offsets = nn.Buffer(torch.tensor(np.cumsum([1, *sizes])[:-1], dtype=torch.float64))
        # Entry 0 is for gaps.
        self.lookup = nn.Buffer(torch.tensor([math.nan, *(at for each in lookups.values() for at in each)]).double())

    def forward(self, rows: Tensor) -> Tensor:
        rows = rows.index_select(1, self.positions)
        if len(self.coded):
            rows[:, self.coded] = self.lookup[(rows[:, self.coded] + self.offsets).nan_to_num(0).long()]
        return rows


class _Encoder(nn.Module):
    """Gives standardised numbers, flags for gaps, one-hot categories, and where dates fall in their cycles."""

    def __init__(self, ordered: list[tuple[int, Feature]]) -> None:
        super().__init__()
        numbers = [(at, each) for at, each in ordered if each.kind != "category"]
        slots = [(at, code) for at, each in ordered for code in range(len(each.categories))]
        cycles = [(at, period) for at, each in ordered if each.kind == "date" for period in _CYCLES]
        self.numbers = _positions([at for at, _ in numbers])
        self.mean = _constants([each.mean for _, each in numbers])
        self.factor = _constants([1 / each.std for _, each in numbers])
        self.flagged = _positions([at for at, each in ordered if each.flagged])
        self.slots, self.codes = _positions([at for at, _ in slots]), _constants([code for _, code in slots])
        self.dates, self.periods = _positions([at for at, _ in cycles]), _constants([period for _, period in cycles])

    def forward(self, rows: Tensor) -> Tensor:
        rows, pieces = rows.double(), []
        if len(self.numbers):
            pieces.append((rows.index_select(1, self.numbers) - self.mean) * self.factor)
        if len(self.flagged):
            pieces.append(rows.index_select(1, self.flagged).isnan())
        if len(self.slots):
            pieces.append(rows.index_select(1, self.slots) == self.codes)
        if len(self.dates):
            turns = rows.index_select(1, self.dates) / self.periods
            angles = (turns - turns.floor()).float() * (2 * math.pi)
            pieces += [angles.sin(), angles.cos()]
        inputs = torch.cat([piece.float() for piece in pieces], dim=1)
        return inputs.masked_fill(inputs.isnan(), 0.0)  # a gap becomes the training mean


def _positions(values: list[int]) -> Tensor:
    return nn.Buffer(torch.tensor(values, dtype=torch.long))


def _constants(values: list[float] | list[int]) -> Tensor:
    return nn.Buffer(torch.tensor(values, dtype=torch.float64))
