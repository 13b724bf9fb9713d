"""`shard_weights`: torch's FSDP2 gathers, prefetches and frees the weights, and this keeps the ranks in step.

Each block is gathered for its own passes. All other weights are the root's, which is gathered whenever the trainer's
code runs. So that code may call any module directly.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh  # noqa: TID251
from torch.distributed.distributed_c10d import GroupMember  # noqa: TID251
from torch.distributed.fsdp import fully_shard  # noqa: TID251
from torch.utils._pytree import tree_map_only

from paceline_trainers.engine.deferred import filled_after
from paceline_trainers.engine.distributed.group import Group
from paceline_trainers.engine.distributed.recasting import recasting
from paceline_trainers.engine.distributed.slices import local, own_part
from paceline_trainers.engine.distributed.units import Unit, blocks_of
from paceline_trainers.engine.errors import TrainingError
from paceline_trainers.engine.parts import Losses

Result = TypeVar("Result")

_NOTHING = -1


def refusal(fault: str) -> TrainingError:
    return TrainingError("user_code", f"shard_weights: {fault}")


def _used_while_sliced(*_: object) -> NoReturn:
    raise refusal(
        "the trainer used a weight of which each rank has only a slice. Read a weight through its module each time, "
        "and use the weights of a member of a ModuleList or a Sequential only within that member's `forward`"
    )


class _Root(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], object]) -> tuple[object, list[Tensor]]:
        result = compute()
        return result, list(result.parts.values()) if isinstance(result, Losses) else []  # where FSDP2 can see them


def _convolve(convolve: Callable[..., Tensor], strides: tuple[int, ...], x: Tensor, weight: Tensor, bias: Any) -> Any:
    return convolve(x, weight.new_empty_strided(weight.shape, strides).copy_(weight), bias)


def _out_of_place(_module: nn.Module, _arguments: object, output: object) -> object:
    """A view that is later changed in place would lose the hook that gathers the block for its backward pass."""
    return tree_map_only(Tensor, lambda each: each.clone() if each.requires_grad and each._is_view() else each, output)


class ShardedWeights:
    """Cuts the weights of `model` in place, and moves them to the device a unit at a time."""

    def __init__(self, model: nn.Module, group: Group, own_code: bool) -> None:
        self._group, self._own_code = group, own_code
        # Elsewhere all chunks take one path, and the check would make a GPU wait at each block.
        self._checks_paths = own_code or any(getattr(each, "layerdrop", 0) for each in model.modules())
        self._depth, self._is_training, self._is_joint = 0, False, False
        before = dict(model.named_parameters())
        strides = {key: each.stride() for key, each in before.items()}
        _make_contiguous(model)

        self._blocks, self._root = blocks_of(model), _Root(model)
        mesh = DeviceMesh.from_group(GroupMember.WORLD, group.device.type)  # type: ignore[arg-type]
        with filled_after(self._root, group.device):
            for number, block in enumerate(self._blocks):
                block.register_forward_hook(_out_of_place)
                fully_shard(block, mesh=mesh, reshard_after_forward=True)
                block.register_forward_pre_hook(partial(self._before_block, number), prepend=True)
            root = fully_shard(self._root, mesh=mesh, reshard_after_forward=False)
        for module in model.modules():  # or `generate` would keep the ranks in step too, with collectives of its own
            vars(module).pop("_is_fsdp_managed_module", None)
        root.set_reshard_after_backward(False, recurse=False)
        has_weights = root._get_fsdp_state()._fsdp_param_group is not None
        self.units = [
            Unit(module, group, partial(self._announce, number))
            for number, module in enumerate([*self._blocks, *[root] * has_weights])
        ]
        self.strides: dict[Tensor, tuple[int, ...]] = {each: strides[key] for key, each in model.named_parameters()}
        """Those that each weight would have if it were whole, as they decide the order of some arithmetic."""
        for each in before.values():
            each.data = each.new_empty(0)
        for each in (*before.values(), *model.parameters()):
            if each.requires_grad:
                each.register_hook(_used_while_sliced)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """The ranks may call the model here as they like, for example to generate texts of unequal lengths."""
        with self._holding_root():
            yield
            self.settle()

    @contextmanager
    def training(self) -> Iterator[None]:
        """Here all ranks make the same passes, through `forward` and `backward`."""
        with self._holding_root():
            self._is_training = True
            for unit in self.units:
                unit.forget_passes()
            yield
            self._announce(len(self.units), False)
            self._is_training = False

    @contextmanager
    def joint(self) -> Iterator[None]:
        """For an objective of the whole batch, whose gradient by a block's weights would have to be kept whole."""
        with self._holding_root():
            self._is_joint = True
            yield
            self._is_joint = False

    @contextmanager
    def _holding_root(self) -> Iterator[None]:
        self.settle()
        self._root(lambda: None)
        self._depth += 1
        try:
            yield
        except RuntimeError as error:
            if "mixed torch.Tensor and DTensor" in str(error):
                _used_while_sliced()
            raise
        self._depth -= 1
        if not self._depth:
            self._release_root()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """For a change to the slices, which a gathered root would not see."""
        self._release_root()
        yield
        if self._depth:
            self._root(lambda: None)

    def _release_root(self) -> None:
        for unit in self.units[len(self._blocks) :]:
            for sliced, whole in unit.gathered() if self._own_code else ():  # it may have clamped them, say
                local(sliced).copy_(own_part(whole.detach(), sliced))
            unit.module.reshard()

    def forward(self, compute: Callable[..., Result], *arguments: object) -> Result:
        with recasting() if torch.is_autocast_enabled(self._group.device.type) else nullcontext():
            result: Result = self._root(lambda: compute(*arguments))[0]
        return result

    def backward(self, loss: Tensor) -> None:
        for unit in self.units:
            unit.is_backward = True
        loss.backward()
        for unit in self.units:
            unit.is_backward = False

    def settle(self) -> None:
        """Help to gather blocks until no rank wants another. This comes before any other collective."""
        while self._depth and self._blocks and self._take_turn(_NOTHING):
            pass

    def _before_block(self, number: int, *_: object) -> None:
        if self._is_joint:
            raise refusal("the objective of `update_jointly` calls a sharded layer; call that layer in `embed`")
        if not self._is_training:
            self._take_turn(number)

    def _take_turn(self, wanted: int) -> bool:
        asked = sorted(self._compare(wanted) - {_NOTHING})
        for number in asked:
            self.units[number].module.unshard()
            if number != wanted:
                self.units[number].module.reshard()
        return bool(asked)

    def _announce(self, number: int, is_sum: bool) -> None:
        """Ranks on different paths would join slices of different blocks, or wait for ever."""
        if self._is_training and self._checks_paths and len(self._compare(2 * number + is_sum)) > 1:
            raise refusal(
                "two chunks of a batch went through different layers, or made different numbers of passes. "
                "Call every layer for every chunk, and multiply by zero what you want to drop"
            )

    def _compare(self, value: int) -> set[int]:
        return set(self._group.gather(torch.tensor(value, device=self._group.device)).tolist())


def _make_contiguous(model: nn.Module) -> None:
    """As FSDP2 needs. A convolution gets its weight back in channels-last order, by which torch picks its kernel."""
    for module in model.modules():
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            plain = torch.empty(module.weight.shape, device="meta").stride()
            if (strides := module.weight.stride()) != plain:
                module._conv_forward = partial(_convolve, module._conv_forward, strides)  # type: ignore[method-assign]
                module.weight.data = module.weight.data.clone(memory_format=torch.contiguous_format)
    for key, each in model.named_parameters():
        if not each.ndim:
            raise refusal(f'"{key}" is a scalar, which has no rows to divide; give it the shape (1,)')
        if not each.is_contiguous():
            raise refusal(f'"{key}" is not contiguous in memory; call contiguous() on it')
