"""One update: accumulate gradients over this rank's chunks, add up those of all ranks, and step the optimizers."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from paceline_trainers.engine.errors import TrainingError
from paceline_trainers.engine.gradients import SCALARS, GradientBuffer
from paceline_trainers.engine.metrics import FLAGS, UpdateResult
from paceline_trainers.engine.parts import Gate, Losses

FIRST_LOSS = len(FLAGS) + 1
"""The scalars of an update are the flags, the denominator, the losses and the metrics, in that order."""


class GradientAccumulator:
    """Lasts for one update, on a batch of `rows` rows in `chunks` chunks. `constants` are 0 and 1 on the device."""

    _buffer: GradientBuffer
    _scalars: Tensor

    def __init__(
        self,
        rows: int,
        chunks: int,
        buffer_for: Callable[[tuple[str, ...]], GradientBuffer],
        constants: Iterable[Tensor],
    ) -> None:
        self._rows, self._chunks = rows, chunks
        self._buffer_for = buffer_for
        self._zero, self._one = constants
        # These three are the latest chunk's.
        self._losses: dict[str, Tensor] = {}
        self._metrics: dict[str, Tensor] = {}
        self._denominator = self._zero
        self._has_denominator = False

    def add_chunk(self, pieces: Iterable[tuple[Losses, bool]], index: int | None, rows: int, is_last: bool) -> None:
        """Backpropagate a chunk's losses, weighted by its share of the batch. With no `index`, only note the names."""
        counts, known = index is not None, list(self._metrics)
        if self._losses:
            self._hand_over([self._zero] * len(FLAGS))
            self._buffer.close_subtrees()
        self._losses, self._metrics = (dict.fromkeys(each, self._zero) for each in (self._losses, self._metrics))
        share, own, begun = rows * counts / self._rows, None, False
        for piece, is_only in pieces:
            if not self._losses:
                self._buffer = self._buffer_for(tuple(piece.parts))
                self._losses = dict.fromkeys(piece.parts, self._zero)
            if not begun:
                self._buffer.begin_chunk(index, self._chunks, is_only)
                begun = True
            if is_only and is_last:
                self._buffer.expect_last_pass()
            if piece.denominator is not None:
                own, self._has_denominator = piece.denominator.detach().float() * (counts / self._rows), True
            self._backward(piece, share if own is None else own, counts)
            for name, value in piece.metrics.items() if counts else dict.fromkeys(piece.metrics, self._zero).items():
                self._metrics[name] = self._added(self._metrics.get(name, self._zero), value, share)
        if not self._losses:
            raise TrainingError("user_code", "the objective gave no losses")
        if not begun:
            self._buffer.begin_chunk(index, self._chunks, False)
        self._metrics = self._metrics if known else dict(sorted(self._metrics.items()))
        self._denominator = own if own is not None else self._one if index == 0 else self._zero

    def _hand_over(self, flags: list[Tensor]) -> int:
        own = [*flags, self._denominator, *self._losses.values(), *self._metrics.values()]
        if len(own) > SCALARS:
            raise TrainingError("user_code", f"an update may have {SCALARS - FIRST_LOSS} losses and metrics")
        self._buffer.add_scalars(own)
        return len(own)

    def all_reduce(self, flags: Iterable[bool]) -> dict[str, Tensor]:
        """Sum everything over the ranks, and return the whole batch's losses and metrics."""
        count = self._hand_over([self._one if flag else self._zero for flag in flags])
        self._scalars = scalars = self._buffer.scalars[:count]
        self._buffer.reduce()
        if self._has_denominator:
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
