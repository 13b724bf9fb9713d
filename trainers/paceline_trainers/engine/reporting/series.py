"""The training curves, in bounded memory: whenever the points run out, neighbours are merged in pairs."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from paceline.formats.figures import Curves

POINTS = 1024


class Series:
    def __init__(self) -> None:
        self._stride = 1
        self._steps = 0
        # For each point, a weighted sum and then its weight.
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0] * (2 * POINTS))

    def add(self, step: int, name: str, value: float, weight: float = 1.0) -> None:
        """`step` counts from 0."""
        while step >= POINTS * self._stride:
            self._stride *= 2
            for sums in self._sums.values():
                sums[:] = [*np.reshape(sums, (-1, 2, 2)).sum(1).ravel().tolist(), *[0.0] * POINTS]
        if step >= self._steps:
            self._steps = step + 1
        sums, at = self._sums[name], step // self._stride * 2
        sums[at] += value * weight
        sums[at + 1] += weight

    def at(self, step: int, name: str) -> tuple[float, float]:
        """The weighted sum and the weight of the point that holds this step."""
        sums, at = self._sums[name], step // self._stride * 2
        return sums[at], sums[at + 1]

    @property
    def whole_steps(self) -> int:
        """The number of steps in complete points, to which no later step will add."""
        return self._steps - self._steps % self._stride

    def curves(self) -> Curves:
        firsts = range(0, self._steps, self._stride)
        points = {name: [self.at(step, name) for step in firsts] for name in sorted(self._sums)}
        return Curves(
            steps=[min(step + self._stride, self._steps) for step in firsts],
            values={
                name: [total / weight if weight else None for total, weight in each] for name, each in points.items()
            },
        )

    def state_dict(self) -> dict[str, Any]:
        used = 2 * (self._steps // self._stride + 1)  # the rest are zeros, which would outweigh a small adapter
        sums = {name: torch.from_numpy(np.array(each[:used])) for name, each in self._sums.items()}
        return {"stride": self._stride, "steps": self._steps, "sums": sums}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stride, self._steps = state["stride"], state["steps"]
        for name, each in state["sums"].items():
            self._sums[name] = each.tolist() + [0.0] * (2 * POINTS - len(each))
