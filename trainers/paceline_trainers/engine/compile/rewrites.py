"""Other ways to write a few operations, from which Inductor makes faster code for a CPU.

Each gives the values of torch's own operation, up to rounding, and in the same layout, on which later views rely. One
that returns NotImplemented leaves its operation as it is. A change here changes the bits of jobs that are paused.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils._pytree import tree_any_only, tree_map_only

aten = torch.ops.aten

THIN = 16
"""MKL takes up to ten times as long for a product with fewer columns than this as for its transpose."""


def rewritten(graph: Callable[..., Any], inputs: Sequence[Tensor]) -> fx.GraphModule:
    table: dict[Any, Callable[..., Any]] = {
        aten.mm.default: _product,
        aten.bmm.default: _product,
        aten.addmm.default: _product_with_bias,
        aten.baddbmm.default: _product_with_bias,
        aten._unsafe_view.default: _reshaped_copy,
        aten.max_pool2d_with_indices.default: _max_pool,
        aten.max_pool2d_with_indices_backward.default: _max_pool_backward,
        aten.native_group_norm.default: _group_norm,
        aten.native_group_norm_backward.default: _group_norm_backward,
    }
    if not has_bf16():
        products = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.convolution, aten.convolution_backward)
        table |= {each.default: partial(_in_fp32, each.default, table.get(each.default)) for each in products}
    return make_fx(graph, table, tracing_mode="fake")(*inputs)


def has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _in_fp32(operation: Callable[..., Any], otherwise: Callable[..., Any] | None, *args: Any, **named: Any) -> Any:
    """Instructions for bf16 also add their products up in fp32. Without them, torch takes over ten times as long."""
    if not tree_any_only(Tensor, lambda each: each.dtype == torch.bfloat16, args):
        return otherwise(*args, **named) if otherwise else NotImplemented
    return tree_map_only(Tensor, Tensor.bfloat16, operation(*tree_map_only(Tensor, Tensor.float, args), **named))


def _product(left: Tensor, right: Tensor) -> Any:
    if not 1 < right.shape[-1] < THIN <= left.shape[-2]:
        return NotImplemented
    return _stored((aten.mm if left.dim() == 2 else aten.bmm)(right.mT, left.mT).mT.contiguous())


def _product_with_bias(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    product = NotImplemented if factors else _product(left, right)
    return product if product is NotImplemented else product + bias


def _is_channels_last(images: Tensor) -> bool:
    return images.dim() == 4 and not images.is_contiguous() and images.permute(0, 2, 3, 1).is_contiguous()


def _stored(values: Tensor) -> Tensor:
    """Inductor writes this to memory once, where it would compute it again for each element that reads it."""
    from torch._inductor.inductor_prims import force_stride_order  # a job whose step is in the cache needs no Inductor

    stored: Tensor = force_stride_order(values, values.stride())
    return stored


def _reshaped_copy(copy: Tensor, shape: Sequence[int]) -> Tensor:
    """Code that reads through such a copy divides its indices, and so is not vectorised."""
    return _stored(copy).view(shape)


def _windows(
    images: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Tensor | None:
    """As (images, rows, height of a window, columns, width of a window, channels), if they tile the image."""
    if not _is_channels_last(images) or list(stride or kernel) != list(kernel) or any(padding) or max(dilation) > 1:
        return None
    (count, channels, height, width), tall, wide = images.shape, kernel[0], kernel[-1]
    rows, columns = (math.ceil(each) if ceil_mode else math.floor(each) for each in (height / tall, width / wide))
    margins = (0, 0, 0, columns * wide - width, 0, rows * tall - height)
    whole = functional.pad(images.permute(0, 2, 3, 1), margins, value=-math.inf)
    return whole.reshape(count, rows, tall, columns, wide, channels)


def _largest(windows: Tensor) -> tuple[Tensor, Tensor]:
    """Each window's largest value, and the first place in the window that has it."""
    cells = [cell for row in windows.unbind(2) for cell in row.unbind(3)]
    largest = reduce(torch.maximum, cells)
    place = torch.full_like(largest, len(cells) - 1, dtype=torch.float32)
    for number in reversed(range(len(cells) - 1)):
        place = torch.where(cells[number] == largest, number, place)
    return largest, place


def _max_pool(images: Tensor, *options: Any) -> Any:
    if (windows := _windows(images, *options)) is None:
        return NotImplemented
    (_, rows, tall, columns, wide, _), (largest, place) = windows.shape, _largest(windows)
    row = torch.arange(rows).view(-1, 1, 1) * tall + place.long() // wide
    column = torch.arange(columns).view(-1, 1) * wide + place.long() % wide
    return _stored(largest.contiguous()).permute(0, 3, 1, 2), (row * images.shape[3] + column).permute(0, 3, 1, 2)


def _max_pool_backward(gradient: Tensor, images: Tensor, *options: Any) -> Any:
    """Inductor's own scatters the gradient by its indices, one number at a time."""
    if (windows := _windows(images, *options[:-1])) is None:
        return NotImplemented
    count, rows, tall, columns, wide, channels = windows.shape
    place, gradient = (
        _stored(each.contiguous())[:, :, None, :, None] for each in (_largest(windows)[1], gradient.permute(0, 2, 3, 1))
    )
    places = torch.arange(tall * wide, dtype=torch.float32).view(tall, 1, wide, 1)
    spread = _stored(torch.where(place == places, gradient, 0).contiguous())
    margins = (0, 0, 0, images.shape[3] - columns * wide, 0, images.shape[2] - rows * tall)
    return functional.pad(spread.view(count, rows * tall, columns * wide, channels), margins).permute(0, 3, 1, 2)


def _by_group(by_channel: Tensor, groups: int) -> Tensor:
    return by_channel.reshape(len(by_channel), groups, -1).mean(2)


def _by_channel(by_group: Tensor, channels: int) -> Tensor:
    return _stored(by_group.repeat_interleave(channels // by_group.shape[1], 1).contiguous())[:, :, None, None]


def _group_norm(images: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any) -> Any:
    """Each channel is summed first. A group has too few channels side by side to fill a vector register."""
    if not _is_channels_last(images) or weight is None or bias is None:
        return NotImplemented
    _, channels, _, groups, epsilon = options
    mean = _by_group(images.float().mean((2, 3)), groups)
    centred = images - _by_channel(mean, channels)
    scale = (_by_group(centred.square().mean((2, 3)), groups) + epsilon).rsqrt()
    normalised = centred * _by_channel(scale, channels) * weight[:, None, None] + bias[:, None, None]
    return normalised.to(images.dtype), mean.to(weight.dtype), scale.to(weight.dtype)


def _group_norm_backward(
    gradient: Tensor, images: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, *options: Any
) -> Any:
    if not _is_channels_last(images) or weight is None:
        return NotImplemented
    _, channels, pixels, groups, wanted = options
    gradient = _stored(gradient.contiguous(memory_format=torch.channels_last)).float()
    scale = _by_channel(scale.float(), channels)
    unit = (images - _by_channel(mean.float(), channels)) * scale
    of_weight, of_bias = (gradient * unit).sum((2, 3)), gradient.sum((2, 3))
    slope, shift = (_by_channel(_by_group(each * weight, groups) / pixels, channels) for each in (of_weight, of_bias))
    of_images = (gradient * weight[:, None, None] - unit * slope - shift) * scale
    found = of_images.to(images.dtype), of_weight.sum(0).to(weight.dtype), of_bias.sum(0).to(weight.dtype)
    return tuple(each if is_wanted else None for each, is_wanted in zip(found, wanted, strict=True))
