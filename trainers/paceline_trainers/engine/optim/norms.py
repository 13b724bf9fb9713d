"""The norm of a gradient, with the same bits whether or not its weights are sharded.

A kernel orders its sum by its tensor's shape and address. So a rank that has only some rows puts them in their place
in a tensor like the whole one, and runs the very kernel that the whole would get.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from paceline_trainers.engine.distributed.group import Group
from paceline_trainers.engine.distributed.slices import local, own_part
from paceline_trainers.engine.optim.shards import ALIGNMENT

BY_ROWS_FROM = 1 << 23
"""A gradient of so many numbers is summed a row at a time. A smaller one is quicker in one go, and cheap to join."""


def _rows(flat: Tensor, weight: Tensor) -> Tensor:
    return vector_norm(flat.view(len(weight), -1), dim=1) if weight.ndim > 1 and weight.numel() else flat


def whole_norm(gradient: Tensor, weights: Sequence[Tensor], by_rows: bool) -> Tensor:
    """Of the flat gradient of `weights`."""
    if by_rows:
        gradient = torch.cat(list(map(_rows, gradient.split([each.numel() for each in weights]), weights)))
    norm: Tensor = vector_norm(gradient)
    return norm


def sliced_norm(
    gradients: Sequence[Tensor],
    weights: Sequence[Tensor],
    strides: Sequence[Sequence[int]],
    by_rows: bool,
    group: Group,
) -> Tensor:
    """The same, from each rank's rows of each gradient. `strides` are those of the whole weights."""
    sizes = [each.numel() for each in weights]
    summed = gradients[0].new_zeros(sum(map(len, weights)) if by_rows else sum(sizes))
    room = summed.new_empty(max(sizes) + ALIGNMENT) if by_rows else summed
    offset = 0
    for gradient, weight, stride, rows in zip(
        gradients, weights, strides, summed.split(list(map(len, weights)) if by_rows else sizes), strict=True
    ):
        flat = room[offset % ALIGNMENT :][: weight.numel()] if by_rows else rows
        offset += weight.numel()
        if local(weight).numel():
            own_part(flat.as_strided(weight.shape, stride), weight).copy_(gradient)
            if by_rows:
                own_part(rows, weight).copy_(own_part(_rows(flat, weight), weight))
    group.sum(summed)  # exact: in each place, all ranks but one add zero
    norm: Tensor = vector_norm(summed)
    return norm
