"""Which job gets which devices: a pure function of the queue and the cluster.

Jobs are served in fair-share order. One that does not fit lets later ones backfill its devices. It takes those
devices back once that would let it start, which costs the borrowers a checkpoint and no steps.

An elastic job queues for its minimum. It gets more only from what is left when the whole queue has been served.

A job's devices are all of one platform at one site. One that has begun waits for its own platform, unless that could
never hold it.
"""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from types import MappingProxyType

from paceline_control.scheduler.choices import Prospects, Supply, choose
from paceline_control.scheduler.fair_share import FairShareQueue, QueuedJob
from paceline_control.scheduler.fit import Needs
from paceline_control.scheduler.resource_pool import SURPLUS, Hold, ResourcePool, RunningJob
from paceline_control.scheduler.zones import Gang, Load, Node, Zone, ZoneKey, holds_of

MAKING_ROOM = "waiting for other jobs to checkpoint and make room"


@dataclass(frozen=True)
class Account:
    turn: int = 0
    max_devices: int | None = None
    barred: str | None = None
    """Why none of its jobs may start."""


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
    pools: Sequence[Supply] = (),
) -> Placement:
    """`drained` counts the devices of workers that take no jobs. No more than `limit` jobs start or are preempted.

    `away` has, by platform, the devices of workers that are expected back.
    """
    return Planner(nodes, running, waiting, owners, away, pools, drained).run(limit)


