"""Measures what a job or a worker uses now. Each costly measurement is kept to a small part of a core."""

import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from paceline_worker.limits.files import written
from paceline_worker.limits.memory import MemoryGauge
from paceline_worker.limits.pacing import Pace
from paceline_worker.limits.tree import Tree
from paceline_worker.limits.watchdog import Roots, Watchdog
from paceline_worker.system.gpus import GpuReader

LOOKS_PART, COUNTS_PART, WALKS_PART = 0.0015, 0.0015, 0.0005


class _TreeMeter:
    """The cores and the memory of a tree of processes."""

    def __init__(self, roots: Roots, watchdog: Watchdog | None = None) -> None:
        """A watchdog follows the tree already, and knows of the memory that is in files."""
        self._roots, self._watchdog = roots, watchdog
        self._tree = watchdog.tree if watchdog else Tree()
        self._gauge = MemoryGauge(COUNTS_PART)
        self._looks = Pace(LOOKS_PART)
        self._cpu_seconds, self._clock = 0.0, time.monotonic()
        self.counted: tuple[set[int], int] = set(), 0
        """The processes at the last look, and their memory."""

    def read(self, others: Collection["_TreeMeter"] = ()) -> dict[str, float] | None:
        """None if it is too soon to look again, or no process runs. What `others` count of the tree is taken as is."""
        if not self._looks.is_due():
            return None
        # The first look reads every process of the host. To rest in proportion would leave a short job with no curves.
        with self._looks.measuring() if self.counted[0] else nullcontext():
            if not self._watchdog:
                self._tree.refresh(self._roots())
            members, seconds, clock = self._tree.users, self._tree.cpu_seconds, time.monotonic()
            known = [each.counted for each in others]
            theirs = {pid for pids, _ in known for pid in pids}
            for member in members:  # a parent comes before its children
                theirs.update([member.pid] * (member.parent in theirs))
            self._gauge.look([each for each in members if each.pid not in theirs])
        if not members:
            return None
        # A child that ends between two reads may be missed once, and then its whole life would seem to be new.
        cores = min(max(0.0, seconds - self._cpu_seconds) / (clock - self._clock), os.cpu_count() or 1)
        self._cpu_seconds, self._clock = seconds, clock
        memory = self._gauge.estimate(self._watchdog.loose.in_ram() if self._watchdog else 0)
        self.counted = {each.pid for each in members}, memory
        return {"cpu": cores, "memory_bytes": memory + sum(size for _, size in known)}


class _Files:
    """The disk of a job that no watchdog measures."""

    def __init__(self, scratch: Path, caches: Collection[Path]) -> None:
        os.utime(scratch)  # for the file system's own clock
        self._walk = partial(written, [scratch], scratch.stat().st_ctime_ns, caches)
        self._walks, self._written = Pace(WALKS_PART), 0

    @property
    def written(self) -> int:
        if self._walks.is_due():
            with self._walks.measuring():
                self._written = self._walk()
        return self._written


class WorkerMeter:
    """Its own processes and its jobs', and not its host's, of which Slurm or Kubernetes may have given it a part."""

    def __init__(self, pid: int, home: Path, gpus: GpuReader) -> None:
        self._processes, self._home = _TreeMeter(lambda: {pid: 0}), home
        self._gpus, self._gpu_reads = gpus, Pace(LOOKS_PART)
        self._jobs: set[_TreeMeter] = set()
        self._processes.read()  # or the CPU time of its start would fall into its first second

    def read(self) -> dict[str, float] | None:
        if self._gpu_reads.is_due():
            with self._gpu_reads.measuring():
                self._gpus.refresh()
        if not (values := self._processes.read(self._jobs.copy())):
            return None
        disk = shutil.disk_usage(self._home)
        return values | {"disk_bytes": disk.used, "disk_total_bytes": disk.used + disk.free} | self._gpus.values()

    @contextmanager
    def of_job(
        self, roots: Roots, watchdog: Watchdog | None, scratch: Path, caches: Collection[Path], gpus: Collection[int]
    ) -> Iterator[Callable[[], dict[str, float] | None]]:
        """Gives a `read` for one attempt."""
        processes, files = _TreeMeter(roots, watchdog), watchdog or _Files(scratch, caches)

        def read() -> dict[str, float] | None:
            values = processes.read()
            return values and values | {"disk_bytes": files.written} | self._gpus.values(gpus)

        self._jobs.add(processes)
        try:
            yield read
        finally:
            self._jobs.remove(processes)
