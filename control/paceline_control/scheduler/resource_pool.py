"""A number of devices that some jobs share, and which of those jobs to preempt so that another can start."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from paceline_control.scheduler.fair_share import QueuedJob
from paceline_control.scheduler.fit import ANY, Needs

SURPLUS = -(2**31)
"""A priority below that of any job."""


class Hold(NamedTuple):
    """A job's devices on one node."""

    node: str
    devices: int
    is_first: bool = True
    """If not, another piece of the job has the cores and the memory that it named."""


@dataclass(frozen=True, eq=False)
class RunningJob:
    """A job's devices in one zone."""

    id: str
    priority: int
    submitted_at: float
    placed_at: float
    devices: int
    accelerator: str
    """Of no zone, if its worker is leaving."""
    stopping: bool = False
    owner: str = ""
    turn: int = 0
    surplus: int = 0
    """Those of its devices that it can do without."""
    wanted: int = 0
    """How many more it could use."""
    resizing: bool = False
    """It is stopping only to go on with another number of devices."""
    platform: str | None = None
    """Of its devices. It may be left out where an accelerator has only one."""
    site: str | None = None
    needs: Needs = ANY
    on: tuple[Hold, ...] = ()

    def pieces(self) -> tuple["RunningJob", ...]:
        """What it needs, and apart from that its surplus, which any job may take before it preempts another."""
        if not (self.surplus or self.resizing):
            return (self,)
        fewest = left = self.devices - self.surplus
        kept, spare = [], []
        for node, devices, _ in self.on:
            left -= (here := min(devices, left))
            kept += [Hold(node, here)] if here else []
            spare += [Hold(node, devices - here, is_first=not here)] if devices > here else []
        needed = replace(self, devices=fewest, on=tuple(kept), stopping=self.stopping and not self.resizing)
        if not self.surplus:
            return (needed,)
        return needed, replace(self, devices=self.surplus, on=tuple(spare), priority=SURPLUS)


class _PreemptionBound(NamedTuple):
    """The most devices that a job with this turn, waiting since then, could take from others."""

    turn: int
    queued_at: float
    devices: int


class ResourcePool:
    """A zone's devices, or a user's quota of them. It must be asked about each user's jobs of one priority by age."""

    def __init__(self, spare: int, holders: Sequence[RunningJob]) -> None:
        # Devices that are free now, and that soon will be, less those promised to jobs ahead.
        self.spare = spare
        self._coming = sum(job.devices for job in holders if job.stopping)
        self._running = {job for job in holders if not job.stopping}
        self._held: Counter[int] = Counter()
        """Devices by priority."""
        # These two keep the jobs that leave `_running`.
        self._by_priority: dict[int, list[RunningJob]] = defaultdict(list)
        self._by_queue: dict[tuple[str, int], list[RunningJob]] = defaultdict(list)
        for job in sorted((job for job in holders if not job.stopping), key=_standing):
            self._held[job.priority] += job.devices
            self._by_priority[job.priority].append(job)
            self._by_queue[job.owner, job.priority].append(job)
        self._bounds: dict[tuple[str, int], _PreemptionBound] = {}

    def victims_for(self, job: QueuedJob, turn: int, leaving: Sequence[RunningJob] = ()) -> list[RunningJob] | None:
        """The least work whose preemption, beside that of `leaving`, lets `job` start; None if none would."""
        gone = self._running.intersection(leaving)
        short = job.devices - self.spare - self._coming - sum(other.devices for other in gone)
        if short <= 0:
            return []
        # A job can take no more than one ahead of it in its queue, which spares a long queue the search.
        ahead = self._bounds.get((job.owner, job.priority))
        if ahead and ahead.devices < short and ahead.turn <= turn and ahead.queued_at <= job.queued_at:
            return None
        reach = sum(devices for priority, devices in self._held.items() if priority < job.priority)
        reach += sum(other.devices for other in self._borrowers(job, turn))
        self._bounds[job.owner, job.priority] = _PreemptionBound(turn, job.queued_at, reach)
        if reach < short:
            return None
        candidates: list[RunningJob] = []
        for level in self._levels(job, turn):
            candidates += [other for other in level if other not in gone]
            if sum(other.devices for other in candidates) >= short:
                return _smallest_cover(candidates, short)
        return None

    def expect(self, victims: Iterable[RunningJob]) -> None:
        for victim in self._running.intersection(victims):
            self._running.remove(victim)
            self._held[victim.priority] -= victim.devices
            self._coming += victim.devices

    def promise(self, job: QueuedJob) -> None:
        later = min(self._coming, job.devices)
        self._coming -= later
        self.spare -= job.devices - later

    def forget(self) -> None:
        """It may now be asked about the queue from its front again."""
        self._bounds.clear()

    def _levels(self, job: QueuedJob, turn: int) -> Iterator[list[RunningJob]]:
        """The jobs that it may preempt, in the order in which it turns to them."""
        for priority in sorted(priority for priority in self._held if priority < job.priority):
            yield [other for other in self._by_priority[priority] if other in self._running]
        yield self._borrowers(job, turn)

    def _borrowers(self, job: QueuedJob, turn: int) -> list[RunningJob]:
        """The jobs of its priority that stood behind it, and started while it waited."""
        equals = self._by_priority[job.priority]
        later = equals[bisect_right(equals, (turn, job.submitted_at), key=_standing) :]
        behind = [other for other in later if other.owner != job.owner]
        behind += [other for other in self._by_queue[job.owner, job.priority] if other.submitted_at > job.submitted_at]
        return [other for other in behind if other.placed_at >= job.queued_at and other in self._running]


def _standing(job: RunningJob) -> tuple[int, float]:
    return job.turn, job.submitted_at


def _smallest_cover(jobs: Sequence[RunningJob], short: int) -> list[RunningJob]:
    """The jobs with the fewest devices that add up to `short`; on a tie the fewest, lowest and youngest."""
    # For each total of devices, the fewest jobs that have it.
    fewest = np.full(short + max(job.devices for job in jobs), np.inf)
    fewest[0] = 0
    steps = []
    seen: Counter[int] = Counter()
    for job in sorted(jobs, key=lambda job: (job.priority, -job.submitted_at)):
        if seen[job.devices] < short:  # no cover has use for more jobs of this size
            seen[job.devices] += job.devices
            without, with_it = fewest[job.devices : job.devices + short], fewest[:short] + 1
            steps.append((job, with_it < without))
            np.minimum(without, with_it, out=without)
    total = short + int(np.isfinite(fewest[short:]).argmax())
    cover = []
    for job, helped in reversed(steps):
        if 0 <= total - job.devices < short and helped[total - job.devices]:
            cover.append(job)
            total -= job.devices
    return cover[::-1]
