"""What a job's inputs look like, and how they are scaled. Fitted on training rows; kept in the manifest."""

import math
from collections.abc import Callable
from functools import cache
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from paceline.formats.arrays import DataError
from paceline_trainers.datasets.decoding import Decoded, NumpyArray, rows_in_block

Layout = Literal["table", "hw", "hwc", "chw"]

MAX_CHANNELS = 4
IMAGES_TO_FIT = 4096
"""A channel's mean and spread are known well from this many images."""


def image_layout(shape: tuple[int, ...]) -> Layout:
    """How rows of this shape are laid out, if they are images."""
    if len(shape) == 3:
        return "hwc" if shape[2] <= shape[0] or shape[2] <= MAX_CHANNELS else "chw"
    return "hw" if len(shape) == 2 else "table"


class Inputs(BaseModel):
    array: str
    shape: tuple[int, ...]
    """Of one row, as it is stored."""
    dtype: str
    layout: Layout
    maximum: float
    mean: list[float]
    std: list[float]
    """For each channel of an image, or each column of a table."""

    @classmethod
    def fit(cls, name: str, array: Decoded, rows: NumpyArray, images: bool, alive: Callable[[], None]) -> "Inputs":
        values = _numeric(array)
        layout = image_layout(values.shape[1:]) if images else "table"
        if layout != "table":
            rows = rows[:: math.ceil(len(rows) / IMAGES_TO_FIT)]
        count, maximum = 0, -math.inf
        # Sums about the first row stay exact for columns such as timestamps, which lie far from zero.
        origin = _by_column(values[rows[:1]], layout)[0].astype(np.float64)
        sums = squares = np.zeros(1)
        step = rows_in_block(values)
        for start in range(0, len(rows), step):
            block = _by_column(values[rows[start : start + step]], layout).astype(np.float64)
            maximum = max(maximum, float(block.max()))
            block -= origin
            count, sums, squares = count + len(block), sums + block.sum(0), squares + np.square(block).sum(0)
            alive()
        std = np.sqrt(np.maximum(squares / count - (sums / count) ** 2, 0))
        if not np.isfinite(std).all():
            raise DataError(f"{array.origin} holds numbers that are too large to scale")
        return cls(
            array=name,
            shape=values.shape[1:],
            dtype=values.dtype.name,
            layout=layout,
            maximum=maximum,
            mean=(origin + sums / count).tolist(),
            std=np.where(std > 0, std, 1.0).tolist(),
        )

    @property
    def network_shape(self) -> tuple[int, ...]:
        """Of one row after scaling: (columns,) or (channels, height, width)."""
        return tuple(self._arrange(torch.empty(1, *self.shape, device="meta")).shape[1:])

    def conform(self, array: Decoded) -> Tensor:
        """Another array's rows as a tensor of this shape, or an error if they are not the same kind of thing."""
        values = _numeric(array)
        shape = values.shape[1:]
        flattened = len(shape) == 1 and shape[0] == math.prod(self.shape)
        if not flattened and [side for side in shape if side != 1] != [side for side in self.shape if side != 1]:
            raise DataError(f"{array.origin} has rows of shape {shape}, but the training rows have {self.shape}")
        if self.layout != "table" and values.dtype.name != self.dtype:
            maximum = float(values[:IMAGES_TO_FIT].max())
            if 0 < min(maximum, self.maximum) <= 1 and max(maximum, self.maximum) > 8:
                raise DataError(
                    f"{array.origin} has {values.dtype} values up to {maximum:g}, but the training images have "
                    f"{self.dtype} values up to {self.maximum:g}; use the same scale"
                )
        return torch.from_numpy(values.reshape(len(values), *self.shape))

    def scaler(self) -> Callable[[Tensor], Tensor]:
        """A function from stored rows to what the network takes."""
        exact = torch.float32 if self.layout != "table" else torch.float64

        @cache
        def constants(device: torch.device) -> tuple[Tensor, Tensor]:
            view = (-1,) if self.layout == "table" else (-1, 1, 1)
            mean, std = (torch.tensor(each, dtype=exact, device=device).view(view) for each in (self.mean, self.std))
            return mean, 1 / std

        def scale(rows: Tensor) -> Tensor:
            mean, factor = constants(rows.device)
            return self._arrange(rows).to(exact, copy=True).sub_(mean).mul_(factor).float()

        return scale

    def _arrange(self, rows: Tensor) -> Tensor:
        match self.layout:
            case "table":
                return rows.reshape(len(rows), -1)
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
    if layout == "table":
        return block.reshape(len(block), -1)
    if layout == "chw":
        block = block.transpose(0, 2, 3, 1)
    return block.reshape(-1, 1 if layout == "hw" else block.shape[-1])
