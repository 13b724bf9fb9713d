"""One chunk's losses and metrics, each weighted by the chunk's share of the batch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from paceline_trainers.engine.distributed.gradients import SCALARS
from paceline_trainers.engine.errors import TrainingError
from paceline_trainers.engine.parts import Losses
from paceline_trainers.engine.reporting.metrics import FLAGS

FIRST_LOSS = len(FLAGS) + 1
"""The scalars of an update are the flags, the denominator, the losses and the metrics, in that order."""

Backward = Callable[[str, Tensor, bool], None]
"""Takes a part's name, its weighted loss, and whether to keep the graph."""


class ScalarNames(NamedTuple):
    """What an update's scalars stand for."""

    losses: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()
    has_denominator: bool = False


class ChunkTotals:
    """For a chunk with `rows` of the batch's rows; with 0, it only notes names. `earlier` is the chunk before's."""

    def __init__(self, rows: int, batch_rows: int, zero: Tensor, earlier: ScalarNames) -> None:
        self._counts, self._batch_rows, self._share = bool(rows), batch_rows, rows / batch_rows
        self._zero, self._earlier = zero, earlier
        self._losses, self._metrics = dict.fromkeys(earlier.losses, zero), dict.fromkeys(earlier.metrics, zero)
        self._denominator: Tensor | None = None

    def add(self, piece: Losses, backward: Backward) -> None:
        self._losses = self._losses or dict.fromkeys(piece.parts, self._zero)
        if piece.denominator is not None:
            self._denominator = piece.denominator.detach().float() * (self._counts / self._batch_rows)
        weight = self._share if self._denominator is None else self._denominator
        for position, (name, loss) in enumerate(piece.parts.items(), start=1):
            if name not in self._losses:
                raise TrainingError("user_code", f'an objective\'s first losses must include "{name}"')
            if self._counts:
                if piece.denominator is not None:  # a mean over nothing is NaN, and must count as nothing
                    loss = torch.where(piece.denominator > 0, loss, 0.0)
                weighted = loss.float() if isinstance(weight, float) and weight == 1 else loss.float() * weight
                backward(name, weighted, position < len(piece.parts))
                self._losses[name] = self._added(self._losses[name], weighted, 1.0)
        for name, value in piece.metrics.items():
            total = self._metrics.get(name, self._zero)
            self._metrics[name] = self._added(total, value, self._share) if self._counts else total

    def _added(self, total: Tensor, value: Tensor, share: float) -> Tensor:
        value = value.detach().float()  # most batches are one chunk, and need no arithmetic
        return value if total is self._zero and share == 1 else total.add(value, alpha=share)

    def finish(self, plain_denominator: Tensor) -> tuple[ScalarNames, list[Tensor]]:
        """The scalars have no flag raised. `plain_denominator` stands in if the objective gave none."""
        if not self._losses:
            raise TrainingError("user_code", "the objective gave no losses")
        if FIRST_LOSS + len(self._losses) + len(self._metrics) > SCALARS:
            raise TrainingError("user_code", f"an update may have {SCALARS - FIRST_LOSS} losses and metrics")
        metrics = self._metrics if self._earlier.metrics else dict(sorted(self._metrics.items()))
        own = self._denominator
        layout = ScalarNames(tuple(self._losses), tuple(metrics), own is not None or self._earlier.has_denominator)
        first = [*[self._zero] * len(FLAGS), plain_denominator if own is None else own]
        return layout, [*first, *self._losses.values(), *metrics.values()]
