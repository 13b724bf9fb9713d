"""The columns that a model takes, and how they become its network's input. Fitted on the training rows."""

import math
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from paceline.formats.files.streams import DataError
from paceline.formats.rules import Since
from paceline_trainers.data.cache import Alive, NumpyArray
from paceline_trainers.data.moments import DAY, Moments
from paceline_trainers.data.tables.categories import BOOLEANS, label_finder
from paceline_trainers.data.tables.column_types import Column
from paceline_trainers.data.tables.feature import Feature
from paceline_trainers.data.tables.matching import Picker
from paceline_trainers.data.tables.options import TableOptions
from paceline_trainers.data.tables.quantities import CLOCK, READINGS
from paceline_trainers.data.tables.table import Table
from paceline_trainers.data.tables.tabular import CYCLES, Bag, Choice, TabularEncoding, constants, positions, sample_of


class TableInputs(BaseModel):
    form: Literal["table"] = "table"
    features: list[Feature]
    options: TableOptions
    """How to read another file with these columns. `reading` completes them."""
    target_position: int = 0
    """How many of the features stand left of the target."""
    tabular: TabularEncoding | None = None
    """For the network of that name. Any other takes standardised numbers and one-hot categories."""
    rules: int = 1
    """The version of the rules by which its files are read."""

    @classmethod
    def fit(cls, table: Table, names: list[str], rows: NumpyArray, most: int, alive: Alive) -> "TableInputs":
        columns = [table.usable(each) for name in names for each in table.usable(name)[1].members or [name]]
        moments = Moments.of(table.values, rows, lambda block: block[:, [at for at, _ in columns]], table.file, alive)
        features = []
        for index, (position, column) in enumerate(columns):
            feature = Feature(name=column.name, kind=_kind_of(column, table.file), flagged=bool(moments.gaps[index]))
            is_constant = moments.low[index] == moments.high[index]
            feature.constant = is_constant and table.options.rules >= Since.CONSTANT_COLUMNS
            if feature.kind == "category":
                _fit_categories(feature, column, table.values[rows, position])
                if len(feature.categories) > most:
                    raise DataError(
                        f'{table.file}: the column "{column.name}" has {len(feature.categories):,} categories, and '
                        f"PACELINE_MAX_CATEGORIES is {most:,}; list it in data.ignore, or in data.text to use its words"
                    )
            elif feature.kind == "text" and table.options.whole_text:
                feature.width = 1
            elif feature.kind == "text":
                lengths = np.diff(table.ngrams(column.name).starts)[table.values[rows, position].astype(int)]
                feature.width = max(1, int(lengths.max()))
            else:
                feature.mean, feature.std = moments.mean[index], moments.std[index]
                feature.low, feature.high, feature.unit = moments.low[index], moments.high[index], moments.unit[index]
                feature.notation, feature.within = column.notation, column.within
                feature.order = column.hint if column.kind == "date" else None
            features.append(feature)
        orders, given = {each.order for each in features if each.order}, table.options
        later = given.model_copy(deep=True, update={"marks": table.marks, "verbatim": []})
        later.categories = [each.name for each in features if each.kind == "category"]
        if given.strict:
            quantities = (each for each in table.columns.values() if each.kind in ("number", "date"))
            later.writings = {each.name: each.writing for each in quantities if not each.within}
        later.date_order = orders.pop() if len(orders) == 1 else given.date_order
        if given.columns:
            later.columns = [name for name, column in table.columns.items() if not (column.within or column.unnamed)]
        return cls(features=features, options=later, rules=given.rules)

    def fit_tabular(self, table: Table, rows: NumpyArray, bins: int, alive: Alive) -> None:
        encoding, sample = TabularEncoding(bins=bins), table.values[sample_of(rows, len(table.columns))]
        cells, texts = ([each for each in self.features if (each.kind == "text") == text] for text in (False, True))
        starts = np.cumsum([len(cells), *(each.width for each in texts)]).tolist()
        places = {each.name: at for at, each in [*enumerate(cells), *zip(starts, texts, strict=False)]}
        for _, feature in self.in_order():
            place, position = places[feature.name], table.positions[feature.name]
            if feature.constant and (feature.kind == "text" or not feature.flagged):
                continue
            if feature.kind == "text":
                encoding.bags.append(Bag(column=place, width=feature.width))
            elif feature.kind == "category":
                found = map(label_finder(feature.categories), table.columns[feature.name].labels)
                codes = np.array([*(at or 0 for at in found), len(feature.categories)])
                codes = codes[np.nan_to_num(table.values[rows, position], nan=-1).astype(int)]
                encoding.choices.append(
                    Choice(column=place, counts=np.bincount(codes, minlength=len(feature.categories) + 1).tolist())
                )
            else:
                cycles = CYCLES if feature.kind == "date" else [DAY] * (feature.notation == CLOCK)
                encoding.add_numbers(place, sample[:, position], feature.low, feature.high, cycles)
                encoding.flags += [place] * (feature.flagged and not np.isnan(table.values[rows, position]).all())
            alive()
        self.tabular = encoding

    @property
    def columns(self) -> list[str]:
        """The table's columns that the features come from."""
        return list(dict.fromkeys(each.within or each.name for each in self.features))

    def reading(self, verbatim: list[str], every_row: bool = False) -> TableOptions:
        """How to read another file as the training file was read."""
        quantities = [each for each in self.features if each.kind in ("number", "date")]
        kinds = {each.name: each.notation if each.notation in READINGS else each.kind for each in quantities}
        more = {
            "known": self.columns,
            "kinds": kinds,
            "hints": {each.name: each.order for each in quantities if each.order},
        }
        return self.options.model_copy(
            update=more | {"rules": self.rules, "verbatim": verbatim, "every_row": every_row}
        )

    @property
    def network_shape(self) -> tuple[int, ...]:
        return tuple(self.encoder()(self.example()).shape[1:])

    def example(self) -> Tensor:
        """Two rows as the encoder takes them, in the narrowest type that is exact enough."""
        far_from_zero = any(each.kind == "date" or abs(each.mean) > 100 * each.std for each in self.features)
        far_from_zero |= any(each.needs_float64 for each in self.tabular.scales) if self.tabular else False
        width = sum(each.width or 1 for each in self.features)
        return torch.zeros(2, width, dtype=torch.float64 if far_from_zero else torch.float32)

    def encoder(self) -> nn.Module:
        return self.tabular.encoder() if self.tabular else _Encoder(self.in_order())

    def owners(self) -> Tensor:
        """For each number that the encoder gives, which feature it comes from, counting in their order by name."""
        encoder = _Encoder(list(enumerate(each for _, each in self.in_order())))
        return torch.cat([encoder.numbers, encoder.flagged, encoder.slots, encoder.dates, encoder.dates])

    def in_order(self) -> list[tuple[int, Feature]]:
        """By name, with their positions, so that the order of a file's columns does not change the model."""
        return sorted(enumerate(self.features), key=lambda item: (item[1].name.casefold(), item[1].name))

    def conform(self, table: Table) -> tuple[Tensor, Picker]:
        """Another table's matrix, and a module that picks these features from its rows, matching them by name."""
        return torch.from_numpy(table.values), Picker(self.features, table)


