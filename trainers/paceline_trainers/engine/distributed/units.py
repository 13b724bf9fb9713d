"""The units that FSDP2 gathers one at a time, and the two places where the engine steps into their backward pass."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from paceline_trainers.engine.distributed.group import Group
from paceline_trainers.engine.distributed.summation import Subtree, finish, subtrees

_LISTS = (nn.ModuleList, nn.Sequential)


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The outermost members of its lists, such as a transformer's layers, that share no weight and have a matrix."""

    def uses(module: nn.Module) -> Counter[Tensor]:
        return Counter(each for _, each in module.named_parameters(remove_duplicate=False))

    def members(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            is_member = isinstance(module, _LISTS) and not isinstance(child, (*_LISTS, nn.ModuleDict))
            yield from [child] if is_member else members(child)

    in_all = uses(model)
    return [
        block
        for block in members(model)
        if any(each.ndim > 1 for each in block.parameters())
        and all(in_all[each] == count for each, count in uses(block).items())
    ]


class Collective:
    """One of FSDP2's two, in the form that `set_custom_all_gather` and `set_custom_reduce_scatter` take."""

    def __init__(self, call: Callable[..., object]) -> None:
        self._call = call

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, **arguments: Any) -> object:
        return self._call(**arguments)


class Unit:
    """A module that `fully_shard` was applied to. `announce` is told of each collective before it begins.

    Its sum adds nothing on the wire. An all-to-all hands this rank its slice of each of a round's chunks, and those
    go through the tree of `summation`.
    """

    total: Tensor
    """This rank's slice of the batch's gradient: that of each of `trained` in turn, padded as FSDP2 pads it."""

    def __init__(self, module: Any, group: Group, announce: Callable[[bool], None]) -> None:
        self.module, self._group, self._announce = module, group, announce
        self._fsdp = fsdp = module._get_fsdp_state()._fsdp_param_group
        self._all_gather, self._post_backward = fsdp._all_gather_comm, fsdp.post_backward
        module.set_custom_all_gather(Collective(self._gather))
        module.set_custom_reduce_scatter(Collective(self._exchange))
        # FSDP2 has no setting for either of these.
        fsdp._register_post_backward_hook, fsdp.post_backward = self._watch_inputs, self._reduce
        self.is_backward = False
        """Whether the engine's own backward pass runs, and not one within an objective, as for a gradient penalty."""
        self._calls = 0
        """The forward passes whose backward pass is still to come."""
        self._round, self._chunks, self._is_one_pass = range(0), 0, True
        self._received: Tensor | None = None
        self._sums: dict[Subtree, Tensor] = {}

    @property
    def trained(self) -> list[Tensor]:
        return [each.sharded_param for each in self._fsdp.fsdp_params if each.sharded_param.requires_grad]

    def gathered(self) -> list[tuple[Tensor, Tensor]]:
        """Each sliced weight with its whole, if the unit is gathered."""
        held = self._fsdp.fsdp_params if self._fsdp.is_unsharded else ()
        return [(each.sharded_param, each.unsharded_param) for each in held]

    def _gather(self, **arguments: Any) -> object:
        self._announce(False)
        with self._group.talking():
            return self._all_gather(**arguments)

    def _watch_inputs(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """FSDP2 would put a node before the inputs, and their gradients would then add up in another order."""
        if torch.is_grad_enabled() and not self.is_backward:
            self._calls += 1
            if made := [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and each.grad_fn]:
                made[0].register_hook(self._passed)  # autograd runs the later nodes first, so all of the unit's
                # First of the hooks, as in FSDP2: this unit is then freed before the one that made its input gathers.
                hooks: Any = made[0]._backward_hooks
                hooks.update({key: hooks.pop(key) for key in list(hooks)[:-1]})
        return args, kwargs

    def _passed(self, _: Tensor) -> None:
        if self.is_backward and self._calls > 1:
            self._calls -= 1
        else:
            self._reduce()

    def _reduce(self) -> None:
        """FSDP2 leaves out a weight that this rank's chunk did not use, and takes no sparse gradient."""
        if not self.is_backward:
            return
        for _, whole in self.gathered() if self._calls else ():
            if whole.requires_grad and (whole.grad is None or whole.grad.is_sparse):
                whole.grad = torch.zeros_like(whole) if whole.grad is None else torch.zeros_like(whole).add_(whole.grad)
        self._calls = 0
        self._post_backward()
        for each in self.trained:
            each.grad = None  # a view of the output, which `_exchange` does not fill

    def _exchange(self, input_tensor: Tensor, **_: Any) -> None:
        self._announce(True)
        ranks = self._group.size
        rows = self._group.begin_exchange(input_tensor.view(ranks, -1), [1] * ranks)
        self._group.finish_sums()
        self._received = rows if self._received is None else self._received.add_(rows)
        if self._is_one_pass:
            self.end_round()

    def forget_passes(self) -> None:
        self._calls = 0

    def begin_round(self, counted: range, chunks: int, is_one_pass: bool) -> None:
        """The first ranks have the chunks `counted`, of the batch's `chunks`. What the others send is dropped."""
        self._round, self._chunks, self._is_one_pass = counted, chunks, is_one_pass

    def end_round(self) -> None:
        counted, rows, self._round, self._received = self._round, self._received, range(0), None
        if not (counted and len(self.total)):
            return
        rows = self.total.new_zeros(len(counted), len(self.total)) if rows is None else rows
        sums = self._sums | {(index, index + 1): row for index, row in zip(counted, rows, strict=False)}
        self._sums = {}
        for tree in subtrees(0, counted.stop, (0, self._chunks)):
            added = finish(sums, tree)  # in the memory of its first chunk
            if tree[0] >= counted.start:
                added = added.clone() if tree[0] else self.total.copy_(added)
            self._sums |= {tree: added} if counted.stop < self._chunks else {}
