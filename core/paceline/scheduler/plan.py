"""Which job gets which devices: a pure function of the queue and the cluster.

Jobs are served by priority, then age. One that does not fit lets later ones use the gap. It takes those
devices back once that would let it start, which costs the borrowers a checkpoint and no steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

ACCELERATORS = ("cuda", "cpu")
"""In the order that `auto` prefers them."""


@dataclass(frozen=True)
class Machine:
    id: str
    accelerator: str
    platform: str
    devices: int
    free: tuple[int, ...]


@dataclass(frozen=True)
class Waiting:
    id: str
    priority: int
    submitted_at: float
    queued_at: float
    devices: int
    accelerator: str
    platform: str | None = None


@dataclass(frozen=True)
class Running:
    id: str
    priority: int
    submitted_at: float
    placed_at: float
    devices: int
    accelerator: str
    stopping: bool = False


Gang = dict[str, tuple[int, ...]]
"""Devices by machine. The first machine has rank 0."""


@dataclass
class Plan:
    gangs: dict[str, Gang] = field(default_factory=dict)
    preempted_for: dict[str, str] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)


def plan(machines: Sequence[Machine], running: Sequence[Running], waiting: Sequence[Waiting]) -> Plan:
    pools = [_Pool(name, machines, running) for name in ACCELERATORS]
    decided = Plan()
    for job in sorted(waiting, key=_place_in_line):
        allowed = [pool for pool in pools if job.accelerator in ("auto", pool.accelerator)]
        large_enough = [pool for pool in allowed if pool.size >= job.devices]
        wanted = _describe(job, any(pool.size for pool in pools if pool not in allowed))
        if not large_enough:
            have = max(pool.size for pool in allowed)
            decided.reasons[job.id] = f"needs {wanted}; the cluster has {have}"
        elif ready := next((pool for pool in large_enough if pool.spare >= job.devices), None):
            decided.gangs[job.id] = ready.take(job)
        elif _make_room(job, large_enough, decided):
            decided.reasons[job.id] = "waiting for other jobs to checkpoint and make room"
        else:
            decided.reasons[job.id] = f"waiting for {wanted} to come free"
    return decided


def _place_in_line(job: Waiting | Running) -> tuple[int, float]:
    return -job.priority, job.submitted_at


def _describe(job: Waiting, other_kinds_exist: bool) -> str:
    kind = f"{job.accelerator} " if other_kinds_exist else ""
    return f"{job.devices} {kind}device{'' if job.devices == 1 else 's'}"


def _make_room(job: Waiting, pools: Sequence["_Pool"], decided: Plan) -> bool:
    options = [(pool, victims) for pool in pools if (victims := pool.victims_for(job)) is not None]
    if not options:
        return False
    pool, victims = min(options, key=lambda option: bool(option[1]))
    pool.promise(job, victims)
    decided.preempted_for |= {victim.id: job.id for victim in victims}
    return True


class _Pool:
    """The devices of one accelerator. A job's ranks all come from one pool."""

    def __init__(self, accelerator: str, machines: Sequence[Machine], running: Sequence[Running]) -> None:
        self.accelerator = accelerator
        self._machines = [machine for machine in machines if machine.accelerator == accelerator]
        self._free = {machine.id: machine.free for machine in self._machines}
        here = [job for job in running if job.accelerator == accelerator]
        self._running = [job for job in here if not job.stopping]
        self.size = sum(machine.devices for machine in self._machines)
        # Devices that are free now, and that soon will be, less those promised to jobs ahead.
        self.spare = sum(len(free) for free in self._free.values())
        self._coming = sum(job.devices for job in here if job.stopping)
        self._last_in_line = max(map(_place_in_line, self._running), default=None)

    def take(self, job: Waiting) -> Gang:
        machines = [machine for machine in self._machines if self._free[machine.id]]
        matching = [machine for machine in machines if machine.platform == job.platform]
        if sum(len(self._free[machine.id]) for machine in matching) >= job.devices:
            machines = matching
        gang: Gang = {}
        needed = job.devices
        while needed:
            # The tightest machine that holds the rest, which leaves roomy ones to large jobs; else the roomiest.
            sizes = {machine.id: len(self._free[machine.id]) for machine in machines}
            fitting = [name for name, size in sizes.items() if size >= needed]
            name = min(fitting, key=sizes.__getitem__) if fitting else max(sizes, key=sizes.__getitem__)
            gang[name], self._free[name] = self._free[name][:needed], self._free[name][needed:]
            needed -= len(gang[name])
        self.spare -= job.devices
        return gang

    def victims_for(self, job: Waiting) -> list[Running] | None:
        """The least work whose preemption lets `job` start; None if no preemption would."""
        short = job.devices - self.spare - self._coming
        if short <= 0:
            return []
        if not self._last_in_line or self._last_in_line <= _place_in_line(job):
            return None  # spares most of a long queue the look at each running job
        candidates = [other for other in self._running if _yields(other, job)]
        for ceiling in sorted({other.priority for other in candidates}):
            low = [other for other in candidates if other.priority <= ceiling]
            if sum(other.devices for other in low) >= short:
                return _smallest_cover(low, short)
        return None

    def promise(self, job: Waiting, victims: Sequence[Running]) -> None:
        self._running = [other for other in self._running if other not in victims]
        self._coming += sum(victim.devices for victim in victims)
        later = min(self._coming, job.devices)
        self._coming -= later
        self.spare -= job.devices - later


def _yields(other: Running, job: Waiting) -> bool:
    borrowed = other.submitted_at > job.submitted_at and other.placed_at >= job.queued_at
    return other.priority < job.priority or (other.priority == job.priority and borrowed)


def _smallest_cover(jobs: Sequence[Running], short: int) -> list[Running]:
    """The jobs with the fewest devices that add up to `short`; on a tie the fewest, lowest and youngest."""
    covers: dict[int, list[Running]] = {0: []}
    for job in sorted(jobs, key=lambda job: (job.priority, -job.submitted_at)):
        for total, cover in list(covers.items()):
            larger = total + job.devices
            if total < short and (larger not in covers or len(cover) + 1 < len(covers[larger])):
                covers[larger] = [*cover, job]
    return covers[min(total for total in covers if total >= short)]
