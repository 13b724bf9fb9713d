"""Finds a model's features in any table, by name, and checks that they hold what they held in training."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from paceline.errors import unknown
from paceline.formats.files.streams import DataError
from paceline.formats.tables.columns import column_finder
from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.tables import quantities
from paceline_trainers.data.tables.categories import label_finder
from paceline_trainers.data.tables.column_types import Column
from paceline_trainers.data.tables.feature import Feature
from paceline_trainers.data.tables.table import Table
from paceline_trainers.data.text.ngrams import Ngrams

MANY_UNKNOWN = 0.2
"""From this share of a validation set's rows on, values that training never saw are worth a warning."""
NAMED = 20
"""How many of those values a warning names, the commonest first."""
_TIMES = (quantities.CLOCK, quantities.DURATION)


class Picker(nn.Module):
    """From rows of a table's matrix to the features in their order, and after those each text's hashed n-grams."""

    def __init__(self, features: Sequence[Feature], table: Table) -> None:
        super().__init__()
        find, self._table = column_finder(table.columns), table
        self._found = [
            (each, *_locate(each, table, find(each.within or each.name), find(each.name))) for each in features
        ]
        places = Counter(each.within for each in features)
        for name in filter(None, places):
            if (longest := len(table.columns[find(name) or ""].members)) > places[name]:
                lengths = f"lists of {longest:,} numbers; in training, of up to {places[name]:,}"
                raise DataError(f'{table.file}: the column "{name}" holds {lengths}')
        cells = [each for each in self._found if each[0].kind != "text"]
        lookups = {
            at: _renumber(each[2].labels, each[0]) for at, each in enumerate(cells) if each[0].kind == "category"
        }
        sizes = [len(lookup) for lookup in lookups.values()]
        self.positions = nn.Buffer(torch.tensor([position for _, position, _ in cells], dtype=torch.long))
        self.coded = nn.Buffer(torch.tensor(list(lookups), dtype=torch.long))
        self.offsets = nn.Buffer(torch.tensor(np.cumsum([1, *sizes])[:-1], dtype=torch.float64))
        # Entry 0 is for gaps.
        self.lookup = nn.Buffer(torch.tensor([math.nan, *(at for each in lookups.values() for at in each)]).double())
        self.texts = nn.ModuleList(
            _TextPicker(position, table.ngrams(column.name), feature.width)
            for feature, position, column in self._found
            if feature.kind == "text"
        )

    def forward(self, rows: Tensor) -> Tensor:
        picked = rows.index_select(1, self.positions)
        if len(self.coded):
            picked[:, self.coded] = self.lookup[(picked[:, self.coded] + self.offsets).nan_to_num(0).long()]
        return torch.cat([picked, *(text(rows) for text in self.texts)], 1) if self.texts else picked

    def warnings(self, share: float = MANY_UNKNOWN) -> list[str]:
        """One for each column of categories in which this share of the rows has a value that training never saw."""
        found = []
        for feature, position, column in self._found:
            strange = [at for at, code in enumerate(_renumber(column.labels, feature)) if code < 0]
            if strange and feature.kind == "category" and not feature.constant:
                codes = self._table.values[:, position]
                if (count := np.isin(codes, strange).sum()) >= share * len(codes):
                    values = ", ".join(f'"{column.labels[at][:80]}"' for at in strange[:NAMED])
                    values += f" and {len(strange) - NAMED:,} more" * (len(strange) > NAMED)
                    found.append(
                        f'{self._table.file}: in {count:,} of {len(codes):,} rows, the column "{column.name}" has an '
                        f"unknown value that training never saw: {values}. The model can make no use of those. "
                        f"Training had {', '.join(feature.categories[:5])}"
                        + (" and others." if len(feature.categories) > 5 else ".")
                    )
        return found


class _TextPicker(nn.Module):
    def __init__(self, position: int, ngrams: Ngrams, width: int) -> None:
        super().__init__()
        self.position = position
        self.hashes, self.starts = (nn.Buffer(torch.from_numpy(each)) for each in (ngrams.hashes, ngrams.starts))
        self.places = nn.Buffer(torch.arange(width))

    def forward(self, rows: Tensor) -> Tensor:
        texts = rows[:, self.position, None].long()
        places, ends = self.starts[texts] + self.places, self.starts[texts + 1]  # (rows, width), (rows, 1)
        return self.hashes[places.minimum(ends)].masked_fill(places >= ends, -1).double()


def _locate(feature: Feature, table: Table, name: str | None, own_name: str | None) -> tuple[int, Column]:
    """For a place in a list, `name` is the list's column, and `own_name` the place's if the lists are long enough."""
    if not name:
        named = [each for each, column in table.columns.items() if not column.within]
        raise DataError(f"{table.file} has {unknown('column', feature.within or feature.name, named)}")
    position, column = table.usable(name)
    expected, where = (
        "list" if feature.within else feature.kind.replace("text", "ngrams"),
        f'{table.file}: the column "{name}"',
    )
    if column.kind not in (expected, "empty"):
        example = f', such as "{column.labels[0][:80]}"' if column.labels else ""
        found = "text" if column.kind in ("category", "text") else f"{column.kind}s"
        raise DataError(f"{where} holds {found}{example}; in training, {expected}s")
    if column.kind == "list" and not (own_name or feature.flagged):
        raise DataError(f"{where} holds lists of {len(column.members):,} numbers; in training, they were longer")
    if column.kind == "number" and not _same_notation(feature, column, table.values[:, position]):
        theirs, ours = (quantities.describe(each.notation) for each in (column, feature))
        raise DataError(f"{where} holds {theirs}; in training, {ours}. Write it as the training file does")
    return table.usable(own_name) if feature.within and own_name else (position, column)  # a list's own column is NaN


def _same_notation(feature: Feature, column: Column, values: NumpyArray) -> bool:
    ours, theirs = feature.notation, column.notation
    if ours and theirs:
        return quantities.same_unit(ours) == quantities.same_unit(theirs) or {ours, theirs} == set(_TIMES)
    if ours == quantities.CLOCK:
        return bool(np.isnan(values).all())
    if quantities.DURATION in (ours, theirs) or theirs == quantities.CLOCK:
        # Bare numbers may be seconds, as an uploaded frame's durations are. Minutes or nanoseconds lie far off.
        known = np.abs(values[~np.isnan(values)])
        return not known.any() or abs(feature.mean) / 20 <= known.mean() <= 5 * max(-feature.low, feature.high)
    return not theirs


def _renumber(labels: list[str], feature: Feature) -> list[float]:
    """Each label's position among the training set's categories, or -1."""
    return [-1.0 if at is None else float(at) for at in map(label_finder(feature.categories), labels)]
