"""The built-in networks. They use GroupNorm, whose result does not depend on how a batch is divided."""

from collections import OrderedDict

from torch import nn

from paceline.spec.training.networks import AutoNetwork, CnnSpec, CustomNetwork, MlpSpec, ResnetSpec
from paceline_trainers.networks.cnn import cnn
from paceline_trainers.networks.mlp import mlp
from paceline_trainers.networks.resnet import resnet
from paceline_trainers.own_code import call_factory

Chosen = MlpSpec | CnnSpec | ResnetSpec | CustomNetwork

FEW_ROWS = 1000


def choose_network(spec: Chosen | AutoNetwork, shape: tuple[int, ...], rows: int) -> Chosen:
    if not isinstance(spec, AutoNetwork):
        return spec
    if len(shape) != 3 and rows < FEW_ROWS:
        # So few validation rows pick the best epoch almost by chance. Width and dropout make the epochs more alike.
        return MlpSpec(hidden=[512, 256], dropout=0.5 if spec.dropout is None else spec.dropout)
    return (CnnSpec if len(shape) == 3 else MlpSpec)(dropout=spec.dropout or 0.0)


def build_network(spec: Chosen, shape: tuple[int, ...], outputs: int) -> nn.Module:
    """A network from rows of `shape` to `outputs` numbers. An image's shape is (channels, height, width)."""
    match spec:
        case MlpSpec():
            layers = mlp(shape, spec.hidden, outputs, spec.dropout)
        case CnnSpec():
            layers = cnn(spec, shape, outputs)
        case ResnetSpec():
            layers = resnet(spec, shape, outputs)
        case CustomNetwork():
            return call_factory(spec, nn.Module, shape, outputs)
    # Parameter groups go by these names.
    return nn.Sequential(OrderedDict(body=layers[:-1], head=layers[-1]))
