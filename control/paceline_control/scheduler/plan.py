"""Which job gets which devices: a pure function of the queue and the cluster.

Jobs are served in fair-share order. One that does not fit lets later ones backfill its devices. It takes those
devices back once that would let it start, which costs the borrowers a checkpoint and no steps.

An elastic job queues for its minimum. It gets more only from what is left when the whole queue has been served.

A job's devices are all of one platform. One that has begun waits for its own, unless that could never hold it.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from types import MappingProxyType

from paceline_control.scheduler.fair_share import FairShareQueue, QueuedJob
from paceline_control.scheduler.resource_pool import SURPLUS, ResourcePool, RunningJob

ACCELERATORS = ("cuda", "cpu")
"""In the order that `auto` prefers them."""


@dataclass(frozen=True)
class Node:
    """A worker's devices of one platform."""

    id: str
    accelerator: str
    platform: str
    devices: int
    free: tuple[int, ...]


@dataclass(frozen=True)
class Account:
    turn: int = 0
    max_devices: int | None = None
    barred: str | None = None
    """Why none of its jobs may start."""


Gang = dict[str, tuple[int, ...]]
"""Devices by node. The first node has rank 0."""


@dataclass
class Placement:
    gangs: dict[str, Gang] = field(default_factory=dict)
    preempted_for: dict[str, str] = field(default_factory=dict)
    shrunk: set[str] = field(default_factory=set)
    """Those of `preempted_for` that give up only their surplus."""
    growth: dict[str, int] = field(default_factory=dict)
    """For running jobs, the idle devices that each could add."""
    reasons: dict[str, str] = field(default_factory=dict)
    turns: dict[str, int] = field(default_factory=dict)
    """To be kept for the next plan: of the jobs that start, and of the first that waits in each user's queue."""
    served: dict[str, int] = field(default_factory=dict)
    """The new turn of each user whose job starts."""
    cut_short: bool = False
    """It reached its limit, and says nothing of the rest of the queue."""


def plan(
    nodes: Sequence[Node],
    running: Sequence[RunningJob],
    waiting: Sequence[QueuedJob],
    owners: Mapping[str, Account] = MappingProxyType({}),
    drained: int = 0,
    limit: int = sys.maxsize,
    away: Mapping[str, int] = MappingProxyType({}),
) -> Placement:
    """`drained` counts the devices of workers that take no jobs. No more than `limit` jobs start or are preempted.

    `away` has, by platform, the devices of workers that are expected back.
    """
    return _Planner(nodes, running, waiting, owners, drained, away).run(limit)