class Planner:
    def __init__(
        self,
        nodes: Sequence[Node],
        running: Sequence[RunningJob],
        waiting: Sequence[QueuedJob],
        owners: Mapping[str, Account],
        away: Mapping[str, int],
        pools: Sequence[Supply],
        drained: int = 0,
    ) -> None:
        self._owners, self._away, self._pools, self._drained = owners, away, pools, drained
        self._wanted = {job.id: job.devices - job.min_devices for job in waiting if job.min_devices}
        self._growing = [job for job in running if job.wanted and not job.stopping]
        self._started: list[tuple[QueuedJob, Zone]] = []
        """The elastic ones among the jobs that start."""
        running = [piece for job in running for piece in job.pieces()]
        waiting = [replace(job, devices=job.min_devices) if job.min_devices else job for job in waiting]
        self._queue = FairShareQueue(waiting, {name: owner.turn for name, owner in owners.items()})
        self._zones = zones_of(nodes, running, waiting, pools)
        self._quotas: dict[str, ResourcePool] = {}
        for name, owner in owners.items():
            if owner.max_devices is not None:
                own = [job for job in running if job.owner == name]
                self._quotas[name] = ResourcePool(owner.max_devices - sum(job.devices for job in own), own)
        self._fronts: dict[tuple[str, int], tuple[str, int | None]] = {}
        """By owner and priority, the first job that goes on waiting, and its turn; None to go to the back."""
        self._choices: dict[tuple[str, int, str | None, Needs], Prospects] = {}
        self._immovable: set[tuple[Zone, Needs, int]] = set()
        self._plan = Placement()

    def run(self, limit: int) -> Placement:
        # Until another job is served, one fares no better than its like ahead of it. That spares a long queue the work.
        stuck: dict[tuple[object, ...], tuple[float, str]] = {}
        for job, turn in self._queue:
            like = job.owner, job.priority, job.devices, job.accelerator, job.platform, job.needs
            if (ahead := stuck.get(like)) and ahead[0] <= job.queued_at:
                self._plan.reasons[job.id] = ahead[1]
                continue
            if reason := self._start(job, turn):
                self._plan.reasons[job.id] = reason
            if not reason or reason == MAKING_ROOM:
                stuck.clear()
            elif job.owner not in self._quotas:
                stuck[like] = job.queued_at, reason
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
        # Until none could grow, or they would restart for that, be placed as now, and so on for ever.
        while sum(map(self._enlarge, range(len(self._started)))):
            pass
        for running in sorted(self._growing, key=lambda job: (-job.priority, job.turn, job.submitted_at)):
            for zone in (zone for zone in self._zones.values() if zone.holds(running)):
                other, more = self._at_another_site(running, running.on, running.devices, running.wanted, zone)
                if more:
                    self._plan.growth[running.id] = more
                    other.spare -= running.devices + more
                elif more := self._idle_for(running, running.on, running.wanted, zone):
                    self._plan.growth[running.id] = more
                    zone.spare -= more

    def _enlarge(self, place: int) -> int:
        """Give one of the elastic jobs that start more devices. Returns how many."""
        job, home = self._started[place]
        held = holds_of(gang := self._plan.gangs[job.id])
        has = sum(hold.devices for hold in held)
        wanted, zone = job.devices + self._wanted[job.id] - has, home
        if not (more := self._idle_for(job, held, wanted, home)):
            zone, more = self._at_another_site(job, held, has, wanted, home)
        if more:
            home.give_back(job.needs, gang)
            self._plan.gangs[job.id], self._started[place] = zone.take(job.needs, has + more), (job, zone)
        return more

    def _at_another_site(
        self, job: QueuedJob | RunningJob, held: Sequence[Hold], has: int, wanted: int, home: Zone
    ) -> tuple[Zone, int]:
        """Where it gains most by moving, and how much, if it cannot grow where it is. That counts toward its limit."""
        others = [zone for key, zone in self._zones.items() if key._replace(site=home.key.site) == home.key != key]
        if not others or home.idle_for(job.needs, held):
            return home, 0
        zone = max(others, key=lambda zone: zone.idle_for(job.needs))
        more = self._allowed(job.owner, min(wanted, zone.idle_for(job.needs) - has))
        if quota := self._quotas.get(job.owner):
            quota.spare -= more
        return zone, more

    def _idle_for(self, job: QueuedJob | RunningJob, held: Sequence[Hold], wanted: int, zone: Zone) -> int:
        """It is counted toward the owner's limit."""
        more = min(self._allowed(job.owner, wanted), zone.idle_for(job.needs, held))
        if quota := self._quotas.get(job.owner):
            quota.spare -= more
        return more

    def _allowed(self, owner: str, wanted: int) -> int:
        quota, account = self._quotas.get(owner), self._owners.get(owner)
        return 0 if account and account.barred else max(0, min(wanted, quota.spare if quota else wanted))

    def _choice(self, job: QueuedJob) -> Prospects:
        if not (choice := self._choices.get(wish := (job.accelerator, job.devices, job.platform, job.needs))):
            choice = self._choices[wish] = choose(job, self._zones, self._pools, self._away, self._drained)
        return choice

    def _start(self, job: QueuedJob, turn: int) -> str | None:
        """Place the job, or say why it waits."""
        zones, pools, for_want_of_devices, _ = self._choice(job)
        if not (zones or pools):
            return for_want_of_devices
        if (own := self._within_limit(job, turn)) is None:
            # It could not have used the devices that others take meanwhile, so it has no claim to them later.
            self._fronts.setdefault((job.owner, job.priority), (job.id, None))
            owner = self._owners[job.owner]
            return owner.barred or f"waiting within {job.owner}'s devices limit of {owner.max_devices}"
        is_served = self._serve(job, turn, zones, own)
        if is_served and job.id in self._plan.gangs:
            return None
        self._fronts.setdefault((job.owner, job.priority), (job.id, turn))
        return MAKING_ROOM if is_served else for_want_of_devices

    def _within_limit(self, job: QueuedJob, turn: int) -> list[RunningJob] | None:
        """Its owner's jobs that must go in any case, to keep that user within the limit; None if it may not start."""
        if (owner := self._owners.get(job.owner)) and owner.barred:
            return None
        quota = self._quotas.get(job.owner)
        return quota.victims_for(job, turn) if quota and job.devices else []

    def _serve(self, job: QueuedJob, turn: int, zones: Sequence[Zone], own: list[RunningJob]) -> Zone | None:
        """Start the job, or make room for it. Gives the zone in which that was done."""
        quota = self._quotas.get(job.owner) if job.devices else None
        if (quota and quota.spare < job.devices) or not (zone := self._place(job, zones)):
            return self._preempt_for(job, turn, zones, own)
        self._plan.turns[job.id] = turn
        self._started += [(job, zone)] if job.id in self._wanted else []
        self._plan.served[job.owner] = self._queue.serve(job)
        if quota:
            quota.spare -= job.devices
        return zone

    def _place(self, job: QueuedJob, zones: Sequence[Zone]) -> Zone | None:
        if ready := [zone for zone in zones if zone.is_ready_for(job)]:
            zone = self._best_of(ready, job)
            self._plan.gangs[job.id] = zone.take(job.needs, job.devices)
            return zone
        return next((zone for zone in zones if self._move_aside(job, zone)), None) if self._started else None

    def _best_of(self, ready: list[Zone], job: QueuedJob) -> Zone:
        """Of the preferred accelerator, the zone that gives it most, and then the one that it fits best."""
        if len(ready) < 2 or not job.devices:
            return ready[0]
        most = job.devices + self._wanted.get(job.id, 0)
        alike = (zone for zone in ready if zone.key.accelerator == ready[0].key.accelerator)
        return min(alike, key=lambda zone: (-min(most, zone.idle_for(job.needs)), zone.misfit(job.needs, most)))

    def _move_aside(self, job: QueuedJob, zone: Zone) -> bool:
        """Place a job before the elastic ones that start, if those then fit elsewhere in the zone.

        One that shrank for it could otherwise take the very node that it needs, grow, and be shrunk again.
        """
        if zone.spare < job.devices or (wish := (zone, job.needs, job.devices)) in self._immovable:
            return False
        elastic, gangs = [other for other, where in self._started if where is zone], {}
        for other in elastic:
            zone.give_back(other.needs, self._plan.gangs[other.id])
        for each in (job, *elastic):
            if not zone.is_ready_for(each):
                break
            gangs[each] = zone.take(each.needs, each.devices)
        else:
            self._plan.gangs |= {each.id: gang for each, gang in gangs.items()}
            return True
        for each, gang in gangs.items():
            zone.give_back(each.needs, gang)
        for other in elastic:
            zone.occupy(other.needs, self._plan.gangs[other.id])
        self._immovable.add(wish)
        return False

    def _preempt_for(self, job: QueuedJob, turn: int, zones: Sequence[Zone], own: list[RunningJob]) -> Zone | None:
        options = [(zone, more) for zone in zones if (more := zone.victims_for(job, turn, own)) is not None]
        if not options:
            return None
        zone, more = min(options, key=lambda option: bool(option[1]))
        for each in (*self._zones.values(), *self._quotas.values()):
            each.expect([*own, *more])
        zone.promise(job)
        if job.owner in self._quotas:
            self._quotas[job.owner].promise(job)
        self._queue.serve(job)
        for victim in (*own, *more):
            if victim.priority != SURPLUS:
                self._plan.shrunk.discard(victim.id)
            elif victim.id not in self._plan.preempted_for:
                self._plan.shrunk.add(victim.id)
            self._plan.preempted_for[victim.id] = job.id
        return zone


def zones_of(
    nodes: Sequence[Node], running: Sequence[RunningJob], waiting: Sequence[QueuedJob], pools: Sequence[Supply]
) -> dict[ZoneKey, Zone]:
    """Those of GPUs come first. A pool's may have no node yet."""
    offers = {node.id: node.offer for node in nodes}
    left = {name: Load.of_worker(offer) for name, offer in offers.items()}
    even = not any(job.needs.cpus or job.needs.memory for jobs in (running, waiting) for job in jobs)
    for job in (each for each in running if not (even and each.devices)):
        for hold in (each for each in job.on if each.node in offers):
            load = Load.of_job(offers[hold.node], job.needs, hold)
            left[hold.node] = left[hold.node].less(load._replace(devices=0))
    members: dict[ZoneKey, list[Node]] = defaultdict(list)
    for node in nodes:
        members[node.zone].append(node)
    keys = sorted(dict.fromkeys([*members, *(pool.zone for pool in pools)]), key=lambda key: key.accelerator != "cuda")
    return {key: Zone(key, members[key], running, left, even) for key in keys}
