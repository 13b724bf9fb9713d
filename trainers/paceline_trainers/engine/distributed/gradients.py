"""Adds up an update's gradients and scalars, over its chunks and over the ranks, in the order of `summation`."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from paceline_trainers.engine.distributed.group import Group
from paceline_trainers.engine.distributed.shared_memory import SharedRows
from paceline_trainers.engine.distributed.summation import Add, finish, share_of, subtrees, subtrees_by_rank
from paceline_trainers.engine.optim.optimizers import PartOptimizer

SCALARS = 64
BUCKET_BYTES = 25 << 20


class _PartialSum:
    """One flat tensor, with a view for each parameter. Its length divides among the ranks."""

    def __init__(self, parts: Sequence[PartOptimizer], group: Group) -> None:
        sizes = [sum(each.numel() for each in part.parameters) for part in parts]
        padding = -(SCALARS + sum(sizes)) % group.size
        self.flat = torch.zeros(SCALARS + sum(sizes) + padding, device=group.device)
        self.scalars, *self.gradients, _ = self.flat.split([SCALARS, *sizes, padding])
        self.unpadded = self.flat[: SCALARS + sum(sizes)]
        self.views = {
            # The parameter's own strides: a fused optimizer walks both in the order of memory.
            part.name: [
                piece.as_strided(each.shape, each.stride())
                for each, piece in zip(part.parameters, flat.split([p.numel() for p in part.parameters]), strict=True)
            ]
            for part, flat in zip(parts, self.gradients, strict=True)
        }
        self._pairs = [pair for part in parts for pair in zip(part.parameters, self.views[part.name], strict=True)]

    def become_grads(self) -> None:
        for parameter, view in self._pairs:
            if parameter.grad is not view:
                parameter.grad = view


class GradientBuffer:
    """A stack of partial sums, one for each subtree that is still open. The first ends up with the whole batch's.

    A small buffer is filled from `autograd.grad` and shared in one go. A large one is filled in place by `backward`,
    and each bucket is sent once the last backward pass has filled it. The buckets' order is fixed, on all ranks.
    """

    def __init__(self, parts: Sequence[PartOptimizer], group: Group) -> None:
        self.parts = parts
        self._group = group
        self._stack = [whole := _PartialSum(parts, group)]
        self.scalars, self.gradients = whole.scalars, whole.gradients
        self.slots = self.scalars.unbind()
        """A view of each of the scalars."""
        self._parameters = {part.name: part.parameters for part in parts}
        self._is_small = whole.flat.nbytes < BUCKET_BYTES
        # A sparse gradient is added a row at a time, which rounds differently from adding its sum.
        self._has_sparse = any(getattr(each, "sparse", False) for part in parts for each in part.module.modules())
        self._shared = SharedRows(group) if self._is_small else None
        self._stale: set[str] = set()
        """The parts for which the sum that is being filled still holds older gradients."""
        self._chunks = self._filling = self._open = self._sent = 0
        """The batch's chunks, the place in the stack that is being filled, and the stack's height after this chunk."""
        self._is_fresh = True
        self._buckets: list[slice] = []
        self._members: list[int] = []
        self._awaited: list[int] = []
        self._received: list[Tensor] = []
        self._divide([each for part in parts for each in part.parameters])

    def _divide(self, parameters: Sequence[Tensor]) -> None:
        """Cut buckets from the end, where the backward pass begins. The last holds the scalars, and cannot go early."""
        start, end = SCALARS + sum(each.numel() for each in parameters), len(self._stack[0].flat)
        members: list[Tensor] = []
        for parameter in reversed(parameters[1:] if self._group.size > 1 else ()):
            start -= parameter.numel()
            members.append(parameter)
            if 4 * (end - start) >= BUCKET_BYTES:
                for member in members:
                    member.register_post_accumulate_grad_hook(partial(self._filled, len(self._buckets)))
                self._buckets.append(slice(start + -start % self._group.size, end))
                self._members.append(len(members))
                end, members = self._buckets[-1].start, []
        self._buckets.append(slice(0, end))

    def begin_chunk(self, index: int | None, chunks: int, is_one_pass: bool) -> None:
        """For chunk number `index` of `chunks`, or with None on a rank that has none."""
        self._chunks, self._sent, before, self._open = chunks, 0, 0, 1
        if index is not None and chunks > 1:
            first = share_of(self._group.rank, self._group.size, chunks).start
            before, self._open = (len(subtrees(first, stop, (0, chunks))) for stop in (index, index + 1))
        # A right leaf's gradient can go straight into its sibling's sum, if it comes in one piece.
        self._is_fresh = self._open > before or not is_one_pass or self._has_sparse
        self._filling = before if self._is_fresh else before - 1
        if self._filling == len(self._stack):
            self._stack.append(_PartialSum(self.parts, self._group))
        self._stale = set(self._parameters) if self._is_fresh else set()
        if not self._is_small:
            self._clear()
            self._stack[self._filling].become_grads()

    def add(self, part: str, loss: Tensor, retain_graph: bool) -> None:
        """Add the gradient of `loss` to this part's, and to no other."""
        parameters, views = self._parameters[part], self._stack[self._filling].views[part]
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

    def add_scalars(self, values: list[Tensor]) -> None:
        """Once for each chunk, after its gradients."""
        scalars = self._stack[self._filling].scalars
        if self._stale:
            self._clear()
        if not self._is_fresh:
            scalars[: len(values)].add_(torch.stack(values))
            return
        if self._chunks > 1:  # a later chunk may have more metrics
            scalars.zero_()
        torch.stack(values, out=scalars[: len(values)])

    def add_whole(self, flat: Tensor) -> None:
        """In place of `add` and `add_scalars`."""
        own = self._stack[self._filling].unpadded
        if self._is_fresh:
            own.copy_(flat)
        else:
            own.add_(flat)
        self._stale.clear()

    def raise_flags(self, flags: Tensor) -> None:
        """After a rank's last chunk."""
        self._stack[self._filling].scalars[: len(flags)].add_(flags)

    def _clear(self) -> None:
        for part, gradient in zip(self.parts, self._stack[self._filling].gradients, strict=True):
            if part.name in self._stale:
                gradient.zero_()
        self._stale.clear()

    def close_subtrees(self, bucket: slice = slice(None)) -> None:
        """Add up the subtrees that the chunk has completed. For a rank's last chunk, `reduce` does this."""
        for place in range(self._filling, self._open - 1, -1):
            self._stack[place - 1].flat[bucket].add_(self._stack[place].flat[bucket])

    def expect_last_pass(self) -> None:
        self._awaited = list(self._members)

    def _filled(self, bucket: int, _: Tensor) -> None:
        if self._awaited:
            self._awaited[bucket] -= 1
            while self._awaited[self._sent : self._sent + 1] == [0]:
                self._send_next()

    def _send_next(self) -> None:
        bucket, ranks = self._buckets[self._sent], self._group.size
        self._sent += 1
        self.close_subtrees(bucket)
        own, counts = [each.flat[bucket] for each in self._stack[: self._open]], self._counts()
        sent = [count or 1 for count in counts]
        if self._shared and (gathered := self._shared.gather(own, sent)) is not None:
            own[0].copy_(self._finish(gathered, torch.add))
        elif sum(counts) <= 2:  # two numbers have only one sum, in whichever order the backend adds them and the zeros
            self._group.begin_sum(own[0])
        else:  # each rank gets one slice of every subtree
            slices = own[0] if len(own) == 1 else torch.stack([each.view(ranks, -1) for each in own], 1)
            rows = slices.view(ranks * len(own), -1)
            self._received.append(self._group.begin_exchange(rows, sent))

    def _counts(self) -> list[int]:
        return list(map(len, subtrees_by_rank(self._group.size, self._chunks)))

    def reduce(self) -> None:
        """Give every rank the sums of the whole batch, in `gradients` and `scalars`, and as each parameter's `grad`."""
        self._awaited = []
        if self._group.size == 1:
            self.close_subtrees()
        else:
            while self._sent < len(self._buckets):
                self._send_next()
            self._group.finish_sums()
            for bucket, rows in zip(self._buckets, self._received, strict=False):
                self._group.join_slices(self._finish(rows), self._stack[0].flat[bucket])
            self._received = []
        self._stack[0].become_grads()

    def _finish(self, rows: Tensor, add: Add = Tensor.add_) -> Tensor:
        """A rank with no chunk has sent zeros, and its flags."""
        owners = [tree for each in subtrees_by_rank(self._group.size, self._chunks) for tree in each or [None]]
        total = finish({tree: row for tree, row in zip(owners, rows, strict=True) if tree}, (0, self._chunks), add)
        for idle in (row for tree, row in zip(owners, rows, strict=True) if not tree):
            total = add(total, idle)
        return total