class _Planner:
    def __init__(
        self,
        nodes: Sequence[Node],
        running: Sequence[RunningJob],
        waiting: Sequence[QueuedJob],
        owners: Mapping[str, Account],
        drained: int,
        away: Mapping[str, int],
    ) -> None:
        self._owners, self._away = owners, away
        self._wanted = {job.id: job.devices - job.min_devices for job in waiting if job.min_devices}
        self._growing = [job for job in running if job.wanted and not job.stopping]
        self._started: list[tuple[QueuedJob, _PlatformPool]] = []
        running = [piece for job in running for piece in job.pieces()]
        waiting = [replace(job, devices=job.min_devices) if job.min_devices else job for job in waiting]
        self._queue = FairShareQueue(waiting, {name: owner.turn for name, owner in owners.items()})
        kinds = dict.fromkeys(
            (name, node.platform) for name in ACCELERATORS for node in nodes if node.accelerator == name
        )
        self._pools = [_PlatformPool(*kind, nodes, running) for kind in kinds]
        self._quotas: dict[str, ResourcePool] = {}
        for name, owner in owners.items():
            if owner.max_devices is not None:
                own = [job for job in running if job.owner == name]
                self._quotas[name] = ResourcePool(owner.max_devices - sum(job.devices for job in own), own)
        self._drained = f", and {drained} on drained workers" if drained else ""
        self._fronts: dict[tuple[str, int], tuple[str, int | None]] = {}
        """By owner and priority, the first job that goes on waiting, and its turn; None to go to the back."""
        self._choices: dict[tuple[str, int, str | None], tuple[list[_PlatformPool], str]] = {}
        self._plan = Placement()

    def run(self, limit: int) -> Placement:
        for job, turn in self._queue:
            if reason := self._start(job, turn):
                self._plan.reasons[job.id] = reason
            if len(self._plan.preempted_for) >= (left := limit - len(self._plan.gangs)):
                # The next plan counts these victims' devices as coming free, and finds the others again.
                self._plan.preempted_for = dict(islice(self._plan.preempted_for.items(), left))
                self._plan.cut_short = True
                break
        else:
            self._hand_out_the_rest()
        for job_id, kept in self._fronts.values():
            self._plan.turns[job_id] = self._queue.latest if kept is None else kept
        return self._plan

    def _hand_out_the_rest(self) -> None:
        """First to the jobs that start now, as it costs them no restart."""
        for job, pool in self._started:
            if more := self._idle_for(job.owner, self._wanted[job.id], pool):
                pool.give_back(self._plan.gangs[job.id])
                self._plan.gangs[job.id] = pool.take(job.devices + more)
        for running in sorted(self._growing, key=lambda job: (-job.priority, job.turn, job.submitted_at)):
            for pool in (pool for pool in self._pools if pool.holds(running)):
                if more := self._idle_for(running.owner, running.wanted, pool):
                    self._plan.growth[running.id] = more
                    pool.spare -= more

    def _idle_for(self, owner: str, wanted: int, pool: "_PlatformPool") -> int:
        """It is counted toward the owner's limit."""
        quota, account = self._quotas.get(owner), self._owners.get(owner)
        more = max(0, min(wanted, pool.spare, quota.spare if quota else wanted))
        if account and account.barred:
            return 0
        if quota:
            quota.spare -= more
        return more

    def _start(self, job: QueuedJob, turn: int) -> str | None:
        """Place the job, or say why it waits."""
        if (wish := (job.accelerator, job.devices, job.platform)) not in self._choices:
            self._choices[wish] = self._choose_pools(job)
        large_enough, for_want_of_devices = self._choices[wish]
        if not large_enough:
            return for_want_of_devices

        owner, quota = self._owners.get(job.owner), self._quotas.get(job.owner)
        own = quota.victims_for(job, turn) if quota else []
        if own is None or (owner and owner.barred):
            # It could not have used the devices that others take meanwhile, so it has no claim to them later.
            self._fronts.setdefault((job.owner, job.priority), (job.id, None))
            assert owner
            return owner.barred or f"waiting within {job.owner}'s devices limit of {owner.max_devices}"

        ready = self._best_of([pool for pool in large_enough if pool.spare >= job.devices], job)
        if ready and (not quota or quota.spare >= job.devices):
            self._plan.gangs[job.id], self._plan.turns[job.id] = ready.take(job.devices), turn
            self._started += [(job, ready)] if job.id in self._wanted else []
            self._plan.served[job.owner] = self._queue.serve(job)
            if quota:
                quota.spare -= job.devices
            return None
        self._fronts.setdefault((job.owner, job.priority), (job.id, turn))
        if self._preempt_for(job, turn, large_enough, own):
            return "waiting for other jobs to checkpoint and make room"
        return for_want_of_devices

    def _best_of(self, ready: list["_PlatformPool"], job: QueuedJob) -> "_PlatformPool | None":
        """Of the preferred accelerator, the pool that gives it most, and then the one that it fits best."""
        if len(ready) < 2:
            return next(iter(ready), None)
        most = job.devices + self._wanted.get(job.id, 0)
        alike = (pool for pool in ready if pool.accelerator == ready[0].accelerator)
        return min(alike, key=lambda pool: (-min(most, pool.spare), pool.misfit(most)))

    def _choose_pools(self, job: QueuedJob) -> tuple[list["_PlatformPool"], str]:
        """The pools that could hold the job, and the reason to give if none does."""
        allowed = [pool for pool in self._pools if job.accelerator in ("auto", pool.accelerator)]
        wanted = _describe(job, any(pool.size for pool in self._pools if pool not in allowed))
        if not (large_enough := [pool for pool in allowed if pool.size >= job.devices]):
            most = max((pool.size for pool in allowed), default=0)
            unlike = len(allowed) > len({pool.accelerator for pool in allowed})
            return [], f"needs {wanted}{' of one platform' * unlike}; the cluster has {most}{self._drained}"
        own = [pool for pool in allowed if pool.platform == job.platform]
        if job.platform and own != large_enough:
            why = f"as only its own platform, {job.platform}, keeps its bits"
            if (present := sum(pool.size for pool in own)) >= job.devices:
                return own, f"waiting for {wanted} to come free, {why}"
            if present + self._away.get(job.platform, 0) >= job.devices:
                return [], f"waiting for a worker to come back, {why}"
        return large_enough, f"waiting for {wanted} to come free"

    def _preempt_for(self, job: QueuedJob, turn: int, pools: Sequence["_PlatformPool"], own: list[RunningJob]) -> bool:
        """`own` are its owner's jobs that must go in any case, to keep that user within the limit."""
        options = [(pool, more) for pool in pools if (more := pool.victims_for(job, turn, own)) is not None]
        if not options:
            return False
        pool, more = min(options, key=lambda option: bool(option[1]))
        for each in (*self._pools, *self._quotas.values()):
            each.expect([*own, *more])
        pool.promise(job)
        if job.owner in self._quotas:
            self._quotas[job.owner].promise(job)
        self._queue.serve(job)
        for victim in (*own, *more):
            if victim.priority != SURPLUS:
                self._plan.shrunk.discard(victim.id)
            elif victim.id not in self._plan.preempted_for:
                self._plan.shrunk.add(victim.id)
            self._plan.preempted_for[victim.id] = job.id
        return True


