import math
from collections.abc import Callable, Sequence

from torch import nn


def mlp(
    shape: Sequence[int],
    hidden: Sequence[int],
    outputs: int,
    dropout: float,
    activation: Callable[[], nn.Module] = nn.ReLU,
) -> nn.Sequential:
    layers = nn.Sequential(nn.Flatten())
    width = math.prod(shape)
    for wider in hidden:
        layers.extend([nn.Linear(width, wider), activation()])
        if dropout:
            layers.append(nn.Dropout(dropout))
        width = wider
    return layers.append(nn.Linear(width, outputs))
