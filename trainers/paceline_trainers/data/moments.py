"""Means and spreads of columns, in bounded memory."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from paceline.formats.files.streams import DataError
from paceline_trainers.data.cache import Alive, NumpyArray, rows_in_block

DAY = 86_400.0
UNITS = (1.0, DAY)
"""Whole numbers, and dates with no time of day."""


@dataclass(frozen=True)
class Moments:
    mean: list[float]
    std: list[float]
    """1 for a column that does not vary."""
    gaps: list[int]
    low: list[float]
    high: list[float]
    unit: list[float]
    """The largest of UNITS of which every value is a multiple, or 0."""

    @classmethod
    def of(
        cls,
        values: NumpyArray,
        rows: NumpyArray,
        columns: Callable[[NumpyArray], NumpyArray],
        origin: str,
        alive: Alive,
    ) -> "Moments":
        """Over `rows` of `values`, leaving out NaN. `columns` makes a block of them (observations, columns)."""
        seen, whole = 0, [np.ones(1, bool) for _ in UNITS]
        count = sums = squares = np.zeros(1)
        centre = low = high = np.full(1, np.nan)
        for start in range(0, len(rows), step := rows_in_block(values)):
            block = columns(values[rows[start : start + step]]).astype(np.float64)
            gaps, largest = np.isnan(block), np.fmax.reduce(block, axis=0)
            low, high = np.fmin(low, np.fmin.reduce(block, axis=0)), np.fmax(high, largest)
            whole = [_still_whole(block, largest, unit, so_far) for unit, so_far in zip(UNITS, whole, strict=True)]
            # Sums about one of a column's own values stay exact for timestamps and the like, which lie far from zero.
            centre = np.where(np.isnan(centre), largest, centre)
            block -= centre
            block[gaps] = 0
            seen, count = seen + len(block), count + len(block) - gaps.sum(0)
            sums, squares = sums + block.sum(0), squares + np.square(block, out=block).sum(0)
            alive()
        shift = sums / np.maximum(count, 1)
        std = np.sqrt(np.maximum(squares / np.maximum(count, 1) - shift**2, 0))
        if not np.isfinite(std).all():
            raise DataError(f"{origin} holds numbers that are too large to scale")
        mean = np.nan_to_num(centre) + shift
        return cls(
            mean=mean.tolist(),
            std=np.where(std > 0, std, 1.0).tolist(),
            gaps=(seen - count).astype(int).tolist(),
            low=np.nan_to_num(low).tolist(),
            high=np.nan_to_num(high).tolist(),
            unit=np.select(whole[::-1], UNITS[::-1]).tolist(),
        )


def _still_whole(block: NumpyArray, largest: NumpyArray, unit: float, so_far: NumpyArray) -> NumpyArray:
    """One value rules out most columns, and only the rest are gone through."""
    whole: NumpyArray = so_far & ~(largest % unit > 0)
    scaled = block[:, whole] / unit
    whole[whole] = ~(scaled > np.floor(scaled)).any(0)
    return whole
