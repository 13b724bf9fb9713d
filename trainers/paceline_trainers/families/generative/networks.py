"""The networks of generative trainers: readers, from rows to numbers, and makers, from a code to rows.

A reader has strides where the classifier pools, and no norm, as its gradient by its input is trained too.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from paceline.spec.code import FactorySpec
from paceline.spec.training.networks import AutoNetwork, CnnSpec, MlpSpec
from paceline_trainers.engine import TrainingError
from paceline_trainers.networks import Chosen
from paceline_trainers.networks.cnn import MAX_SIDE, channels_last, group_norm
from paceline_trainers.networks.mlp import mlp
from paceline_trainers.own_code import call_factory

Shape = tuple[int, ...]

LEAKY = partial(nn.LeakyReLU, 0.2)
SHARPNESS = 4.0
"""With torch's first weights, an MLP is slow to learn detail that is much finer than the data's whole spread."""


def choose(spec: Chosen | AutoNetwork, shape: Shape) -> Chosen:
    if not isinstance(spec, AutoNetwork):
        return spec
    dropout = spec.dropout or 0.0
    if len(shape) != 3:
        return MlpSpec(hidden=[128] * 3 if math.prod(shape) <= 32 else [256] * 3, dropout=dropout)
    stages = min(8, max(1, math.ceil(math.log2(max(shape[1:]) / MAX_SIDE))))
    return CnnSpec(channels=[min(32 << stage, 256) for stage in range(stages)], dropout=dropout)


def halvings(shape: Shape, channels: Sequence[int]) -> list[Shape]:
    """The shape of an image, and then after each stage."""
    shapes = [shape]
    for wider in channels:
        shapes.append((wider, *(math.ceil(side / 2) for side in shapes[-1][1:])))
    return shapes


def _kernel(shape: Shape) -> tuple[int, int]:
    """With a stride of 2 and a padding of 1, it halves these sides, rounding up. Transposed, it restores them."""
    return 4 - shape[1] % 2, 4 - shape[2] % 2


def stage(shape: Shape, wider: int) -> nn.Conv2d:
    return nn.Conv2d(shape[0], wider, _kernel(shape), 2, 1)


def reader(
    spec: Chosen | FactorySpec, shape: Shape, outputs: int, activation: Callable[[], nn.Module] = LEAKY
) -> nn.Module:
    if isinstance(spec, FactorySpec):
        return _checked(spec, call_factory(spec, nn.Module, shape, outputs), (outputs,))
    assert isinstance(spec, MlpSpec | CnnSpec)
    layers, shapes = nn.Sequential(), halvings(shape, spec.channels if isinstance(spec, CnnSpec) else [])
    for before, after in pairwise(shapes):
        layers.extend([stage(before, after[0]), activation()])
    return _named(layers.extend(mlp(shapes[-1], spec.hidden, outputs, spec.dropout, activation)))


def critic(
    spec: Chosen | FactorySpec, shape: Shape, outputs: int, activation: Callable[[], nn.Module] = LEAKY, gain: float = 1
) -> nn.Module:
    """A reader that must tell close rows apart. An MLP's first layer starts larger, and its later ones by `gain`."""
    network = reader(spec, shape, outputs, activation)
    if isinstance(spec, MlpSpec):
        *hidden, _ = (each for each in network.modules() if isinstance(each, nn.Linear))
        with torch.no_grad():
            for each in hidden[1:]:
                each.weight.mul_(gain)
            for parameter in hidden[0].parameters() if hidden else ():
                parameter.mul_(SHARPNESS)
    return network


def maker(spec: Chosen | FactorySpec, shape: Shape, inputs: int) -> nn.Module:
    """It mirrors the reader. Its outputs are unbounded."""
    if isinstance(spec, FactorySpec):
        return _checked(spec, call_factory(spec, nn.Module, shape, inputs), shape)
    assert isinstance(spec, MlpSpec | CnnSpec)
    shapes = halvings(shape, spec.channels if isinstance(spec, CnnSpec) else [])[::-1]
    layers = mlp((inputs,), spec.hidden[::-1], math.prod(shapes[0]), 0.0, LEAKY).append(nn.Unflatten(1, shapes[0]))
    for before, after in pairwise(shapes):
        doubling = nn.ConvTranspose2d(before[0], after[0], _kernel(after), 2, 1)
        layers.extend([group_norm(before[0]), LEAKY(), doubling])
    return _named(layers, head=1 if len(shapes) > 1 else 2)


def _named(layers: nn.Sequential, head: int = 1) -> nn.Sequential:
    """Parameter groups go by these names."""
    return channels_last(nn.Sequential(OrderedDict(body=layers[:-head], head=nn.Sequential(*list(layers)[-head:]))))


def _checked(spec: FactorySpec, network: nn.Module, shape: Shape) -> nn.Module:
    """A wrong shape would often broadcast in silence. Rows of the right size are reshaped."""

    def check(_: nn.Module, inputs: tuple[Tensor, ...], outputs: object) -> Tensor:
        wanted = (inputs[0].shape[0], *shape)
        same_size = [wanted, (wanted[0], math.prod(shape)), *([wanted[:1]] if shape == (1,) else [])]
        if isinstance(outputs, Tensor) and outputs.shape in same_size:
            return outputs.reshape(wanted)
        given = f"the shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
        raise TrainingError("user_code", f"the network of {spec.factory} gives {given}, and must give {wanted}")

    network.register_forward_hook(check)
    return network
