"""Drives vehicles through instances by a policy.

A batch of instances has `places` (instances, nodes, 2), whole `demands` (instances, nodes) and `capacity` (instances).
Choices are made one by one with no graph. No choice depends on a hidden state, so their log-probabilities are then
worked out all at once, which is far cheaper to differentiate.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from paceline_trainers.engine import Batch
from paceline_trainers.families.routing.networks import AttentionPolicy, Encoding


@dataclass(frozen=True)
class Graph:
    """The nodes that the encoder sees, with the depot first. Padding is not `present`."""

    places: Tensor
    shares: Tensor
    present: Tensor | None = None

    def encode(self, policy: AttentionPolicy) -> Encoding:
        return policy.encode(self.places, self.shares, self.present)


@dataclass(frozen=True)
class Leg:
    """The choices made from one encoding. Each tensor begins (instances, vehicles, steps)."""

    view: Graph
    encoding: Encoding | None
    """With its graph, if that was kept."""
    last: Tensor
    room: Tensor
    allowed: Tensor
    chosen: Tensor

    def log_probability(self, policy: AttentionPolicy) -> Tensor:
        """(instances, vehicles)"""
        encoding = self.encoding or self.view.encode(policy)
        logits = policy.logits(encoding, *(each.flatten(1, 2) for each in (self.last, self.room, self.allowed)))
        return logits.log_softmax(-1).gather(2, self.chosen.flatten(1)[..., None]).view_as(self.chosen).sum(2)


@dataclass(frozen=True)
class Rollout:
    tours: Tensor
    """(instances, vehicles, steps): walks that begin and end at the depot, where they may also wait."""
    costs: Tensor
    legs: list[Leg]
    """Empty unless the choices were recorded."""


def roll_out(
    policy: AttentionPolicy, instances: Batch, *, sample: bool, all_starts: bool = False, record: bool = False
) -> Rollout:
    """With `all_starts`, each instance gets a vehicle for each first customer, and else one.

    A dynamic policy has always one. If gradients are on, the recorded legs keep the encoder's graphs.
    """
    places, demands = instances.places, instances.demands
    count, nodes = demands.shape
    shares = demands / instances.capacity[:, None]
    driver = _Driver(policy, instances.capacity[:, None], sample, record)
    numbers = torch.arange(nodes, device=demands.device).expand(count, -1)
    if not policy.dynamic:
        first = numbers[:, 1:] if all_starts else torch.zeros_like(numbers[:, :1])
        pieces = [first[..., None], driver.drive(Graph(places, shares), demands, first, numbers > 0)[0]]
    else:
        pieces, waiting = [], numbers > 0
        while most := int(waiting.sum(1).max()):
            # The depot and the customers left move to the front, so that each route is cheaper than the one before.
            kept = (~waiting & (numbers > 0)).to(torch.uint8).argsort(dim=1, stable=True)[:, : most + 1]
            numbers, waiting = numbers.gather(1, kept), waiting.gather(1, kept)
            view = Graph(_at(places, numbers), shares.gather(1, numbers), waiting | (numbers == 0))
            at_depot = torch.zeros_like(numbers[:, :1])
            stops, left = driver.drive(view, demands.gather(1, numbers), at_depot, waiting)
            pieces.append(numbers[:, None].gather(2, stops))
            waiting = left[:, 0]
    tours = torch.cat([torch.zeros_like(pieces[0][..., :1]), *pieces], 2)
    path = _at(places, tours.flatten(1)).view(*tours.shape, 2)
    return Rollout(tours, torch.linalg.vector_norm(path.diff(dim=2), dim=3).sum(2), driver.legs)


def _at(places: Tensor, nodes: Tensor) -> Tensor:
    return places.gather(1, nodes[..., None].expand(-1, -1, 2))


class _Driver:
    def __init__(self, policy: AttentionPolicy, capacity: Tensor, sample: bool, record: bool) -> None:
        self._policy = policy
        self._capacity = capacity
        self._sample = sample
        self._record = record
        self.legs: list[Leg] = []

    def drive(self, view: Graph, demands: Tensor, last: Tensor, waiting: Tensor) -> tuple[Tensor, Tensor]:
        """From `last`, until nobody is `waiting` or, for a dynamic policy, for one route.

        Returns the stops, (instances, vehicles, steps), and who still waits, (instances, vehicles, nodes).
        """
        policy, capacity = self._policy, self._capacity
        encoding = view.encode(policy)
        nodes = torch.arange(demands.shape[1], device=demands.device)
        waiting = waiting[:, None] & (nodes != last[..., None])
        room = capacity - demands.gather(1, last)
        stops: list[Tensor] = []
        steps: list[tuple[Tensor, ...]] = []
        with torch.no_grad():
            while True:
                at_depot = last == 0
                done = at_depot if policy.dynamic and stops else at_depot & ~waiting.any(2)
                if done.all():
                    break
                allowed = waiting & (demands[:, None] <= torch.where(done, -1, room)[..., None])
                allowed[..., 0] = done | ~at_depot
                share = room / capacity
                chosen = self._choose(policy.logits(encoding, last, share, allowed), allowed)
                stops.append(chosen)
                if self._record:
                    steps.append((last, share, allowed, chosen))
                waiting = waiting & (nodes != chosen[..., None])
                last, room = chosen, torch.where(chosen == 0, capacity, room - demands.gather(1, chosen))
        if self._record:
            kept = encoding if torch.is_grad_enabled() else None
            self.legs.append(Leg(view, kept, *(torch.stack(each, 2) for each in zip(*steps, strict=True))))
        return torch.stack(stops, 2), waiting

    def _choose(self, logits: Tensor, allowed: Tensor) -> Tensor:
        if self._sample:  # by Gumbel's noise
            logits = logits - torch.rand_like(logits).clamp_(min=1e-20).log_().neg_().log_()
        # Weights that have diverged must still lead to an end, at which the engine sees their loss.
        return torch.where(allowed, logits.nan_to_num(0.0), -torch.inf).argmax(2)
