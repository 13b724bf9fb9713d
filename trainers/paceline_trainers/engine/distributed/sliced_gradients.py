"""With `shard_weights`, this stands in for `GradientBuffer`. Each rank ends up with its rows of the same sums."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from paceline_trainers.engine.distributed.gradients import SCALARS
from paceline_trainers.engine.distributed.group import Group
from paceline_trainers.engine.distributed.slices import local
from paceline_trainers.engine.distributed.summation import finish
from paceline_trainers.engine.optim.optimizers import PartOptimizer

if TYPE_CHECKING:
    from paceline_trainers.engine.distributed.weights import ShardedWeights


class SlicedGradients:
    """In round r, rank k has the chunk r * ranks + k. Past the batch's last chunk, its work counts for nothing."""

    def __init__(self, part: PartOptimizer, weights: "ShardedWeights", group: Group) -> None:
        assert part.slices
        self.parts, self._weights, self._group = [part], weights, group
        self.scalars = torch.zeros(SCALARS, device=group.device)
        self.slots = self.scalars.unbind()
        sizes = [
            [math.ceil(len(each) / group.size) * each.shape[1:].numel() for each in unit.trained]
            for unit in weights.units
        ]
        self.gradients = [flat := torch.zeros(sum(map(sum, sizes)), device=group.device)]
        views = {}
        for unit, total, padded in zip(weights.units, flat.split(list(map(sum, sizes))), sizes, strict=True):
            unit.total = total
            for each, piece in zip(unit.trained, total.split(padded) if padded else (), strict=True):
                views[each] = piece[: local(each).numel()].view_as(local(each))
        part.slices.use(views)
        self._index, self._by_chunk = 0, torch.zeros(0)
        """Each chunk's scalars, and last the flags."""

    def begin_chunk(self, index: int | None, chunks: int, is_one_pass: bool) -> None:
        assert index is not None
        self._index, first = index, index - self._group.rank
        if not first:
            self._by_chunk = self.scalars.new_zeros(chunks + 1, SCALARS)
        for unit in self._weights.units:
            unit.begin_round(range(first, min(first + self._group.size, chunks)), chunks, is_one_pass)

    def add(self, part: str, loss: Tensor, retain_graph: bool) -> None:
        self._weights.backward(loss)

    def add_scalars(self, values: list[Tensor]) -> None:
        if self._index < len(self._by_chunk) - 1:
            self._by_chunk[self._index, : len(values)] = torch.stack(values)
        for unit in self._weights.units:
            unit.end_round()

    def raise_flags(self, flags: Tensor) -> None:
        self._by_chunk[-1, : len(flags)] = flags

    def reduce(self) -> None:
        self._group.sum(self._by_chunk)  # exact: for each chunk, all ranks but one add zero
        *rows, flags = self._by_chunk
        total = finish({(index, index + 1): row for index, row in enumerate(rows)}, (0, len(rows)))
        torch.add(total, flags, out=self.scalars)
