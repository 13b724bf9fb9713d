"""The devices that one job can span, and which of them it would get."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import add, sub
from typing import NamedTuple

from paceline_control.scheduler.fair_share import QueuedJob
from paceline_control.scheduler.fit import Needs, Offer, suits
from paceline_control.scheduler.resource_pool import Hold, ResourcePool, RunningJob

Gang = dict[str, tuple[int, ...]]
"""Devices by node. The first node has rank 0."""
_ROUNDING = 1e-3


class ZoneKey(NamedTuple):
    accelerator: str
    platform: str
    site: str | None


@dataclass(frozen=True)
class Node:
    """A worker's devices of one platform."""

    id: str
    accelerator: str
    platform: str
    devices: int
    free: tuple[int, ...]
    offer: Offer = field(default_factory=Offer)

    @property
    def zone(self) -> ZoneKey:
        return ZoneKey(self.accelerator, self.platform, self.offer.site)


class Load(NamedTuple):
    """Amounts of a worker."""

    devices: float = 0
    cpus: float = 0
    memory: float = 0
    scripts: float = 0
    """Those that take no device. A worker runs one for each of its cores."""

    @classmethod
    def of_worker(cls, offer: Offer) -> "Load":
        """Without its devices, which zones keep by their indices."""
        return cls(0, offer.cpus or math.inf, offer.memory or math.inf, offer.cpus or offer.devices)

    @classmethod
    def of_job(cls, offer: Offer, needs: Needs, hold: Hold) -> "Load":
        share = hold.devices / offer.devices
        cpus = needs.cpus * hold.is_first if needs.cpus else (offer.cpus or 0) * share
        memory = needs.memory * hold.is_first if needs.memory else (offer.memory or 0) * share
        return cls(hold.devices, cpus, memory, not hold.devices)

    def plus(self, other: "Load") -> "Load":
        return Load(*map(add, self, other))

    def less(self, other: "Load") -> "Load":
        return Load(*map(sub, self, other))


def holds_of(gang: Gang) -> list[Hold]:
    return [Hold(name, len(devices)) for name, devices in gang.items()]


def most_of(rooms: Iterable[int], needs: Needs) -> int:
    return sum(heapq.nlargest(needs.max_workers, rooms) if needs.max_workers else rooms)


