"""The flat buffer that carries an update's gradients, losses, metrics and flags in one all-reduce."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline_trainers.engine.optimizers import PartOptimizer

SCALARS = 64


class GradientBuffer:
    """The parameters' gradients are views of this buffer, so that nothing is copied to reduce them."""

    def __init__(self, parts: Sequence[PartOptimizer], device: torch.device) -> None:
        self.parts = parts
        sizes = [[parameter.numel() for parameter in part.parameters] for part in parts]
        self.flat = torch.zeros(sum(map(sum, sizes)) + SCALARS, device=device)
        *self.gradients, self.scalars = self.flat.split([*map(sum, sizes), SCALARS])
        self._views: list[tuple[Tensor, Tensor]] = [
            # The parameter's own strides: a fused optimizer walks both in the order of memory.
            (parameter, piece.as_strided(parameter.shape, parameter.stride()))
            for part, gradient, each in zip(parts, self.gradients, sizes, strict=True)
            for parameter, piece in zip(part.parameters, gradient.split(each), strict=True)
        ]

    def begin(self) -> None:
        self.flat.zero_()
        for parameter, view in self._views:
            if parameter.grad is not view:
                parameter.grad = view