def _describe(job: QueuedJob, other_kinds_exist: bool) -> str:
    kind = f"{job.accelerator} " if other_kinds_exist else ""
    return f"{job.devices} {kind}device{'' if job.devices == 1 else 's'}"


class _PlatformPool(ResourcePool):
    """The devices of one platform. A job's ranks all come from one pool."""

    def __init__(self, accelerator: str, platform: str, nodes: Sequence[Node], running: Sequence[RunningJob]) -> None:
        self.accelerator, self.platform = accelerator, platform
        nodes = [node for node in nodes if (node.accelerator, node.platform) == (accelerator, platform)]
        self._free = {node.id: node.free for node in nodes}
        self.size = sum(node.devices for node in nodes)
        super().__init__(sum(map(len, self._free.values())), list(filter(self.holds, running)))

    def holds(self, job: RunningJob) -> bool:
        return job.accelerator == self.accelerator and job.platform in (None, self.platform)

    def misfit(self, devices: int) -> tuple[bool, int]:
        """Least for the tightest node that holds them all, and else for the roomiest."""
        return min((len(free) < devices, abs(len(free) - devices)) for free in self._free.values())

    def give_back(self, gang: Gang) -> None:
        for name, devices in gang.items():
            self._free[name] = tuple(sorted(self._free[name] + devices))
            self.spare += len(devices)

    def take(self, devices: int) -> Gang:
        gang: Gang = {}
        needed = devices
        while needed:
            # The tightest node that holds the rest, which leaves roomy ones to large jobs; else the roomiest.
            sizes = {name: len(free) for name, free in self._free.items() if free}
            fitting = [name for name, size in sizes.items() if size >= needed]
            name = min(fitting, key=sizes.__getitem__) if fitting else max(sizes, key=sizes.__getitem__)
            gang[name], self._free[name] = self._free[name][:needed], self._free[name][needed:]
            needed -= len(gang[name])
        self.spare -= devices
        return gang
