"""One update: accumulate gradients over this rank's chunks, add up those of all ranks, and step the optimizers."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from paceline_trainers.engine.distributed.gradients import GradientBuffer
from paceline_trainers.engine.distributed.sliced_gradients import SlicedGradients
from paceline_trainers.engine.parts import Gate, Losses
from paceline_trainers.engine.reporting.metrics import FLAGS, UpdateResult
from paceline_trainers.engine.totals import FIRST_LOSS, ChunkTotals, ScalarNames


class GradientAccumulator:
    """Lasts for one update, on a batch of `rows` rows in `chunks` chunks. `constants` are 0 and 1 on the device."""

    _buffer: GradientBuffer | SlicedGradients

    def __init__(
        self,
        rows: int,
        chunks: int,
        buffer_for: Callable[[tuple[str, ...]], GradientBuffer | SlicedGradients],
        constants: Sequence[Tensor],
    ) -> None:
        self._rows, self._chunks = rows, chunks
        self._buffer_for = buffer_for
        self._zero, self._one = constants
        self._layout = ScalarNames()

    def plain_denominator(self, index: int | None) -> Tensor:
        """Over a batch's chunks, these add up to 1."""
        return self._one if index == 0 else self._zero

    def add_chunk(self, pieces: Iterable[tuple[Losses, bool]], index: int | None, rows: int, is_last: bool) -> None:
        """Backpropagate a chunk's losses. With no `index`, only note the names."""
        totals, begun = ChunkTotals(0 if index is None else rows, self._rows, self._zero, self._layout), False
        for piece, is_only in pieces:
            if not begun:
                self._begin_chunk(tuple(piece.parts), index, is_only)
                begun = True
            if is_only and is_last and isinstance(self._buffer, GradientBuffer):
                self._buffer.expect_last_pass()
            totals.add(piece, self._buffer.add)
        layout, scalars = totals.finish(self.plain_denominator(index))
        if not begun:
            self._begin_chunk(layout.losses, index, False)
        self._buffer.add_scalars(scalars)
        self._layout = layout

    def add_compiled_chunk(self, layout: ScalarNames, flat: Tensor, index: int) -> None:
        """`flat` has the chunk's scalars and gradients, as the buffer holds them."""
        self._begin_chunk(layout.losses, index, True)
        assert isinstance(self._buffer, GradientBuffer)
        self._buffer.add_whole(flat)
        self._layout = layout

    def _begin_chunk(self, parts: tuple[str, ...], index: int | None, is_one_pass: bool) -> None:
        if not self._layout.losses:
            self._buffer = self._buffer_for(parts)
        elif isinstance(self._buffer, GradientBuffer):
            self._buffer.close_subtrees()
        self._buffer.begin_chunk(index, self._chunks, is_one_pass)

    def all_reduce(self, flags: Sequence[bool]) -> dict[str, Tensor]:
        """Sum everything over the ranks, and return the whole batch's losses and metrics."""
        buffer, (losses, metrics, has_denominator) = self._buffer, self._layout
        if any(flags):
            buffer.raise_flags(torch.stack([self._one if flag else self._zero for flag in flags]))
        buffer.reduce()
        if has_denominator:
            total = buffer.slots[len(FLAGS)].clamp(min=1e-30)
            for summed in (*buffer.gradients, buffer.scalars[FIRST_LOSS:][: len(losses)]):
                summed.div_(total)
        return dict(zip(losses + metrics, buffer.slots[FIRST_LOSS:], strict=False))

    def step_optimizers(self, step: int, reduced: Mapping[str, Tensor], gate: Gate | None) -> UpdateResult:
        """Step each part, unless its gate is shut or its gradient has to be skipped."""
        buffer, (losses, metrics, _) = self._buffer, self._layout
        wanted, count = gate(reduced) if gate else {}, FIRST_LOSS + len(losses) + len(metrics)
        outcomes: list[Tensor | float] = []
        for part, gradient in zip(buffer.parts, buffer.gradients, strict=True):
            outcomes += [*part.step(gradient, reduced[part.name], wanted.get(part.name)), wanted.get(part.name, True)]
        values: Tensor | list[float]
        if buffer.scalars.is_cuda:
            on_device = [each if isinstance(each, Tensor) else self._one * each for each in outcomes]
            values = torch.cat([buffer.scalars[:count], torch.stack(on_device)])
        else:
            values = [*buffer.scalars.tolist()[:count], *map(float, outcomes)]
        rates = [part.rates for part in buffer.parts]
        return UpdateResult(step, self._rows, losses, rates, metrics, gate is not None, values)
