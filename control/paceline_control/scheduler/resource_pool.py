"""A number of devices that some jobs share, and which of those jobs to preempt so that another can start."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from paceline_control.scheduler.fair_share import QueuedJob

SURPLUS = -(2**31)
"""A priority below that of any job."""


@dataclass(frozen=True, eq=False)
class RunningJob:
    """A job's devices in one pool."""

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
    surplus: int = 0
    """Those of its devices that it can do without."""
    wanted: int = 0
    """How many more it could use."""
    resizing: bool = False
    """It is stopping only to go on with another number of devices."""
    platform: str | None = None
    """Of its devices. It may be left out where an accelerator has only one."""

    def pieces(self) -> tuple["RunningJob", ...]:
        """What it needs, and apart from that its surplus, which any job may take before it preempts another."""
        if not (self.surplus or self.resizing):
            return (self,)
        needed = replace(self, devices=self.devices - self.surplus, stopping=self.stopping and not self.resizing)
        return (needed, replace(self, devices=self.surplus, priority=SURPLUS)) if self.surplus else (needed,)


class _PreemptionBound(NamedTuple):
    """The most devices that a job with this turn, waiting since then, could take from others."""

    turn: int
    queued_at: float
    devices: int


class ResourcePool:
    """A pool's devices, or a user's quota of them. It must be asked about each user's jobs of one priority by age."""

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
        lower = sorted(priority for priority in self._held if priority < job.priority)
        borrowers = self._borrowers(job, turn)
        reach = sum(self._held[priority] for priority in lower) + sum(other.devices for other in borrowers)
        self._bounds[job.owner, job.priority] = _PreemptionBound(turn, job.queued_at, reach)
        if reach < short:
            return None
        candidates: list[RunningJob] = []
        for level in (*(self._by_priority[priority] for priority in lower), borrowers):
            candidates += [other for other in level if other in self._running and other not in gone]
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
