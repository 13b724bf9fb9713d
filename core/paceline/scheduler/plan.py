"""Which job gets which devices: a pure function of the queue and the cluster.

Jobs are served in the order that `turns` gives. One that does not fit lets later ones use the gap. It takes those
devices back once that would let it start, which costs the borrowers a checkpoint and no steps.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType

from paceline.scheduler.turns import Line, Waiting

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
class Running:
    id: str
    priority: int
    submitted_at: float
    placed_at: float
    devices: int
    accelerator: str
    """Of no pool, if its worker is leaving."""
    stopping: bool = False
    owner: str = ""
    turn: int = 0


@dataclass(frozen=True)
class Owner:
    turn: int = 0
    max_devices: int | None = None
    barred: str | None = None
    """Why none of its jobs may start."""


Gang = dict[str, tuple[int, ...]]
"""Devices by machine. The first machine has rank 0."""


@dataclass
class Plan:
    gangs: dict[str, Gang] = field(default_factory=dict)
    preempted_for: dict[str, str] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    turns: dict[str, int] = field(default_factory=dict)
    """To be kept for the next plan: of the jobs that start, and of the first that waits in each line."""
    served: dict[str, int] = field(default_factory=dict)
    """The new turn of each user whose job starts."""


def plan(
    machines: Sequence[Machine],
    running: Sequence[Running],
    waiting: Sequence[Waiting],
    owners: Mapping[str, Owner] = MappingProxyType({}),
    drained: int = 0,
) -> Plan:
    """`drained` counts the devices of workers that take no jobs."""
    return _Planner(machines, running, waiting, owners, drained).run()


class _Planner:
    def __init__(
        self,
        machines: Sequence[Machine],
        running: Sequence[Running],
        waiting: Sequence[Waiting],
        owners: Mapping[str, Owner],
        drained: int,
    ) -> None:
        self._owners = owners
        self._line = Line(waiting, {name: owner.turn for name, owner in owners.items()})
        self._pools = [_Pool(name, machines, running) for name in ACCELERATORS]
        self._allowances: dict[str, _Room] = {}
        for name, owner in owners.items():
            if owner.max_devices is not None:
                own = [job for job in running if job.owner == name]
                self._allowances[name] = _Room(owner.max_devices - sum(job.devices for job in own), own)
        self._drained = f", and {drained} on drained workers" if drained else ""
        self._fronts: dict[tuple[str, int], tuple[str, int | None]] = {}
        """By owner and priority, the first job that goes on waiting, and its turn; None to go to the back."""
        self._plan = Plan()

    def run(self) -> Plan:
        for job, turn in self._line:
            if reason := self._start(job, turn):
                self._plan.reasons[job.id] = reason
        for job_id, kept in self._fronts.values():
            self._plan.turns[job_id] = self._line.latest if kept is None else kept
        return self._plan

    def _start(self, job: Waiting, turn: int) -> str | None:
        """Place the job, or say why it waits."""
        allowed = [pool for pool in self._pools if job.accelerator in ("auto", pool.accelerator)]
        large_enough = [pool for pool in allowed if pool.size >= job.devices]
        wanted = _describe(job, any(pool.size for pool in self._pools if pool not in allowed))
        if not large_enough:
            return f"needs {wanted}; the cluster has {max(pool.size for pool in allowed)}{self._drained}"

        owner, allowance = self._owners.get(job.owner), self._allowances.get(job.owner)
        own = allowance.victims_for(job, turn) if allowance else []
        if own is None or (owner and owner.barred):
            # It could not have used the devices that others take meanwhile, so it has no claim to them later.
            self._fronts.setdefault((job.owner, job.priority), (job.id, None))
            assert owner
            return owner.barred or f"waiting within {job.owner}'s devices limit of {owner.max_devices}"

        ready = next((pool for pool in large_enough if pool.spare >= job.devices), None)
        if ready and (not allowance or allowance.spare >= job.devices):
            self._plan.gangs[job.id], self._plan.turns[job.id] = ready.take(job), turn
            self._plan.served[job.owner] = self._line.serve(job)
            if allowance:
                allowance.spare -= job.devices
            return None
        self._fronts.setdefault((job.owner, job.priority), (job.id, turn))
        if self._make_room(job, turn, large_enough, own):
            return "waiting for other jobs to checkpoint and make room"
        return f"waiting for {wanted} to come free"

    def _make_room(self, job: Waiting, turn: int, pools: Sequence["_Pool"], own: list[Running]) -> bool:
        """`own` are its owner's jobs that must go in any case, to keep that user within the limit."""
        options = [(pool, more) for pool in pools if (more := pool.victims_for(job, turn, own)) is not None]
        if not options:
            return False
        pool, more = min(options, key=lambda option: bool(option[1]))
        for room in (*self._pools, *self._allowances.values()):
            room.expect([*own, *more])
        pool.promise(job)
        if job.owner in self._allowances:
            self._allowances[job.owner].promise(job)
        self._line.serve(job)
        self._plan.preempted_for |= {victim.id: job.id for victim in (*own, *more)}
        return True


