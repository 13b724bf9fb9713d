"""Foresees the chunks that a rank will load, and their seeds. A wrong guess costs time, and changes no result."""

import itertools
from collections.abc import Callable, Iterator

from torch import Tensor

Place = tuple[int | str, ...]


class Lookahead:
    """It expects each step to draw as many batches as the one before, and to use them at the same points."""

    def __init__(self, batch: Callable[[int], Tensor]) -> None:
        self._batch = batch
        self._step = -1
        self._calls: dict[int, int] = {}
        """For each of this step's draws, the call of the run that used it."""
        self._before: list[int] = []

    def following(self, step: int, draw: int, call: int) -> Iterator[tuple[Place, Tensor]]:
        """The places and rows of the batches after number `draw`, which is being used now."""
        if step != self._step:
            self._step, self._before, self._calls = step, list(self._calls.values()), {}
        self._calls.setdefault(draw, call)
        pattern = self._before if len(self._before) >= len(self._calls) else list(self._calls.values())
        positions = (divmod(each, len(pattern)) for each in itertools.count(len(self._calls)))
        return (
            (("step", step + steps, pattern[position]), self._batch(number))
            for number, (steps, position) in enumerate(positions, draw + 1)
        )
