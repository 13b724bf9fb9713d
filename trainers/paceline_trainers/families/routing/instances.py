"""Routing instances as the engine's sources: drawn at random, or read from VRPLIB files."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.formats.files.streams import DataError
from paceline.formats.inspection import is_instance
from paceline.formats.instances import Instance
from paceline.formats.vrplib import read_instance
from paceline.spec import JobSpec
from paceline.spec.families.routing import LARGEST_DEMAND, RoutingSpec
from paceline_trainers.data.cache import Alive, Location
from paceline_trainers.data.loading import Loader
from paceline_trainers.engine import Batch, Source, Splits, TensorSource
from paceline_trainers.engine.randomness import derive_seed


def draw_instances(spec: RoutingSpec, count: int, *place: int | str) -> TensorSource:
    """The same for the same `place`, on any device."""
    generator = torch.Generator().manual_seed(derive_seed("instances", *place))
    places = torch.rand(count, spec.customers + 1, 2, generator=generator)
    demands = torch.randint(1, LARGEST_DEMAND + 1, (count, spec.customers + 1), generator=generator)
    demands[:, 0] = 0
    return TensorSource({"places": places, "demands": demands, "capacity": torch.full([count], spec.capacity or 0)})


class Uploaded(Batch):
    """Instances of differing sizes, which no tensor holds."""

    instances: list[Instance]


class UploadedSource:
    def __init__(self, instances: Sequence[Instance]) -> None:
        self._instances = instances

    def __len__(self) -> int:
        return len(self._instances)

    def fetch(self, indices: Tensor) -> Batch:
        batch = Uploaded(numbers=indices)
        batch.instances = [self._instances[index] for index in indices.tolist()]
        return batch

    def name_of(self, index: int) -> str:
        return self._instances[index].name

    def to(self, device: torch.device) -> None:
        """Each goes to the policy's device when it is solved."""


def read_instances(location: Location, alive: Alive = lambda: None) -> list[Instance]:
    """Its .vrp files, also within a zip. If it has none, all files but solutions."""
    zipped = len(location.files) == 1 and next(iter(location.files)).lower().endswith(".zip")
    instances = []
    with location.tree(zipped) as tree:
        names = list(filter(is_instance, tree)) or [name for name in tree if not name.lower().endswith(".sol")]
        for name in sorted(names):
            with tree[name]() as stream:
                instances.append(read_instance(name, stream))
            alive()
    if not instances:
        raise DataError(f"{location.name} holds no VRPLIB instance")
    return instances


class InstanceLoader(Loader):
    """Without files, validation is on a set that is the same for all jobs with as many customers, whatever the seed."""

    def load(self, spec: JobSpec, options: RoutingSpec) -> Splits:
        sources: dict[str, Source] = {}
        for role in spec.data.datasets():
            instances = read_instances(self.context.locations[role], self.context.alive)
            sizes = [len(each.customers) for each in instances]
            self.context.reporter.contents(role, {"rows": len(instances)})
            self.context.event(f"Read {len(sizes):,} {role} instances, of {min(sizes)} to {max(sizes)} customers.")
            sources[role] = UploadedSource(instances)
        count = options.validation_instances or 1
        validation = sources.get("validation") or draw_instances(options, count, "validation")
        return Splits(None, validation, sources.get("test"))