class Zone(ResourcePool):
    """The nodes of one platform at one site.

    To most jobs its devices are all alike, and counting them is enough. For the others it looks at each node too.
    """

    def __init__(
        self, key: ZoneKey, nodes: Sequence[Node], running: Sequence[RunningJob], left: dict[str, Load], even: bool
    ) -> None:
        """`left` has each worker's unclaimed amounts. It is `even` while every job takes just its devices' share."""
        self.key, self._left, self._even = key, left, even
        self.nodes = {node.id: node for node in nodes}
        self._free = {node.id: node.free for node in nodes}
        holders = list(filter(self.holds, running))
        super().__init__(sum(map(len, self._free.values())), holders)
        self._soon = self._loads(job for job in holders if job.stopping)
        self._suitable: dict[Needs, dict[str, Node]] = {}
        self._short: set[tuple[Needs, int, frozenset[RunningJob] | None]] = set()
        """What was found not to fit: now, or once the stopping jobs and these others are gone."""
        self._refused: dict[tuple[Needs, int, str, int], tuple[int, float]] = {}

    def holds(self, job: RunningJob) -> bool:
        accelerator, platform, site = self.key
        return job.accelerator == accelerator and job.platform in (None, platform) and job.site == site

    def add(self, node: Node) -> None:
        self.nodes[node.id], self._free[node.id], self._left[node.id] = node, node.free, Load.of_worker(node.offer)
        self.spare += node.devices
        for needs, nodes in self._suitable.items():
            nodes.update({node.id: node} if suits(node.offer, needs) else {})
        self.forget()

    def remove(self, node: Node) -> None:
        """One that was added, and that nothing has taken."""
        self.spare -= node.devices
        del self._free[node.id]
        for each in (self.nodes, *self._suitable.values()):
            each.pop(node.id, None)

    def forget(self) -> None:
        super().forget()
        self._short.clear()
        self._refused.clear()

    def suitable(self, needs: Needs) -> dict[str, Node]:
        if needs not in self._suitable:
            self._suitable[needs] = {name: node for name, node in self.nodes.items() if suits(node.offer, needs)}
        return self._suitable[needs]

    def sizes(self, needs: Needs) -> list[int]:
        return [node.devices for node in self.suitable(needs).values()]

    def is_plain(self, needs: Needs, devices: int) -> bool:
        """Whether any of its devices will do."""
        if not (self._even and devices) or 0 < needs.max_workers < len(self.nodes):
            return False
        return len(self.suitable(needs)) == len(self.nodes)

    def is_ready_for(self, job: QueuedJob) -> bool:
        if job.devices and self.spare < job.devices:
            return False
        return self.is_plain(job.needs, job.devices) or self._fits(job, None)

    def idle_for(self, needs: Needs, held: Sequence[Hold] = ()) -> int:
        """The devices that a job could add to those that it has `held`, if it were placed anew."""
        if self.spare <= 0 or self.is_plain(needs, 1):
            return max(0, self.spare)
        own = {hold.node: Load.of_job(self.nodes[hold.node].offer, needs, hold) for hold in held}
        most = most_of(self._rooms(needs, 1, own).values(), needs)
        return max(0, min(self.spare, most - sum(hold.devices for hold in held)))

    def misfit(self, needs: Needs, devices: int) -> tuple[bool, int]:
        """Least for the tightest node that holds them all, and else for the roomiest."""
        return min((room < devices, abs(room - devices)) for room in self._rooms(needs, devices, {}).values())

    def take(self, needs: Needs, devices: int) -> Gang:
        gang: Gang = {}
        for hold in _pick(self._rooms(needs, devices, {}), devices):
            gang[hold.node] = self._free[hold.node][: hold.devices]
        self.occupy(needs, gang)
        return gang

    def occupy(self, needs: Needs, gang: Gang) -> None:
        for hold in holds_of(gang):
            self._free[hold.node] = tuple(each for each in self._free[hold.node] if each not in gang[hold.node])
            self._left[hold.node] = self._left[hold.node].less(self._load(needs, hold))
            self.spare -= hold.devices

    def give_back(self, needs: Needs, gang: Gang) -> None:
        for hold in holds_of(gang):
            self._free[hold.node] = tuple(sorted(self._free[hold.node] + gang[hold.node]))
            self._left[hold.node] = self._left[hold.node].plus(self._load(needs, hold))
            self.spare += hold.devices
        self._short.clear()

    def victims_for(self, job: QueuedJob, turn: int, leaving: Sequence[RunningJob] = ()) -> list[RunningJob] | None:
        if self.is_plain(job.needs, job.devices):
            return super().victims_for(job, turn, leaving)
        ahead = self._refused.get(queue := (job.needs, job.devices, job.owner, job.priority))
        if ahead and ahead[0] <= turn and ahead[1] <= job.queued_at:
            return None
        gone = list(self._running.intersection(leaving))
        victims = super().victims_for(job, turn, gone) if job.devices else []
        if victims is not None and not self._fits(job, [*gone, *victims]):
            victims = self._clear_nodes(job, turn, gone)
            if victims and job.devices:
                # Jobs ahead may have been promised a number of devices, whichever they are.
                more = super().victims_for(job, turn, [*gone, *victims])
                victims = None if more is None else victims + more
        if victims is None:
            self._refused[queue] = turn, job.queued_at
        return victims

    def _clear_nodes(self, job: QueuedJob, turn: int, gone: list[RunningJob]) -> list[RunningJob] | None:
        """Victims of the lowest priorities on the fewest nodes, of which none could be spared."""
        if self._fits(job, gone):
            return []
        suitable, candidates = self.suitable(job.needs), list[RunningJob]()
        for level in self._levels(job, turn):
            there = [other for other in level if other not in gone and any(hold.node in suitable for hold in other.on)]
            candidates += there
            if there and self._fits(job, [*gone, *candidates]):
                break
        else:
            return None
        wanted, largest = max(1, job.devices), defaultdict[str, int](int)
        for other in candidates:
            for hold in other.on:
                largest[hold.node] = max(largest[hold.node], other.devices)
        freed = self._loads(gone, self._soon)
        idle = self._rooms(job.needs, job.devices, freed)
        rooms = self._rooms(job.needs, job.devices, self._loads(candidates, freed))
        chosen: set[str] = set()
        for name in sorted(rooms, key=lambda name: (-min(rooms[name], wanted), -idle.get(name, 0), largest[name])):
            if sum(rooms[each] for each in chosen) < wanted:
                chosen.add(name)
        victims = [other for other in candidates if any(hold.node in chosen for hold in other.on)]
        for other in sorted(victims, key=lambda other: (-other.priority, -other.devices, other.submitted_at)):
            rest = [each for each in victims if each is not other]
            left = self._rooms(job.needs, job.devices, self._loads(rest, freed), chosen)
            victims = rest if sum(left.values()) >= wanted else victims
        return victims

    def expect(self, victims: Iterable[RunningJob]) -> None:
        if ours := self._running.intersection(victims):
            self._soon = self._loads(ours, self._soon)
            self._short.clear()
            super().expect(ours)

    def promise(self, job: QueuedJob) -> None:
        if self.is_plain(job.needs, job.devices):
            return super().promise(job)
        later = 0
        for hold in _pick(self._rooms(job.needs, job.devices, self._soon), job.devices):
            load, soon = Load.of_job(self.nodes[hold.node].offer, job.needs, hold), self._soon.get(hold.node, Load())
            awaited = Load(*map(min, load, soon))
            self._soon[hold.node], now = soon.less(awaited), load.less(awaited)
            self._free[hold.node] = self._free[hold.node][int(now.devices) :]
            self._left[hold.node] = self._left[hold.node].less(now._replace(devices=0))
            later += int(awaited.devices)
        later = min(later, self._coming)
        self._coming -= later
        self.spare -= job.devices - later

    def _load(self, needs: Needs, hold: Hold) -> Load:
        return Load.of_job(self.nodes[hold.node].offer, needs, hold)._replace(devices=0)

    def _loads(self, jobs: Iterable[RunningJob], beside: Mapping[str, Load] = {}) -> dict[str, Load]:
        loads = dict(beside)
        for job in jobs:
            for hold in (each for each in job.on if each.node in self.nodes):
                load = Load.of_job(self.nodes[hold.node].offer, job.needs, hold)
                loads[hold.node] = load.plus(loads[hold.node]) if hold.node in loads else load
        return loads

    def _fits(self, job: QueuedJob, without: Sequence[RunningJob] | None) -> bool:
        """Now or, `without` these jobs, once those that are stopping have gone too."""
        if (key := (job.needs, job.devices, None if without is None else frozenset(without))) not in self._short:
            freed = {} if without is None else self._loads(without, self._soon)
            if most_of(self._rooms(job.needs, job.devices, freed).values(), job.needs) >= max(1, job.devices):
                return True
            self._short.add(key)
        return False

    def _rooms(
        self, needs: Needs, devices: int, freed: Mapping[str, Load], among: Iterable[str] | None = None
    ) -> dict[str, int]:
        """How many devices each node could give the job or, if it takes none, how many such jobs it could start."""
        rooms, free = {}, self._free
        for name in among or self.suitable(needs):
            if devices and not free[name] and name not in freed:
                continue
            if devices and self._even:
                room = len(free[name]) + (freed[name].devices if name in freed else 0)
            else:
                left = self._left[name].plus(freed[name]) if name in freed else self._left[name]
                room = len(free[name]) + left.devices if devices else left.scripts
                offer = self.nodes[name].offer
                for asked, has, whole in (needs.cpus, left.cpus, offer.cpus), (needs.memory, left.memory, offer.memory):
                    if asked and asked > has + _ROUNDING:
                        room = 0
                    elif not asked and devices and whole:
                        room = min(room, has * offer.devices / whole + _ROUNDING)
            if room >= 1:
                rooms[name] = int(room)
        return rooms


def _pick(rooms: dict[str, int], devices: int) -> list[Hold]:
    """As few nodes as can be."""
    if not devices:
        return [Hold(max(rooms, key=rooms.__getitem__), 0)]
    holds = []
    while devices:
        # The tightest node that holds the rest, which leaves roomy ones to large jobs; else the roomiest.
        fitting = [name for name, room in rooms.items() if room >= devices]
        name = min(fitting, key=rooms.__getitem__) if fitting else max(rooms, key=rooms.__getitem__)
        holds.append(Hold(name, min(devices, rooms.pop(name))))
        devices -= holds[-1].devices
    return holds
