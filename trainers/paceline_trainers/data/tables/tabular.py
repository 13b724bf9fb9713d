"""The inputs of the `tabular` network: robustly scaled numbers with their quantiles, and codes to look up."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.moments import DAY

SAMPLE_VALUES, MOST_ROWS = 20_000_000, 200_000
"""Quantiles come from evenly spaced training rows, up to these numbers."""
FARTHEST = 1e15
"""Of a scaled number. Its square is still a float32."""
CYCLES = (DAY, 7 * DAY, 365.25 * DAY)
_SHIFTS = {
    365.25 * DAY: 2 * DAY
}  # or 1 January would be at the end of the cycle in some years, and at its start in others


class Quantiles(BaseModel):
    """A column of numbers or, with a `period`, the share of that period that has passed at each of its times."""

    column: int
    period: float = 0.0
    centre: float
    spread: float
    knots: list[float]
    """The edges of its bins, after scaling."""

    @classmethod
    def fit(cls, column: int, values: NumpyArray, bins: int, period: float = 0.0) -> "Quantiles":
        """`values` vary, and have no gaps. No outlier moves the centre or the spread."""
        low, centre, high = np.quantile(values, [0.1, 0.5, 0.9])
        spread = (high - low) / 2.56 or np.median(np.abs(values - centre)[values != centre])  # 1 for N(0, 1)
        distinct, counts = np.unique(values, return_counts=True)
        if len(distinct) > bins + 1:
            weights = np.minimum(counts, len(values) / bins)  # a value that fills many bins gets one
            middles = np.cumsum(weights) - weights / 2
            inner = np.searchsorted(middles[:-1], np.arange(1, bins) / bins * weights.sum())
            distinct = distinct[np.unique([0, *inner, len(distinct) - 1])]
        knots = ((distinct - centre) / spread).clip(-FARTHEST, FARTHEST).astype(np.float32)
        apart = np.diff(knots, prepend=-np.inf) > np.maximum(1e-4 * np.abs(knots), 1 / FARTHEST)
        return cls(column=column, period=period, centre=centre, spread=spread, knots=knots[apart].tolist())

    @property
    def needs_float64(self) -> bool:
        """Whether rounding a raw value to float32 could move it within its bin by enough to matter."""
        knots = np.array(self.knots)
        nearer_ends = np.minimum(*(np.abs(each + self.centre / self.spread) for each in (knots[:-1], knots[1:])))
        return bool((nearer_ends > 2000 * np.diff(knots)).any())


class Choice(BaseModel):
    """A column of categories."""

    column: int
    counts: list[int]
    """The training rows of each category, and last those with a gap."""


class Bag(BaseModel):
    """A text. Its hashed n-grams stand in `width` columns from `column` on, with -1 after the last."""

    column: int
    width: int


class TabularEncoding(BaseModel):
    """A column that never varied in training is in none of these lists, and so has no effect."""

    bins: int
    scales: list[Quantiles] = []
    flags: list[int] = []
    """The columns of numbers that had gaps."""
    choices: list[Choice] = []
    bags: list[Bag] = []

    def add_numbers(
        self, column: int, values: NumpyArray, low: float, high: float, cycles: Sequence[float] = ()
    ) -> None:
        """`values` are a sample, and may lack the `low` and the `high` of all the training rows."""
        if low == high:
            return
        values = values[~np.isnan(values)]
        values = np.append(values, [each for each in (low, high) if each not in values])
        self.scales.append(Quantiles.fit(column, values, self.bins))
        for period in cycles:
            # Monthly rows tell nothing of weekdays, and less than one year nothing of seasons.
            shows = np.diff(np.unique(values)).min() <= period / 2 and (high - low > period or len(cycles) == 1)
            if shows and np.ptp(shares := (values + _SHIFTS.get(period, 0.0)) % period / period):
                self.scales.append(Quantiles.fit(column, shares, self.bins, period))

    @property
    def plain(self) -> int:
        """How many flags, sines and cosines there are."""
        return len(self.flags) + 2 * sum(bool(each.period) for each in self.scales)

    @property
    def widths(self) -> list[int]:
        """Of the pieces of an encoded row: scaled numbers, plain inputs, categories, and each text."""
        return [len(self.scales), self.plain, len(self.choices), *(each.width for each in self.bags)]

    def encoder(self) -> nn.Module:
        return _TabularEncoder(self)


def bins_for(rows: int, columns: int) -> int:
    """More rows can fill more bins. A wide table gets fewer, to keep a step short."""
    return max(2, min(64, max(8, round(math.sqrt(rows) / 1.5)), 8192 // columns))


def sample_of(rows: NumpyArray, columns: int) -> NumpyArray:
    return rows[:: math.ceil(len(rows) / min(MOST_ROWS, max(1000, SAMPLE_VALUES // columns)))]


class _TabularEncoder(nn.Module):
    """A number's gap becomes its median. A category's code counts from 1, and an unknown one is 0."""

    def __init__(self, encoding: TabularEncoding) -> None:
        super().__init__()
        scales = encoding.scales
        self.numbers, self.flags = positions([each.column for each in scales]), positions(encoding.flags)
        self.centre, self.spread = (
            constants([getattr(each, name) for each in scales]) for name in ("centre", "spread")
        )
        self.cyclic = nn.Buffer(torch.tensor([bool(each.period) for each in scales], dtype=torch.bool))
        self.cycles = positions([at for at, each in enumerate(scales) if each.period])
        self.periods = constants([each.period or 1.0 for each in scales])
        self.shifts = constants([_SHIFTS.get(each.period, 0.0) for each in scales])
        self.choices = positions([each.column for each in encoding.choices])
        self.gap_codes = constants([len(each.counts) - 1 for each in encoding.choices])
        self.bags = positions([each.column + at for each in encoding.bags for at in range(each.width)])

    def forward(self, rows: Tensor) -> Tensor:
        rows, pieces, angles = rows.double().reshape(rows.shape[0], -1), [], []
        if len(self.numbers):
            numbers = rows.index_select(1, self.numbers)
            if len(self.cycles):
                seconds = numbers + self.shifts
                shares = (seconds - (seconds / self.periods).floor() * self.periods) / self.periods
                numbers = torch.where(self.cyclic, shares, numbers)
                angles = [shares.index_select(1, self.cycles).float() * (2 * math.pi)]
            pieces.append(((numbers - self.centre) / self.spread).float().clamp(-FARTHEST, FARTHEST))
        if len(self.flags):
            pieces.append(rows.index_select(1, self.flags).isnan())
        pieces += [wave(each) for each in angles for wave in (torch.sin, torch.cos)]
        if len(self.choices):
            codes = rows.index_select(1, self.choices)
            known = torch.where((codes < 0) | (codes >= self.gap_codes), -torch.ones_like(codes), codes)
            pieces.append(torch.where(codes.isnan(), self.gap_codes, known) + 1)
        if len(self.bags):
            pieces.append(rows.index_select(1, self.bags) + 1)
        inputs = torch.cat([piece.float() for piece in pieces], dim=1)
        return inputs.masked_fill(inputs.isnan(), 0.0)


def positions(values: Sequence[int]) -> Tensor:
    return nn.Buffer(torch.tensor(values, dtype=torch.long))


def constants(values: Sequence[float]) -> Tensor:
    return nn.Buffer(torch.tensor(values, dtype=torch.float64))
