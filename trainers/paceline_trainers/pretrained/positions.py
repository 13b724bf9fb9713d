"""Lets a vision transformer train its resized position embeddings on a GPU with deterministic kernels.

Models such as DINOv2 resize them bicubically in each forward pass, and CUDA has no deterministic backward for that.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def resize_positions_deterministically(model: nn.Module) -> None:
    for module in model.modules():
        if callable(method := getattr(module, "interpolate_pos_encoding", None)):
            vars(module)["interpolate_pos_encoding"] = partial(_within_mode, method)


def _within_mode(method: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
    if not torch.is_grad_enabled():
        return method(*arguments, **options)
    with _BicubicByProducts():
        return method(*arguments, **options)


class _BicubicByProducts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func is functional.interpolate and options.get("mode") == "bicubic" and args[0].requires_grad:
            return _Resize.apply(args[0], options)  # type: ignore[no-untyped-call]
        return func(*args, **options)


class _Resize(torch.autograd.Function):
    """Resizing is linear, and acts on each axis by itself. So its backward pass is two products of matrices."""

    @staticmethod
    def forward(context: Any, grid: Tensor, options: dict[str, Any]) -> Tensor:
        height, width = grid.shape[-2:]
        resize: Callable[[Tensor], Tensor] = partial(functional.interpolate, **options)
        # Each channel is one row, or one column, of ones. The weights along the other axis add up to 1.
        rows = resize(torch.eye(height).to(grid)[None, :, :, None].expand(-1, -1, -1, width))[0, :, :, 0]
        columns = resize(torch.eye(width).to(grid)[None, :, None, :].expand(-1, -1, height, -1))[0, :, 0, :]
        context.save_for_backward(rows, columns)  # (height, new height) and (width, new width)
        return resize(grid)

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None]:
        rows, columns = context.saved_tensors
        return rows @ slope @ columns.T, None
