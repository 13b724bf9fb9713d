"""Autocast saves its bf16 copy of each weight for the backward pass, so a rank would end up with the whole model."""

from collections.abc import Callable

import torch
from torch import Tensor

Unpack = Callable[[], Tensor]


def recasting() -> torch.autograd.graph.saved_tensors_hooks:
    """Within this, such a copy is dropped, and made again once the backward pass has gathered the weight."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, lambda unpack: unpack())


def _pack(saved: Tensor) -> Unpack:
    cast = saved if saved._base is None else saved._base
    if (node := cast.grad_fn) and node.name() == "ToCopyBackward0":
        weight = getattr(node.next_functions[0][0], "variable", None)
        if isinstance(weight, torch.nn.Parameter) and weight.untyped_storage().size() and cast.shape == weight.shape:
            dtype, view = cast.dtype, (saved.shape, saved.stride(), saved.storage_offset())
            if (cast.stride(), cast.device, cast._version) == (weight.stride(), weight.device, 0):
                return lambda: weight.detach().to(dtype).as_strided(*view)
    kept, version = saved.detach(), saved._version

    def unpack() -> Tensor:
        if kept._version != version:  # autograd checks this only without hooks
            raise RuntimeError("a tensor that the backward pass needs has been changed by an in-place operation")
        return kept

    return unpack
