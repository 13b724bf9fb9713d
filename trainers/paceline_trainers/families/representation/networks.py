"""The networks of contrastive and multi-view trainers. An encoder is laid out as a `supervised` network is."""

import math
from collections import OrderedDict

from torch import nn

from paceline.spec.training.networks import AutoNetwork, CnnSpec, CustomNetwork, MlpSpec
from paceline_trainers.families.generative import networks
from paceline_trainers.networks import Chosen, build_network

Shape = tuple[int, ...]

HEAD_WIDTH = 256
SMALL_ROW = 4096


def choose(spec: Chosen | AutoNetwork, shape: Shape) -> Chosen:
    if not isinstance(spec, AutoNetwork):
        return spec
    if len(shape) != 3:
        return MlpSpec(hidden=[256, 256], dropout=spec.dropout or 0.0)
    stages = min(5, max(1, round(math.log2(max(shape[1:]) / 4))))
    return CnnSpec(channels=[16 << stage for stage in range(stages)], hidden=[256], dropout=spec.dropout or 0.0)


def coder(spec: Chosen | AutoNetwork, shape: Shape, outputs: int) -> nn.Module:
    return build_network(choose(spec, shape), shape, outputs)


def embedder(spec: Chosen | AutoNetwork, shape: Shape, width: int) -> tuple[nn.Module, int]:
    """An encoder and the width of its embedding: a built-in network without its head, or all of the user's own."""
    network = coder(spec, shape, width)
    if isinstance(spec, CustomNetwork):
        return network, width
    body, last = network.children()
    assert isinstance(last, nn.Linear)
    return nn.Sequential(OrderedDict(body=body)), last.in_features


def head(inputs: int, outputs: int, normed: bool) -> nn.Sequential:
    norm = [nn.BatchNorm1d(HEAD_WIDTH, track_running_stats=False)] if normed else []
    return nn.Sequential(
        nn.Linear(inputs, HEAD_WIDTH, bias=not normed), *norm, nn.ReLU(), nn.Linear(HEAD_WIDTH, outputs)
    )


def decoder(shape: Shape, inputs: int) -> nn.Module:
    small = len(shape) != 3 or math.prod(shape) <= SMALL_ROW
    return networks.maker(MlpSpec(hidden=[256]) if small else networks.choose(AutoNetwork(), shape), shape, inputs)
