"""Turns the estimates of a job's memory into what it asks for: a number of devices, and the memory of each.

An estimate is for the longest rows that the job may have, so it only steers. A job waits for devices that hold it if
there are such, and otherwise takes the largest. Only weights and an optimizer that fit nowhere keep it from starting.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from paceline_control.scheduler.choices import Supply
from paceline_control.scheduler.fair_share import QueuedJob
from paceline_control.scheduler.fit import Estimated, Needs, OnDevices, memory_of_a_device, suits
from paceline_control.scheduler.zones import Node, ZoneKey, most_of

ALIKE = 1.05
"""An elastic job does not wait for more devices to save less than this."""


class _Build(NamedTuple):
    """What many workers have in common."""

    gpu_memory: int | None
    memory: int | None
    offered: int
    sound: int

    def each_of(self, devices: int) -> float:
        return memory_of_a_device(self.gpu_memory, self.memory, self.offered, devices)


class Rooms:
    """The devices of one kind that suit a job, with those that pools could add."""

    def __init__(
        self, nodes: Sequence[Node], pools: Sequence[Supply], needs: Needs, kind: str, platform: str | None = None
    ) -> None:
        self._needs = needs
        self._zones: dict[ZoneKey, Counter[_Build]] = defaultdict(Counter)
        workers = [(node.zone, node.offer, node.devices, 1) for node in nodes]
        workers += [
            (pool.zone, pool.offer, pool.offer.devices, pool.room)
            for pool in pools
            if pool.room and not (pool.silent or pool.given_up)
        ]
        for zone, offer, devices, count in workers:
            if zone.accelerator in (kind, "auto") and platform in (None, zone.platform) and suits(offer, needs):
                build = _Build(offer.gpu_memory, needs.memory or offer.memory, offer.devices, devices)
                self._zones[zone][build] += count

    def each_of(self, devices: int) -> float:
        """The memory of each of so many devices, at best. It is 0 if the job cannot have so many."""
        best = 0.0
        for workers in self._zones.values():
            sizes: list[int] = []
            for each in sorted(workers, key=lambda each: -each.each_of(devices)):
                sizes += [each.sound] * min(workers[each], devices)
                if most_of(sizes, self._needs) >= devices:
                    best = max(best, each.each_of(devices))
                    break
        return best

    def sizes(self, devices: int) -> list[float]:
        """The memory of a device on each kind of worker, for a job of so many."""
        return [each.each_of(devices) for workers in self._zones.values() for each in workers]


def sized(job: QueuedJob, nodes: Sequence[Node], pools: Sequence[Supply], ranks: int = 0) -> QueuedJob:
    """`ranks` are those of its last attempt."""
    needs = job.needs._replace(estimates=())
    tables = {kind: table for kind, table in job.needs.estimates if job.accelerator in ("auto", kind)}
    rooms = {kind: Rooms(nodes, pools, needs, kind) for kind in tables}
    if job.platform:  # it stays there, even if larger devices have come
        own = {kind: Rooms(nodes, pools, needs, kind, job.platform) for kind in tables}
        rooms = own if any(each.sizes(1) for each in own.values()) else rooms
    asked = {
        kind: _as_it_ran(table, rooms[kind], ranks if job.platform else 0) or _asked(table, rooms[kind])
        for kind, table in tables.items()
    }
    if not (found := {kind: each for kind, each in asked.items() if each}):
        return replace(job, needs=needs)
    first = max(found, key=lambda kind: (found[kind][1] <= max(rooms[kind].sizes(found[kind][0])), kind == "cuda"))
    devices, memory = found[first][0], {first: found[first][1]}
    for kind in tables.keys() - {first}:
        alike = next(each for each in tables[kind] if each.devices == devices)
        memory[kind] = (_asked([alike], rooms[kind]) or (0, 0))[1]
    is_raised = devices > (job.min_devices or job.devices)
    if is_raised or any(size < memory[kind] for kind in memory for size in rooms[kind].sizes(devices)):
        total = next(each.most for each in tables[first] if each.devices == devices)
        needs = needs._replace(estimated=Estimated(total, devices, **memory))
    return replace(job, needs=needs, min_devices=devices if is_raised else job.min_devices)


def _as_it_ran(table: Sequence[OnDevices], rooms: Rooms, ranks: int) -> tuple[int, int] | None:
    """A job that has trained waits for lost devices. It tries fewer than it had only if its estimate fits on them."""
    proven = ALIKE * next((each.most for each in table if each.devices >= ranks), 0)
    for devices, _, most in table if ranks and rooms.sizes(1) else ():
        if most <= max(proven, *rooms.sizes(devices)):
            return devices, int(min(most, rooms.each_of(devices) or max(rooms.sizes(devices))))
    return None


def _asked(table: Sequence[OnDevices], rooms: Rooms) -> tuple[int, int] | None:
    """The fewest devices, and the memory of each. None if the job cannot have enough devices of any size."""
    options = [(each, room) for each in table if (room := rooms.each_of(each.devices))]
    if ample := next((each for each, room in options if each.most <= room), None):
        return ample.devices, ample.most
    if possible := [(each.most / room, each.devices, int(room)) for each, room in options if each.least <= room]:
        return next(each[1:] for each in possible if each[0] <= ALIKE * min(possible)[0])
    return min((each.most, each.devices) for each, _ in options)[::-1] if options else None
