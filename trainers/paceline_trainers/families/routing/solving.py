"""Solves an instance of any scale and size with a trained policy."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.formats.instances import Instance, Integers, Solution
from paceline.names import SearchKind
from paceline_trainers.engine import Batch
from paceline_trainers.families.routing.networks import AttentionPolicy
from paceline_trainers.families.routing.rollouts import roll_out

SECTOR_CUSTOMERS = 250
"""A larger instance is cut into sectors about its depot, as a rollout's work grows with the cube of its size."""
NODES_AT_ONCE = 8192


@dataclass(frozen=True)
class Search:
    """Which tours are tried. Those of `symmetries` and `sample` include the greedy one."""

    kind: SearchKind = "symmetries"
    samples: int = 0


@torch.no_grad()
def solve(
    policy: AttentionPolicy, instance: Instance, search: Search, alive: Callable[[], None] = lambda: None
) -> Solution:
    routes: list[list[int]] = []
    for customers in _sectors(instance):
        nodes = np.concatenate([[instance.depot], customers])
        best, lowest = nodes, (math.inf, math.inf)
        for found in _tours(policy, instance, nodes, search):
            tours = nodes[found.flatten(0, 1).cpu().numpy()]
            costs, excess = instance.costs(tours, exact=instance.is_coarse), _excess(instance, tours, len(customers))
            at = np.lexsort([costs, excess])[0]
            if (excess[at], costs[at]) < lowest:
                best, lowest = tours[at], (excess[at], costs[at])
            alive()
        routes += [
            each[1:].tolist() for each in np.split(best, np.flatnonzero(best == instance.depot)) if len(each) > 1
        ]
    return Solution(instance, routes)


def _excess(instance: Instance, tours: Integers, customers: int) -> Integers:
    """How many more vehicles each tour takes than there are for its share of the customers."""
    if not instance.vehicles:
        return np.zeros(len(tours), np.int64)
    starts = ((tours[:, :-1] == instance.depot) & (tours[:, 1:] != instance.depot)).sum(1)
    return np.asarray(np.maximum(0, starts - instance.vehicles * customers // len(instance.customers)))


def _sectors(instance: Instance) -> list[Integers]:
    customers = instance.customers
    if len(customers) <= SECTOR_CUSTOMERS:
        return [customers]
    xs, ys = (instance.places[customers] - instance.places[instance.depot]).T
    order = np.argsort(angles := np.arctan2(ys, xs), kind="stable")
    widest_gap = np.diff(angles[order], prepend=angles.max() - 2 * np.pi).argmax()
    return np.array_split(customers[np.roll(order, -widest_gap)], math.ceil(len(customers) / SECTOR_CUSTOMERS))


def _tours(policy: AttentionPolicy, instance: Instance, nodes: Integers, search: Search) -> Iterator[Tensor]:
    device = policy.room.device
    square = torch.tensor(_in_unit_square(instance.places[nodes]), dtype=torch.float32, device=device)
    demands = torch.tensor(instance.demands[nodes], device=device)

    def tours(places: Tensor, sample: bool = False) -> Tensor:
        capacity = torch.full([len(places)], instance.capacity, device=device)
        batch = Batch(places=places, demands=demands.expand(len(places), -1), capacity=capacity)
        return roll_out(policy, batch, sample=sample, all_starts=True).tours

    if search.kind == "symmetries":
        x, y = square.unbind(1)
        mirrored = [(a, b) for a in (x, 1 - x) for b in (y, 1 - y)]
        yield tours(torch.stack([torch.stack(pair, 1) for a, b in mirrored for pair in ((a, b), (b, a))]))
        return
    yield tours(square[None])
    vehicles = 1 if policy.dynamic else len(nodes) - 1
    copies, at_once = math.ceil(search.samples / vehicles), max(1, NODES_AT_ONCE // len(nodes))
    for done in range(0, copies, at_once):
        yield tours(square.expand(min(at_once, copies - done), -1, -1), sample=True)


def _in_unit_square(places: NDArray[np.float64]) -> NDArray[np.float64]:
    """With their proportions kept, in its middle, and with the margin that so many uniform points leave."""
    low, high = places.min(0), places.max(0)
    extent = (len(places) - 1) / (len(places) + 1)
    return np.asarray(0.5 + (places - (low + high) / 2) / ((high - low).max() or 1) * extent)
