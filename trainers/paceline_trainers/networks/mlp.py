import math
from collections.abc import Callable, Sequence
from functools import partial

from torch import nn

RELU = partial(nn.ReLU, inplace=True)


def mlp(
    shape: Sequence[int],
    hidden: Sequence[int],
    outputs: int,
    dropout: float,
    activation: Callable[[], nn.Module] = RELU,
) -> nn.Sequential:
    layers = nn.Sequential(nn.Flatten())
    width = math.prod(shape)
    for wider in hidden:
        layers.extend([nn.Linear(width, wider), activation()])
        if dropout:
            layers.append(nn.Dropout(dropout))
        width = wider
    return layers.append(nn.Linear(width, outputs))