def _kind_of(column: Column, file: str) -> Literal["number", "date", "category", "text"]:
    if column.kind == "text":
        advice = "List it in data.text to use its words, or in data.categories"
        raise DataError(f'{file}: the column "{column.name}" holds text that hardly ever repeats. {advice}')
    return "text" if column.kind == "ngrams" else "number" if column.kind in ("empty", "list") else column.kind


def _fit_categories(feature: Feature, column: Column, codes: NumpyArray) -> None:
    """Booleans are the same two categories however they are spelled."""
    labels = [column.labels[int(code)] for code in np.unique(codes[~np.isnan(codes)])]
    booleans = all(label.lower() in BOOLEANS for label in labels)
    vocabulary = {BOOLEANS[label.lower()] for label in labels} if booleans else set(labels)
    feature.categories = sorted(vocabulary, key=lambda label: (label.casefold(), label))
    if vocabulary != set(labels):
        feature.spellings = {BOOLEANS[label.lower()]: label for label in sorted(labels)}


class _Encoder(nn.Module):
    """Gives standardised numbers, flags for gaps, one-hot categories, and where dates fall in their cycles."""

    def __init__(self, ordered: list[tuple[int, Feature]]) -> None:
        super().__init__()
        numbers = [(at, each) for at, each in ordered if each.kind != "category"]
        slots = [(at, code) for at, each in ordered for code in range(len(each.categories))]
        cycles = [(at, period) for at, each in ordered if each.kind == "date" for period in CYCLES]
        self.numbers = positions([at for at, _ in numbers])
        self.mean = constants([each.mean for _, each in numbers])
        self.factor = constants([1 / each.std for _, each in numbers])
        self.flagged = positions([at for at, each in ordered if each.flagged])
        self.slots, self.codes = positions([at for at, _ in slots]), constants([code for _, code in slots])
        self.dates, self.periods = positions([at for at, _ in cycles]), constants([period for _, period in cycles])
        by_position = [each for _, each in sorted(ordered, key=lambda item: item[0])]
        self.has_constants = any(each.constant for each in by_position)
        self.constant = nn.Buffer(torch.tensor([each.constant for each in by_position]))
        self.free_gaps = nn.Buffer(torch.tensor([each.flagged for each in by_position]))
        self.only_values = constants([each.low for each in by_position])

    def forward(self, rows: Tensor) -> Tensor:
        rows, pieces = rows.double(), []
        if self.has_constants:
            rows = torch.where(self.constant & ~(rows.isnan() & self.free_gaps), self.only_values, rows)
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
