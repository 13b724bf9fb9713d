"""The space in which a generative model works, whatever the data's units, and the way back to those units.

Images lie in [-1, 1]. Other numbers are standardised. After a table's numbers come its choices, each one-hot: for
every column of categories, and for whether a number is missing.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.description import Description
from paceline_trainers.data.inputs import ArrayInputs
from paceline_trainers.data.moments import DAY
from paceline_trainers.data.own import OwnInputs
from paceline_trainers.data.tables import quantities
from paceline_trainers.data.tables.feature import Feature
from paceline_trainers.data.tables.features import TableInputs

SOFTNESS = 0.3
"""The temperature at which a generator draws a choice. A gradient needs it above 0."""
DIGITS = 5
"""A table's number is given to so many digits of its column's spread."""


class Space(nn.Module):
    """Its forward pass takes a batch's `inputs` to points. A number x stands for x * scale + centre."""

    def __init__(self, shape: tuple[int, ...], centre: Any, scale: Any, span: tuple[float, float]) -> None:
        super().__init__()
        self.shape = shape
        self.is_image = len(shape) == 3
        self.span = span
        """The lowest and the highest number in the data, in its own units."""
        self.choices: list[int] = []
        """How many slots each choice has."""
        self.names: list[str] = []
        """Of the numbers, where they have names."""
        self.centre = nn.Buffer(torch.tensor(centre, dtype=torch.float64), persistent=False)
        self.scale = nn.Buffer(torch.tensor(scale, dtype=torch.float64), persistent=False)

    def split(self, points: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The numbers, and each choice."""
        if not self.choices:
            return points, []
        numbers, *choices = points.split([self.shape[0] - sum(self.choices), *self.choices], 1)
        return numbers, choices

    def join(self, numbers: Tensor, choices: list[Tensor]) -> Tensor:
        return torch.cat([numbers, *choices], 1) if choices else numbers

    def shaped(self, outputs: Tensor, draw: bool = True) -> Tensor:
        """Points from a generator's last layer. Without `draw`, a choice is its probabilities."""
        numbers, logits = self.split(outputs.float())
        choices = [functional.gumbel_softmax(each, SOFTNESS) if draw else each.softmax(1) for each in logits]
        return self.join(numbers.tanh() if self.is_image else numbers, choices)

    def hardened(self, points: Tensor) -> Tensor:
        """The nearest points that the data could hold."""
        numbers, choices = self.split(points)
        chosen = [functional.one_hot(each.argmax(1), each.shape[1]).float() for each in choices]
        return self.join(numbers.clamp(-1, 1) if self.is_image else numbers, chosen)

    def in_units(self, numbers: Tensor) -> Tensor:
        return numbers.double() * self.scale + self.centre

    @property
    def has_shares(self) -> bool:
        """Whether every number lies in [0, 1], or is a pixel that stands for such a share."""
        return self.span[0] >= 0 and self.span[1] <= 1

    def to_shares(self, numbers: Tensor) -> Tensor:
        return ((numbers + 1) / 2 if self.is_image else self.in_units(numbers).float()).clamp(0, 1)

    def from_shares(self, shares: Tensor) -> Tensor:
        return shares * 2 - 1 if self.is_image else ((shares - self.centre) / self.scale).float()

    def as_data(self, points: Tensor) -> NumpyArray:
        """In the data's own shape, type and units. A table gives records, with a field for each column."""
        raise NotImplementedError


def space_of(data: Description) -> Space:
    return _TableSpace(data.inputs) if isinstance(data.inputs, TableInputs) else ArraySpace(data.inputs)


class ArraySpace(Space):
    def __init__(self, inputs: ArrayInputs | OwnInputs) -> None:
        own, shape = isinstance(inputs, OwnInputs), inputs.network_shape
        mean, std = ([0.0], [1.0]) if isinstance(inputs, OwnInputs) else (inputs.mean, inputs.std)
        low, high = float(np.min(inputs.low)), float(np.max(inputs.high))
        if image := len(shape) == 3:
            low, high = _range_of_pixels(low, high, inputs.dtype)
        super().__init__(shape, (high + low) / 2 if image else mean, (high - low) / 2 if image else std, (low, high))
        self._inputs, self._pixels = inputs, image and inputs.dtype.endswith("uint8")
        self.names = [] if own or image else [f"{getattr(inputs, 'array', '')}_{at}" for at in range(shape[0])]
        view = (-1, 1, 1) if image else (-1,)
        factor = torch.tensor(std, dtype=torch.float64).view(view) / self.scale
        offset = (torch.tensor(mean, dtype=torch.float64).view(view) - self.centre) / self.scale
        self.factor, self.offset = (nn.Buffer(each.float(), persistent=False) for each in (factor, offset))

    @property
    def has_shares(self) -> bool:
        return self._pixels or super().has_shares

    def forward(self, inputs: Tensor) -> Tensor:
        points = torch.addcmul(self.offset, inputs.float(), self.factor)
        return points.clamp_(-1, 1) if self.is_image else points

    def as_inputs(self, points: Tensor) -> Tensor:
        return (points - self.offset) / self.factor

    def as_data(self, points: Tensor) -> NumpyArray:
        values, inputs = self.in_units(self.hardened(points)), self._inputs
        if isinstance(inputs, OwnInputs):
            return values.round().byte().numpy() if self._pixels else values.float().numpy()
        if not self.is_image:
            values = values.clamp(values.new_tensor(inputs.low), values.new_tensor(inputs.high))
        return inputs.as_stored(values.round() if inputs.whole else values).numpy().astype(inputs.dtype)


def _range_of_pixels(low: float, high: float, dtype: str) -> tuple[float, float]:
    """The range was found in some of the images only. Bytes may also use few of their values, as in builtin:digits."""
    if dtype == "uint8":
        return 0.0, 255.0 if high > 63 else max(high, 1.0)
    if low >= -1 and high <= 1:
        return 0.0 if low >= 0 else -1.0, 1.0
    return low, max(high, low + 1)


class _TableSpace(Space):
    def __init__(self, inputs: TableInputs) -> None:
        ordered = [feature for _, feature in inputs.in_order()]
        self._numbers = numbers = [each for each in ordered if each.kind != "category"]
        # The encoder gives the numbers, the flags and the categories. A number's flag is picked twice, first inverted.
        flags = {each.name: at for at, each in enumerate([each for each in ordered if each.flagged], len(numbers))}
        picks, present, sizes = list(range(len(numbers))), [False] * len(numbers), {}
        first = len(numbers) + len(flags)
        for each in ordered:
            slots = [*range(first, first + len(each.categories))] if each.kind == "category" else []
            first += len(slots)
            if each.flagged and each.kind != "category":
                slots, present = [flags[each.name]], [*present, True]
            slots += [flags[each.name]] if each.flagged else []
            picks += slots
            present += [False] * (len(picks) - len(present))
            sizes[each.name] = len(slots)
        span = min((each.low for each in numbers), default=0.0), max((each.high for each in numbers), default=0.0)
        super().__init__((len(picks),), [each.mean for each in numbers], [each.std for each in numbers], span)
        self._features, self._chosen = inputs.features, [name for name, size in sizes.items() if size]
        self.choices = [sizes[name] for name in self._chosen]
        self.names = [each.name for each in numbers]
        self.picks = nn.Buffer(torch.tensor(picks), persistent=False)
        self.inverted = nn.Buffer(torch.tensor(present), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        picked = inputs.index_select(1, self.picks)
        return torch.where(self.inverted, 1 - picked, picked)

    def as_data(self, points: Tensor) -> NumpyArray:
        numbers, choices = self.split(points)
        values = dict(zip(self.names, self.in_units(numbers).numpy().T, strict=True))
        chosen = {name: each.argmax(1).numpy() for name, each in zip(self._chosen, choices, strict=True)}
        columns = {each.name: _column(each, values.get(each.name), chosen.get(each.name)) for each in self._features}
        return records(columns)


def _column(feature: Feature, values: NumpyArray | None, chosen: NumpyArray | None) -> NumpyArray:
    """A gap is an empty word, NaN or NaT."""
    if values is None:
        return np.asarray(np.array([*(feature.spellings.get(each, each) for each in feature.categories), ""])[chosen])
    unit = feature.unit if feature.kind == "date" else min(feature.unit, 1)
    decimals = DIGITS - 1 - math.floor(math.log10(feature.std))
    rounded = (values / unit).round() * unit if unit else values.round(decimals)
    values = np.asarray(rounded.clip(feature.low, feature.high) + 0.0)
    if chosen is not None:
        values[chosen == 1] = np.nan
    if feature.notation:
        return np.array([quantities.write(value, feature.notation) for value in values.tolist()])
    if feature.kind == "date":
        return values.astype("datetime64[s]").astype("datetime64[D]" if unit == DAY else "datetime64[s]")
    return values.astype(np.int64) if unit and chosen is None and np.abs(values).max() < 2**53 else values


def records(columns: dict[str, NumpyArray]) -> NumpyArray:
    rows = np.empty(len(next(iter(columns.values()))), [(name, each.dtype) for name, each in columns.items()])
    for name, values in columns.items():
        rows[name] = values
    return rows
