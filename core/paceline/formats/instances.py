"""An instance of capacitated vehicle routing, and what a solution of it costs."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from paceline.errors import PacelineError

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

ROUNDINGS: Mapping[str, Callable[[Floats], Floats]] = {
    "EUC_2D": lambda lengths: np.floor(lengths + 0.5),
    "CEIL_2D": np.ceil,
    "FLOOR_2D": np.floor,
    "EXACT_2D": np.asarray,
    "FLOAT_2D": np.asarray,
}
"""What each EDGE_WEIGHT_TYPE does to an edge's length."""
COARSE_EXTENT = 20


class InfeasibleError(PacelineError):
    """Routes do not solve their instance."""


@dataclass(frozen=True)
class Instance:
    """Nodes are numbered from 0, as in a .sol file."""

    name: str
    places: Floats
    demands: Integers
    capacity: int
    depot: int = 0
    rounding: str = "EXACT_2D"
    weights: Floats | None = None
    """From each node to each other, where the file gives them."""
    vehicles: int | None = None

    @property
    def customers(self) -> Integers:
        return np.delete(np.arange(len(self.places)), self.depot)

    @property
    def is_coarse(self) -> bool:
        """Whether rounding its edges leaves too little of their lengths to tell a good route from a bad one."""
        rounded = self.weights is None and ROUNDINGS[self.rounding] is not np.asarray
        return rounded and bool(np.ptp(self.places, axis=0).max() < COARSE_EXTENT)

    def costs(self, tours: Integers, exact: bool = False) -> Floats:
        """Of walks along the last axis. With `exact`, their lengths in the plane."""
        tails, heads = tours[..., :-1], tours[..., 1:]
        if self.weights is not None and not exact:
            return np.asarray((self.weights[tails, heads] * (tails != heads)).sum(-1))
        lengths = np.linalg.norm(self.places[tails] - self.places[heads], axis=-1)
        return np.asarray((lengths if exact else ROUNDINGS[self.rounding](lengths)).sum(-1))


@dataclass(frozen=True)
class Solution:
    """It cannot be made from routes that are not feasible."""

    instance: Instance
    routes: Sequence[Sequence[int]]

    def __post_init__(self) -> None:
        instance = self.instance
        visits, wanted = Counter(stop for route in self.routes for stop in route), Counter(instance.customers.tolist())
        for node in (visits - wanted) + (wanted - visits):
            raise InfeasibleError(f"{instance.name}: node {node} is served {visits[node]} times, not {wanted[node]}")
        for number, route in enumerate(self.routes, start=1):
            if (load := instance.demands[list(route)].sum()) > instance.capacity:
                raise InfeasibleError(f"{instance.name}: route {number} carries {load}, over {instance.capacity}")
        if instance.vehicles and len(self.routes) > instance.vehicles:
            raise InfeasibleError(
                f"{instance.name}: the file has {instance.vehicles:,} VEHICLES, and the best solution found takes "
                f"{len(self.routes):,}. Search further with more samples, or raise or remove VEHICLES"
            )

    @property
    def cost(self) -> float:
        return float(self.instance.costs(self._tour()))

    @property
    def length(self) -> float:
        """In the plane, with no rounding."""
        return float(self.instance.costs(self._tour(), exact=True))

    def _tour(self) -> Integers:
        depot = self.instance.depot
        return np.array([depot, *(stop for route in self.routes for stop in (*route, depot))])

    def text(self) -> str:
        """As CVRPLIB's .sol files have it."""
        lines = [f"Route #{number}: {' '.join(map(str, route))}" for number, route in enumerate(self.routes, start=1)]
        return "\n".join([*lines, f"Cost {self.cost:.15g}", ""])
