"""Holds an update's gradients and scalars in one flat buffer, and all-reduces it, in buckets if it is large."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from paceline_trainers.engine.group import Group
from paceline_trainers.engine.optimizers import PartOptimizer

SCALARS = 64
BUCKET_BYTES = 25 << 20


class GradientBuffer:
    """Each parameter's `grad` is a view of this buffer, so that nothing is copied to all-reduce it.

    A small buffer is filled from `autograd.grad` and reduced in one call. A large one is filled in place by `backward`,
    and each bucket is reduced once the last backward pass has filled it. The buckets' order is fixed, on all ranks.
    """

    def __init__(self, parts: Sequence[PartOptimizer], group: Group) -> None:
        self.parts = parts
        self._group = group
        parameters = [parameter for part in parts for parameter in part.parameters]
        sizes = [parameter.numel() for parameter in parameters]
        self._flat = torch.zeros(SCALARS + sum(sizes), device=group.device)
        self.scalars, whole = self._flat.split([SCALARS, sum(sizes)])
        self.gradients = whole.split([sum(each.numel() for each in part.parameters) for part in parts])
        self._views: list[tuple[Tensor, Tensor]] = [
            # The parameter's own strides: a fused optimizer walks both in the order of memory.
            (parameter, piece.as_strided(parameter.shape, parameter.stride()))
            for parameter, piece in zip(parameters, whole.split(sizes), strict=True)
        ]
        views = iter(view for _, view in self._views)
        self._by_part = {part.name: (part.parameters, [next(views) for _ in part.parameters]) for part in parts}
        self._is_small = self._flat.nbytes < BUCKET_BYTES
        self._stale: set[str] = set()
        """The parts that still hold the last update's gradients."""
        self._buckets: list[Tensor] = []
        self._members: list[int] = []
        self._awaited: list[int] = []
        self._sent = 0
        if group.size > 1:
            self._divide(parameters)

    def _divide(self, parameters: Sequence[Tensor]) -> None:
        """Cut buckets from the end, where the backward pass begins. The last holds the scalars, and cannot go early."""
        start = end = len(self._flat)
        members: list[Tensor] = []
        for parameter in reversed(parameters[1:]):
            start -= parameter.numel()
            members.append(parameter)
            if (bucket := self._flat[start:end]).nbytes >= BUCKET_BYTES:
                for member in members:
                    member.register_post_accumulate_grad_hook(partial(self._filled, len(self._buckets)))
                self._buckets.append(bucket)
                self._members.append(len(members))
                end, members = start, []
        self._buckets.append(self._flat[:end])

    def begin(self) -> None:
        self._stale, self._sent = set(self._by_part), 0
        if not self._is_small:
            self._clear()
        for parameter, view in self._views:
            if parameter.grad is not view:
                parameter.grad = view

    def add(self, part: str, loss: Tensor, retain_graph: bool) -> None:
        """Add the gradient of `loss` to this part's, and to no other."""
        parameters, views = self._by_part[part]
        if not self._is_small:  # each is added as it comes, so that there are never two sets in memory
            loss.backward(inputs=parameters, retain_graph=retain_graph)
            return
        found = torch.autograd.grad(loss, parameters, retain_graph=retain_graph, allow_unused=True)
        if part in self._stale and all(each is not None and not each.is_sparse for each in found):
            self._stale.remove(part)
            torch._foreach_copy_(views, found)
            return
        self._clear()
        if used := [(view, each) for view, each in zip(views, found, strict=True) if each is not None]:
            torch._foreach_add_(*map(list, zip(*used, strict=True)))

    def _clear(self) -> None:
        for part, gradient in zip(self.parts, self.gradients, strict=True):
            if part.name in self._stale:
                gradient.zero_()
        self._stale.clear()

    def expect_last_pass(self) -> None:
        self._awaited = list(self._members)

    def _filled(self, bucket: int, _: Tensor) -> None:
        if self._awaited:
            self._awaited[bucket] -= 1
            while self._awaited[self._sent : self._sent + 1] == [0]:
                self._group.begin_sum(self._buckets[self._sent])
                self._sent += 1

    def reduce(self) -> None:
        self._awaited = []
        if self._stale:
            self._clear()
        for bucket in self._buckets[self._sent :]:
            self._group.begin_sum(bucket)
        self._group.finish_sums()
