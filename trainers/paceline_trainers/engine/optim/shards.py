"""Optimizer state sharding (ZeRO stage 1): each rank keeps the state of one slice of the weights, and steps that."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from paceline_trainers.engine.distributed.group import Group

ALIGNMENT = 64
"""A weight is cut only at a multiple of this. Each number then meets the same vector or scalar code as without."""


def _in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided([tensor.numel()], [1])


class Shards:
    """Its `state_dict` is that of an optimizer of the whole weights, so a checkpoint suits any number of ranks."""

    optimizer: Any
    """Of the parameters in `own_groups`."""

    def __init__(self, groups: Sequence[Sequence[Tensor]], group: Group) -> None:
        self._group, self._groups = group, groups
        self._weights = weights = [each for members in groups for each in members]
        *self._offsets, total = itertools.accumulate((each.numel() for each in weights), initial=0)
        self._cuts = [self._aligned(rank * total // group.size) for rank in range(group.size)] + [total]
        self._pieces = {
            number: nn.Parameter(_in_memory_order(weights[number])[part])
            for number in range(len(weights))
            if (part := self._part_of(number, group.rank)).start < part.stop
        }
        # With one of these in each group, every rank knows the state's keys and its counters.
        self._witnesses = [nn.Parameter(torch.zeros(2, device=group.device)) for _ in groups]
        for witness in self._witnesses:
            witness.grad = torch.zeros_like(witness)
        self.own_groups = [
            [witness, *(self._pieces[number] for number in numbers if number in self._pieces)]
            for witness, numbers in zip(self._witnesses, self._numbers(), strict=True)
        ]
        self._gradient: Tensor | None = None
        self._slots: list[Tensor] = []

    def _aligned(self, cut: int) -> int:
        start = max(offset for offset in self._offsets if offset <= cut)
        return cut - (cut - start) % ALIGNMENT

    def _part_of(self, number: int, rank: int) -> slice:
        offset, size = self._offsets[number], self._weights[number].numel()
        return slice(*(min(max(cut - offset, 0), size) for cut in self._cuts[rank : rank + 2]))

    def _numbers(self) -> Iterator[range]:
        """Of the weights in each group."""
        ends = itertools.accumulate(map(len, self._groups), initial=0)
        return itertools.starmap(range, itertools.pairwise(ends))

    def use(self, gradient: Tensor) -> None:
        """Step on this flat gradient of all the weights."""
        if gradient is not self._gradient:
            self._gradient, self._slots = gradient, list(gradient.split([each.numel() for each in self._weights]))
            for number, piece in self._pieces.items():
                piece.grad = self._slots[number][self._part_of(number, self._group.rank)]

    def share_weights(self) -> None:
        """After a step, give every rank every slice. They travel in the gradient's memory."""
        assert self._gradient is not None
        for piece in self._pieces.values():
            assert piece.grad is not None
            piece.grad.copy_(piece.detach())
        for rank, (start, stop) in enumerate(itertools.pairwise(self._cuts)):
            if start < stop:
                self._group.broadcast(self._gradient[start:stop], rank)
        torch._foreach_copy_(list(map(_in_memory_order, self._weights)), self._slots)

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this. Only rank 0 gets the tensors, on the host."""
        state, groups = {}, self.optimizer.state_dict()["param_groups"]
        for witness, numbers in zip(self._witnesses, self._numbers(), strict=True):
            if known := self.optimizer.state.get(witness):
                for number in numbers:
                    state[number] = {
                        key: self._gathered(number, key) if is_by_weight(key, value) else value
                        for key, value in known.items()
                    }
        groups = [each | {"params": list(numbers)} for each, numbers in zip(groups, self._numbers(), strict=True)]
        return {"state": state, "param_groups": groups}

    def _gathered(self, number: int, key: str) -> Tensor | None:
        weight, own_rank = self._weights[number], self._group.rank
        whole = None if own_rank else torch.empty_like(weight, device="cpu")
        for rank in range(self._group.size):
            if size := (part := self._part_of(number, rank)).stop - part.start:
                piece = self.optimizer.state[self._pieces[number]][key] if rank == own_rank else weight.new_empty(size)
                if rank:
                    self._group.broadcast(piece, rank)
                if whole is not None:
                    _in_memory_order(whole)[part] = piece
        return whole

    def load_state_dict(self, stored: Mapping[str, Any]) -> None:
        state, groups, places = {}, [], itertools.count()
        for options, numbers in zip(stored["param_groups"], self._numbers(), strict=True):
            members = {next(places): each for each in (None, *(number for number in numbers if number in self._pieces))}
            groups.append(options | {"params": list(members)})
            for place, number in members.items():
                if known := stored["state"].get(numbers[0] if number is None else number):
                    state[place] = {key: self._own(number, key, value) for key, value in known.items()}
        self.optimizer.load_state_dict({"state": state, "param_groups": groups})

    def _own(self, number: int | None, key: str, value: Any) -> Any:
        if not is_by_weight(key, value):
            return copy.deepcopy(value)
        if number is None:
            return torch.zeros(2)
        laid_out = torch.empty_like(self._weights[number], device="cpu").copy_(value)
        return _in_memory_order(laid_out)[self._part_of(number, self._group.rank)].clone()


def is_by_weight(key: str, value: object) -> bool:
    return key != "step" and value is not None
