"""One update: accumulate gradients over this rank's chunks, all-reduce them, and step the optimizers."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from paceline_trainers.engine.errors import TrainingError
from paceline_trainers.engine.gradients import SCALARS, GradientBuffer
from paceline_trainers.engine.metrics import FLAGS, UpdateResult
from paceline_trainers.engine.parts import Gate, Losses

FIRST_LOSS = len(FLAGS) + 1
"""The scalars of an all-reduce are the flags, the denominator, the losses and the metrics, in that order."""


class GradientAccumulator:
    """Lasts for one update, on a batch of `rows` rows. `constants` are 0 and 1 on the device."""

    _buffer: GradientBuffer
    _scalars: Tensor

    def __init__(self, rows: int, buffer_for: Callable[[tuple[str, ...]], GradientBuffer], constants: Iterable[Tensor]):
        self._rows = rows
        self._buffer_for = buffer_for
        self._zero, self._one = constants
        self._losses: dict[str, Tensor] = {}
        self._metrics: dict[str, Tensor] = {}
        self._denominator: Tensor | None = None

    def add_chunk(self, pieces: Iterable[tuple[Losses, bool]], rows: int, is_last: bool) -> None:
        """Backpropagate a chunk's losses, weighted by its share of the batch. With no `rows`, only note their names."""
        share, own = rows / self._rows, None
        for piece, is_only in pieces:
            if not self._losses:
                self._buffer = self._buffer_for(tuple(piece.parts))
                self._losses = dict.fromkeys(piece.parts, self._zero)
            if is_only and is_last:
                self._buffer.expect_last_pass()
            if piece.denominator is not None:
                own = piece.denominator.detach().float() * (bool(rows) / self._rows)
            self._backward(piece, share if own is None else own, counts=bool(rows))
            for name, value in piece.metrics.items():
                self._metrics[name] = self._added(self._metrics.get(name, self._zero), value, share)
        if own is not None:
            self._denominator = own if self._denominator is None else self._denominator + own

    def all_reduce(self, flags: Iterable[bool], rank: int) -> dict[str, Tensor]:
        """Sum everything over the ranks, and return the whole batch's losses and metrics."""
        if not self._losses:
            raise TrainingError("user_code", "the objective gave no losses")
        self._metrics = dict(sorted(self._metrics.items()))
        denominator = self._denominator if self._denominator is not None else self._zero if rank else self._one
        raised = [self._one if flag else self._zero for flag in flags]
        own = [*raised, denominator, *self._losses.values(), *self._metrics.values()]
        if len(own) > SCALARS:
            raise TrainingError("user_code", f"an update may have {SCALARS - FIRST_LOSS} losses and metrics")
        self._scalars = scalars = torch.stack(own, out=self._buffer.scalars[: len(own)])
        self._buffer.reduce()
        if self._denominator is not None:
            total = scalars[len(FLAGS)].clamp(min=1e-30)
            for summed in (*self._buffer.gradients, scalars[FIRST_LOSS:][: len(self._losses)]):
                summed.div_(total)
        return dict(zip([*self._losses, *self._metrics], scalars[FIRST_LOSS:].unbind(), strict=True))

    def step_optimizers(self, step: int, reduced: Mapping[str, Tensor], gate: Gate | None) -> UpdateResult:
        """Step each part, unless its gate is shut or its gradient has to be skipped."""
        parts, scalars, wanted = self._buffer.parts, self._scalars, gate(reduced) if gate else {}
        outcomes: list[Tensor] = []
        for part, gradient in zip(parts, self._buffer.gradients, strict=True):
            norm, sound = part.step(gradient, reduced[part.name], wanted.get(part.name))
            sound = sound if isinstance(sound, Tensor) else self._one if sound else self._zero
            outcomes += [norm, sound, wanted.get(part.name, self._one)]
        on_gpu, rates = scalars.is_cuda, [part.rates for part in parts]
        values = torch.cat([scalars, torch.stack(outcomes)]) if on_gpu else [*scalars.tolist(), *map(float, outcomes)]
        return UpdateResult(step, self._rows, list(self._losses), rates, list(self._metrics), gate is not None, values)

    def _backward(self, piece: Losses, weight: Tensor | float, counts: bool) -> None:
        for position, (name, loss) in enumerate(piece.parts.items(), start=1):
            if name not in self._losses:
                raise TrainingError("user_code", f'an objective\'s first losses must include "{name}"')
            if counts:
                if piece.denominator is not None:  # a mean over nothing is NaN, and must count as nothing
                    loss = torch.where(piece.denominator > 0, loss, 0.0)
                weighted = loss.float() if isinstance(weight, float) and weight == 1 else loss.float() * weight
                self._buffer.add(name, weighted, retain_graph=position < len(piece.parts))
                self._losses[name] = self._added(self._losses[name], weighted, 1.0)

    def _added(self, total: Tensor, value: Tensor, share: float) -> Tensor:
        value = value.detach().float()  # most batches are one chunk, and need no arithmetic
        return value if total is self._zero and share == 1 else total.add(value, alpha=share)
