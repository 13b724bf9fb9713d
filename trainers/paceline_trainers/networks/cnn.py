import math

import torch
from torch import nn

from paceline.spec.training.networks import CnnSpec
from paceline_trainers.networks.mlp import mlp

MAX_SIDE = 8
"""A large image is pooled down to this before the MLP, whose size would otherwise grow with the image's."""


def group_norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(math.gcd(channels, 8), channels)


def channels_last(network: nn.Sequential) -> nn.Sequential:
    """Convolutions are faster with the channels innermost in memory."""
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]


def cnn(spec: CnnSpec, shape: tuple[int, ...], outputs: int) -> nn.Sequential:
    channels, height, width = shape
    layers = nn.Sequential()
    for wider in spec.channels:
        # Pooling first leaves the norm and the ReLU a quarter of the work.
        convolution = nn.Conv2d(channels, wider, 3, padding=1)
        layers.extend([convolution, nn.MaxPool2d(2, ceil_mode=True), group_norm(wider), nn.ReLU()])
        channels, height, width = wider, math.ceil(height / 2), math.ceil(width / 2)
    if max(height, width) > MAX_SIDE:
        # Adaptive pooling would be shorter, but has no deterministic backward pass on CUDA.
        kernel = math.ceil(height / MAX_SIDE), math.ceil(width / MAX_SIDE)
        layers.append(nn.AvgPool2d(kernel, ceil_mode=True))
        height, width = math.ceil(height / kernel[0]), math.ceil(width / kernel[1])
    return channels_last(layers.extend(mlp((channels, height, width), spec.hidden, outputs, spec.dropout)))
