import math
from collections.abc import Sequence

from torch import nn


def mlp(shape: Sequence[int], hidden: Sequence[int], outputs: int, dropout: float) -> nn.Sequential:
    layers = nn.Sequential(nn.Flatten())
    width = math.prod(shape)
    for wider in hidden:
        layers.extend([nn.Linear(width, wider), nn.ReLU()])
        if dropout:
            layers.append(nn.Dropout(dropout))
        width = wider
    return layers.append(nn.Linear(width, outputs))
