"""A network of your own. Paceline passes the shape of one row and the number of outputs."""

import math

from torch import nn


def build(shape, outputs, width=64):
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(shape), 2 * width),
        nn.GLU(),
        nn.LayerNorm(width),
        nn.Linear(width, outputs),
    )
