"""The routing policy: an attention encoder over the nodes, and a decoder that points at the next one."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from paceline.spec.families.routing import AttentionSpec

LOGIT_LIMIT = 10.0


@dataclass(frozen=True)
class Encoding:
    """All that the decoder needs of the nodes, so that a step multiplies by no weight matrix."""

    queries: Tensor
    """(instances, nodes, width): the query of a vehicle that stands at each node."""
    keys: Tensor
    values: Tensor
    pointers: Tensor


def _by_head(rows: Tensor, heads: int) -> Tensor:
    return torch.unflatten(rows, -1, (heads, -1)).transpose(1, 2)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None) -> Tensor:
    return functional.scaled_dot_product_attention(queries, keys, values, visible).transpose(1, 2).flatten(2)


class _OverNodes(nn.Module):
    """Instance normalisation. Unlike a batch's, it does not depend on how instances are divided among ranks."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, nodes: Tensor) -> Tensor:
        centred = nodes - nodes.float().mean(1, keepdim=True)  # autocast would leave the statistics in bf16
        scale = (centred.square().mean(1, keepdim=True) + 1e-5).rsqrt() * self.weight
        return torch.addcmul(self.bias, centred, scale)


class _Layer(nn.Module):
    def __init__(self, spec: AttentionSpec, dynamic: bool) -> None:
        super().__init__()
        width, self.heads = spec.width, spec.heads
        self.project = nn.Linear(width, 3 * width, bias=False)
        self.combine = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, spec.feed_forward), nn.ReLU(inplace=True), nn.Linear(spec.feed_forward, width)
        )
        self.squash = nn.ModuleList(nn.Tanh() if dynamic else _OverNodes(width) for _ in range(2))

    def forward(self, nodes: Tensor, visible: Tensor | None) -> Tensor:
        queries, keys, values = (_by_head(each, self.heads) for each in self.project(nodes).chunk(3, -1))
        nodes = self.squash[0](nodes + self.combine(_attend(queries, keys, values, visible)))
        squashed: Tensor = self.squash[1](nodes + self.feed_forward(nodes))
        return squashed


class AttentionPolicy(nn.Module):
    """Node 0 is the depot. Places are in the unit square; demands and room are shares of the capacity."""

    def __init__(self, spec: AttentionSpec, dynamic: bool) -> None:
        super().__init__()
        width, self.heads = spec.width, spec.heads
        self.dynamic = dynamic
        """Whether the customers that are left are encoded again for each route."""
        self.depot, self.customer = nn.Linear(2, width), nn.Linear(3, width)
        self.layers = nn.ModuleList(_Layer(spec, dynamic) for _ in range(spec.layers or 1))
        self.graph = nn.Linear(width, width, bias=False)
        self.node = nn.Linear(width, 4 * width, bias=False)
        self.room = nn.Parameter(torch.empty(width).uniform_(-1, 1))

    def encode(self, places: Tensor, demands: Tensor, present: Tensor | None = None) -> Encoding:
        """Nodes that are not `present` have no effect on the others."""
        # Uniform places get a mean of 0 and a variance of 1, with which the first layers tell them apart at once.
        places, demands = (places - 0.5) * math.sqrt(12), demands[:, 1:, None] * 4
        nodes = torch.cat([self.depot(places[:, :1]), self.customer(torch.cat([places[:, 1:], demands], 2))], 1)
        for layer in self.layers:
            nodes = layer(nodes, None if present is None else present[:, None, None])
        if present is None:
            mean = nodes.mean(1, keepdim=True)
        else:
            mean = (nodes * present[..., None]).sum(1, keepdim=True) / present.sum(1)[:, None, None]
        queries, keys, values, pointers = self.node(nodes).chunk(4, -1)
        return Encoding(
            queries + self.graph(mean),
            _by_head(keys, self.heads).contiguous(),
            _by_head(values, self.heads).contiguous(),
            pointers.transpose(1, 2) / math.sqrt(pointers.shape[-1]),
        )

    def logits(self, encoding: Encoding, last: Tensor, room: Tensor, allowed: Tensor) -> Tensor:
        """(instances, vehicles, nodes), for any number of vehicles on each instance."""
        # A product, as the gradient of a gather is slow where it has to be deterministic.
        stands = last[..., None] == torch.arange(allowed.shape[-1], device=last.device)
        queries = torch.addcmul(stands.to(room.dtype) @ encoding.queries, room[..., None], self.room)
        glimpses = _attend(_by_head(queries, self.heads), encoding.keys, encoding.values, allowed[:, None])
        return torch.where(allowed, LOGIT_LIMIT * (glimpses @ encoding.pointers).float().tanh(), -math.inf)
