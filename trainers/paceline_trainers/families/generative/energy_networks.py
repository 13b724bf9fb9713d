"""The built-in energy networks. Their activations are smooth, as it is their gradients that draw samples."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from paceline.spec.training.networks import CnnSpec
from paceline_trainers.families.generative.networks import Shape, critic, halvings, stage
from paceline_trainers.networks import Chosen
from paceline_trainers.networks.cnn import channels_last
from paceline_trainers.networks.mlp import mlp

HE_GAIN = 2.4
"""About the square root of 6: it turns torch's first weights into He's, so that a signal keeps its size."""


def energy(spec: Chosen, shape: Shape) -> nn.Module:
    """From (rows, *shape) to (rows, 1)."""
    if isinstance(spec, CnnSpec):
        return channels_last(nn.Sequential(_Pyramid(spec, shape)))
    return critic(spec, shape, 1, nn.SiLU, HE_GAIN)


class _Pyramid(nn.Module):
    """Adds up energies at every place and scale, so that its gradient has the skip connections of a U-Net."""

    def __init__(self, spec: CnnSpec, shape: Shape) -> None:
        super().__init__()
        shapes = halvings(shape, spec.channels)
        self.stages = nn.ModuleList(stage(before, after[0]) for before, after in pairwise(shapes))
        self.weights = nn.ParameterList(torch.zeros(2, wider, 1, 1) for wider in spec.channels)
        self.top = mlp(shapes[-1], spec.hidden, 1, spec.dropout, nn.SiLU)

    def forward(self, images: Tensor) -> Tensor:
        total = images.new_zeros(images.shape[0])
        for convolution, weights in zip(self.stages, self.weights, strict=True):
            images = nn.functional.silu(convolution(images))
            total = total + (images * (weights[0] + images * weights[1])).sum((1, 2, 3))
        top: Tensor = self.top(images)
        return total.unsqueeze(1) + top