def _describe(job: Waiting, other_kinds_exist: bool) -> str:
    kind = f"{job.accelerator} " if other_kinds_exist else ""
    return f"{job.devices} {kind}device{'' if job.devices == 1 else 's'}"


class _Room:
    """A number of devices that some jobs share: a pool's, or a user's allowance."""

    def __init__(self, spare: int, holders: Sequence[Running]) -> None:
        # Devices that are free now, and that soon will be, less those promised to jobs ahead.
        self.spare = spare
        self._coming = sum(job.devices for job in holders if job.stopping)
        self._running = [job for job in holders if not job.stopping]
        self._lowest = min((job.priority for job in self._running), default=float("inf"))
        self._youngest = max((job.submitted_at for job in self._running), default=0.0)
        self._owners = {job.owner for job in self._running}

    def victims_for(self, job: Waiting, turn: int, leaving: Sequence[Running] = ()) -> list[Running] | None:
        """The least work whose preemption, beside that of `leaving`, lets `job` start; None if none would."""
        short = job.devices - self.spare - self._coming
        short -= sum(other.devices for other in leaving if other in self._running)
        if short <= 0:
            return []
        behind_all = self._owners == {job.owner} and self._youngest <= job.submitted_at
        if self._lowest > job.priority or (self._lowest == job.priority and behind_all):
            return None  # spares most of a long queue the look at each running job
        candidates = [other for other in self._running if _yields(other, job, turn) and other not in leaving]
        for ceiling in sorted({other.priority for other in candidates}):
            low = [other for other in candidates if other.priority <= ceiling]
            if sum(other.devices for other in low) >= short:
                return _smallest_cover(low, short)
        return None

    def expect(self, victims: Sequence[Running]) -> None:
        self._coming += sum(other.devices for other in self._running if other in victims)
        self._running = [other for other in self._running if other not in victims]

    def promise(self, job: Waiting) -> None:
        later = min(self._coming, job.devices)
        self._coming -= later
        self.spare -= job.devices - later


class _Pool(_Room):
    """The devices of one accelerator. A job's ranks all come from one pool."""

    def __init__(self, accelerator: str, machines: Sequence[Machine], running: Sequence[Running]) -> None:
        self.accelerator = accelerator
        self._machines = [machine for machine in machines if machine.accelerator == accelerator]
        self._free = {machine.id: machine.free for machine in self._machines}
        self.size = sum(machine.devices for machine in self._machines)
        super().__init__(sum(map(len, self._free.values())), [job for job in running if job.accelerator == accelerator])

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


def _yields(other: Running, job: Waiting, turn: int) -> bool:
    if other.priority != job.priority:
        return other.priority < job.priority
    if other.placed_at < job.queued_at:
        return False
    # It started while `job` waited, so it has only borrowed its devices if it stood behind it.
    if other.owner == job.owner:
        return other.submitted_at > job.submitted_at
    return (other.turn, other.submitted_at) > (turn, job.submitted_at)


def _smallest_cover(jobs: Sequence[Running], short: int) -> list[Running]:
    """The jobs with the fewest devices that add up to `short`; on a tie the fewest, lowest and youngest."""
    covers: dict[int, list[Running]] = {0: []}
    for job in sorted(jobs, key=lambda job: (job.priority, -job.submitted_at)):
        for total, cover in list(covers.items()):
            larger = total + job.devices
            if total < short and (larger not in covers or len(cover) + 1 < len(covers[larger])):
                covers[larger] = [*cover, job]
    return covers[min(total for total in covers if total >= short)]
