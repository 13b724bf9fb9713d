"""How many workers each pool should add: a pure function of the queue, the cluster and the pools.

It is the planner, run on. For each job that is left waiting it imagines a pool's workers, one by one, until the job
would start. So a worker is asked for only if placement would use it.
"""

import math
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType

from paceline_control.scheduler.choices import Supply
from paceline_control.scheduler.fair_share import FairShareQueue, QueuedJob
from paceline_control.scheduler.fit import Needs, suits
from paceline_control.scheduler.plan import Account, Planner
from paceline_control.scheduler.resource_pool import Hold, RunningJob
from paceline_control.scheduler.zones import Node, Zone


@dataclass
class Demand:
    wanted: Counter[str] = field(default_factory=Counter)
    """By pool, the workers that should be on their way. Its pending pilots are among them."""
    awaited: set[str] = field(default_factory=set)
    """The workers that must not leave for idleness, as a job is about to use them."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Of the jobs that wait for a pool."""


def demand(
    nodes: Sequence[Node],
    running: Sequence[RunningJob],
    waiting: Sequence[QueuedJob],
    pools: Sequence[Supply],
    owners: Mapping[str, Account] = MappingProxyType({}),
    away: Mapping[str, int] = MappingProxyType({}),
    stuck: Container[str] = (),
) -> Demand:
    """`stuck` has jobs for which a plan has just found no room, so that it need not be looked for again."""
    found = _Forecast(nodes, running, waiting, owners, away, pools).foresee(stuck)
    found.awaited &= {node.id for node in nodes}
    return found


class _Forecast(Planner):
    def foresee(self, stuck: Container[str]) -> Demand:
        self._demand = Demand()
        self._imagined: Counter[str] = Counter()
        self._probed: set[str] = set()
        unserved = []
        for job, turn in self._queue:
            zones, pools, *_ = self._choice(job)
            if (zones or pools) and (own := self._within_limit(job, turn)) is not None:
                if job.id not in stuck and (zone := self._serve(job, turn, zones, own)):
                    self._hold_for(job, zone)
                elif pools:
                    unserved.append(job)
        # The pools that work go first, so that no job counts on a worker that may never come while it has a choice.
        for failing in (False, True):
            unserved = list(self._grow(unserved, failing))
        self._hand_out_the_rest()
        self._demand.wanted = self._imagined | Counter(self._probed)
        return self._demand

    def _grow(self, jobs: Sequence[QueuedJob], failing: bool) -> Iterator[QueuedJob]:
        """Yields the jobs that are still left waiting."""
        if not any(bool(pool.fault) is failing and pool.room for pool in self._pools):
            yield from jobs
            return
        self._queue = FairShareQueue(jobs, self._queue.turns)
        for each in (*self._zones.values(), *self._quotas.values()):
            each.forget()
        refused = set()
        for job, turn in self._queue:
            wish = job.accelerator, job.devices, job.platform, job.needs, job.owner, job.priority
            if wish not in refused and (own := self._within_limit(job, turn)) is not None:
                pools = [
                    pool
                    for pool in self._choice(job).pools
                    if bool(pool.fault) is failing and self._has_more(pool, job)
                ]
                if pool := self._find_pool(job, turn, own, pools):
                    self._demand.reasons[job.id] = _reason(pool)
                    continue
            refused.add(wish)
            yield job

    def _find_pool(self, job: QueuedJob, turn: int, own: list[RunningJob], pools: list[Supply]) -> Supply | None:
        pools.sort(key=lambda pool: self._preference(pool, job))
        sure = [pool for pool in pools if not _is_doubtful(pool, job)]
        for pool, may_add in [
            *((pool, False) for pool in sure if self._imagined[pool.name]),
            *((pool, True) for pool in sure),
        ]:
            zone, added = self._zones[pool.zone], list[Node]()
            most = min(math.ceil(max(1, job.devices) / pool.offer.devices), self._room(pool)) if may_add else 0
            while not (is_served := self._serve(job, turn, [zone], own)) and len(added) < most:
                added.append(self._imagine(pool))
            if is_served:
                self._hold_for(job, zone, pool)
                return pool
            for node in added:
                self._dismiss(pool, node)
        # One worker shows what the pool has.
        if unsure := next((pool for pool in pools if pool not in sure), None):
            self._probed.add(unsure.name)
        return unsure

    def _preference(self, pool: Supply, job: QueuedJob) -> tuple[object, ...]:
        """Pilots that are on their way, the accelerator that placement prefers, few workers, and few idle devices."""
        devices = max(1, job.devices + self._wanted.get(job.id, 0))
        workers = math.ceil(devices / pool.offer.devices)
        kind = ("cuda", "auto", "cpu").index(pool.accelerator) * (1 if job.devices else -1)
        return pool.coming <= self._imagined[pool.name], kind, workers, pool.offer.devices, pool.name

    def _idle_for(self, job: QueuedJob | RunningJob, held: Sequence[Hold], wanted: int, zone: Zone) -> int:
        wanted = self._allowed(job.owner, wanted)
        pools = [pool for pool in self._pools if pool.zone == zone.key and not pool.silent]
        for pool in sorted(pools, key=lambda pool: (bool(pool.fault), pool.coming <= self._imagined[pool.name])):
            is_useful = suits(pool.offer, job.needs) and not _is_doubtful(pool, job)
            while is_useful and self._room(pool) and (idle := zone.idle_for(job.needs, held)) < wanted:
                node = self._imagine(pool)
                if not (is_useful := zone.idle_for(job.needs, held) > idle):
                    self._dismiss(pool, node)
        if more := super()._idle_for(job, held, wanted, zone):
            self._demand.awaited.update(zone.suitable(job.needs))
        return more

    def _hold_for(self, job: QueuedJob, zone: Zone, pool: Supply | None = None) -> None:
        if not (pool and pool.given_up):
            self._demand.awaited.update(self._plan.gangs.get(job.id) or zone.suitable(job.needs))

    def _has_more(self, pool: Supply, job: QueuedJob) -> bool:
        return bool(self._room(pool) or (pool.room and self._zones[pool.zone].spare >= job.devices))

    def _room(self, pool: Supply) -> int:
        return pool.room - self._imagined[pool.name]

    def _imagine(self, pool: Supply) -> Node:
        self._imagined[pool.name] += 1
        name, devices = f"{pool.name} {self._imagined[pool.name]}", pool.offer.devices
        node = Node(name, pool.accelerator, pool.zone.platform, devices, tuple(range(devices)), pool.offer)
        self._zones[pool.zone].add(node)
        return node

    def _dismiss(self, pool: Supply, node: Node) -> None:
        self._imagined[pool.name] -= 1
        self._zones[pool.zone].remove(node)


def _is_doubtful(pool: Supply, job: QueuedJob | RunningJob) -> bool:
    """Whether the job needs something that the pool has neither described nor shown yet."""
    needs: Needs = job.needs
    unknown = any(
        getattr(needs, name) and getattr(pool.offer, name) is None for name in ("gpu_memory", "memory", "cpus")
    )
    return not pool.platform and (unknown or job.accelerator not in ("auto", pool.accelerator))


def _reason(pool: Supply) -> str:
    if pool.fault:
        return f'waiting for the pool "{pool.name}", which cannot start a worker: {pool.fault}'
    detail = f": {pool.detail}" if pool.detail else ""
    return f'waiting for the pool "{pool.name}", which is starting a worker for it{detail}'
