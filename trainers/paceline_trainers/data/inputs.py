"""What a job's arrays or images look like, and how they are scaled. Fitted on the training rows."""

import math
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from paceline.formats.files.streams import DataError
from paceline_trainers.data.cache import Alive, Decoded, NumpyArray
from paceline_trainers.data.moments import Moments
from paceline_trainers.data.tables.tabular import TabularEncoding, sample_of

Layout = Literal["flat", "hw", "hwc", "chw"]

MAX_CHANNELS = 4
IMAGES_TO_FIT = 4096
"""A channel's mean and spread are known well from this many images."""


def image_layout(shape: tuple[int, ...]) -> Layout:
    """How rows of this shape are laid out, if they are images."""
    if len(shape) == 3:
        return "hwc" if shape[2] <= shape[0] or shape[2] <= MAX_CHANNELS else "chw"
    return "hw" if len(shape) == 2 else "flat"


def are_greys(array: Decoded) -> bool:
    """Whether an array of floats looks like pixels that were scaled to [0, 1] or [-1, 1]."""
    shape = array.values.shape[1:]
    wide = len(shape) in (2, 3) and sorted(shape)[-2] > MAX_CHANNELS
    return wide and array.values.dtype.kind == "f" and bool(np.abs(array.values[:256]).max() <= 1)


class ArrayInputs(BaseModel):
    form: Literal["arrays"] = "arrays"
    array: str
    shape: tuple[int, ...]
    """Of one row, as it is stored."""
    dtype: str
    layout: Layout
    whole: bool
    """Whether all values are whole numbers."""
    low: list[float]
    high: list[float]
    mean: list[float]
    std: list[float]
    """For each channel of an image, or each column of anything else."""
    constant: list[int] = []
    """The columns that had one value in training, which therefore stands in for any other."""
    tabular: TabularEncoding | None = None
    """For the network of that name."""
    window: tuple[float, float] | None = None
    """For image files of more than 8 bits, the values that became black and white."""
    rules: int = 1
    """The version of the rules by which its files are read."""

    @classmethod
    def fit(cls, name: str, array: Decoded, rows: NumpyArray, images: bool, alive: Alive) -> "ArrayInputs":
        values = _numeric(array)
        layout = image_layout(values.shape[1:]) if images else "flat"
        if layout != "flat":
            rows = rows[:: math.ceil(len(rows) / IMAGES_TO_FIT)]
        found = Moments.of(values, rows, lambda block: _by_column(block, layout), array.origin, alive)
        stored = {"array": name, "shape": values.shape[1:], "dtype": values.dtype.name}
        spread = {"whole": all(found.unit), "low": found.low, "high": found.high, "mean": found.mean, "std": found.std}
        return cls.model_validate(stored | {"layout": layout} | spread)

    def fit_tabular(self, array: Decoded, rows: NumpyArray, bins: int, alive: Alive) -> None:
        self.tabular = TabularEncoding(bins=bins)
        sample = _by_column(array.values[sample_of(rows, len(self.low))], "flat").astype(np.float64)
        for column, values in enumerate(sample.T):
            self.tabular.add_numbers(column, values, self.low[column], self.high[column])
            alive()

    @property
    def network_shape(self) -> tuple[int, ...]:
        """Of one row after scaling: (columns,) or (channels, height, width)."""
        if self.tabular:
            return (sum(self.tabular.widths),)
        return tuple(_arrange(torch.empty(1, *self.shape), self.layout).shape[1:])

    def example(self) -> Tensor:
        """Two rows as the encoder takes them, in the narrowest type that is exact enough."""
        far_from_zero = any(abs(mean) > 100 * std for mean, std in zip(self.mean, self.std, strict=True))
        far_from_zero |= any(each.needs_float64 for each in self.tabular.scales) if self.tabular else False
        dtype = torch.uint8 if self.dtype == "uint8" else torch.float64 if far_from_zero else torch.float32
        return torch.zeros(2, *self.shape, dtype=dtype)

    def encoder(self, augment: nn.Module | None = None) -> nn.Module:
        return self.tabular.encoder() if self.tabular else _Scaler(self, augment)

    def as_stored(self, rows: Tensor) -> Tensor:
        """Rows of `network_shape`, laid out as the data's are."""
        return (rows.permute(0, 2, 3, 1) if self.layout == "hwc" else rows).reshape(len(rows), *self.shape)

    def conform(self, array: Decoded) -> tuple[Tensor, nn.Module]:
        """Another array's rows as a tensor of this shape, or an error if they are not the same kind of thing."""
        values = _numeric(array)
        shape = values.shape[1:]
        flattened = len(shape) == 1 and shape[0] == math.prod(self.shape)
        if not flattened and [side for side in shape if side != 1] != [side for side in self.shape if side != 1]:
            raise DataError(f"{array.origin} has rows of shape {shape}, but the training rows have {self.shape}")
        if self.layout != "flat" and values.dtype.name != self.dtype:
            maximum, trained = float(values[:IMAGES_TO_FIT].max()), max(self.high)
            if 0 < min(maximum, trained) <= 1 and max(maximum, trained) > 8:
                raise DataError(
                    f"{array.origin} has {values.dtype} values up to {maximum:g}, but the training images have "
                    f"{self.dtype} values up to {trained:g}; use the same scale"
                )
        return torch.from_numpy(values.reshape(len(values), *self.shape)), nn.Identity()


class _Scaler(nn.Module):
    def __init__(self, inputs: ArrayInputs, augment: nn.Module | None) -> None:
        super().__init__()
        self.layout = inputs.layout
        self.augment = augment
        dtype, view = (torch.float64, (-1,)) if inputs.layout == "flat" else (torch.float32, (-1, 1, 1))
        self.mean = nn.Buffer(torch.tensor(inputs.mean, dtype=dtype).view(view))
        self.factor = nn.Buffer(1 / torch.tensor(inputs.std, dtype=dtype).view(view))
        self.has_constants = bool(inputs.constant)
        self.constant = nn.Buffer(torch.zeros(len(inputs.mean), dtype=torch.bool), persistent=False)
        self.constant[inputs.constant] = True
        self.only_values = nn.Buffer(torch.tensor(inputs.low, dtype=dtype), persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        rows = _arrange(rows, self.layout).to(self.mean.dtype, copy=True)
        if self.has_constants:
            rows = torch.where(self.constant, self.only_values, rows)
        if self.augment:
            rows = self.augment(rows)
        return rows.sub_(self.mean).mul_(self.factor).float()


def _arrange(rows: Tensor, layout: Layout) -> Tensor:
    match layout:
        case "flat":
            return rows if rows.dim() == 2 else rows.unsqueeze(1).flatten(1)
        case "hw":
            return rows.unsqueeze(1)
        case "hwc":
            return rows.permute(0, 3, 1, 2)
        case "chw":
            return rows


def _numeric(array: Decoded) -> NumpyArray:
    if array.values.dtype.kind in "US":
        raise DataError(f"{array.origin} holds text, and inputs must be numbers")
    return array.values


def _by_column(block: NumpyArray, layout: Layout) -> NumpyArray:
    """(observations, the columns or channels that are each scaled by themselves)"""
    if layout == "flat":
        return block.reshape(len(block), -1)
    if layout == "chw":
        block = block.transpose(0, 2, 3, 1)
    return block.reshape(-1, 1 if layout == "hw" else block.shape[-1])
