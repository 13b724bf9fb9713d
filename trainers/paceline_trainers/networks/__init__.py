"""The built-in networks. They use GroupNorm, whose result does not depend on how a batch is divided."""

from torch import nn

from paceline.spec.networks import CnnSpec, MlpSpec, ResnetSpec
from paceline_trainers.networks.cnn import cnn
from paceline_trainers.networks.mlp import mlp
from paceline_trainers.networks.resnet import resnet


def build_network(spec: MlpSpec | CnnSpec | ResnetSpec, shape: tuple[int, ...], outputs: int) -> nn.Module:
    """A network from rows of `shape` to `outputs` numbers. An image's shape is (channels, height, width)."""
    match spec:
        case MlpSpec():
            return mlp(shape, spec.hidden, outputs, spec.dropout)
        case CnnSpec():
            return cnn(spec, shape, outputs)
        case ResnetSpec():
            return resnet(spec, shape, outputs)
