"""Measures what a job or a worker uses now. Each costly measurement is kept to a small part of a core."""

import os
import shutil
import time
from collections.abc import Collection
from pathlib import Path

from paceline_worker.limits.files import written
from paceline_worker.limits.memory import MemoryGauge
from paceline_worker.limits.pacing import Pace
from paceline_worker.limits.tree import Tree
from paceline_worker.limits.watchdog import Roots, Watchdog
from paceline_worker.system.gpus import GpuReader

LOOKS_PART, COUNTS_PART, WALKS_PART = 0.002, 0.0015, 0.0005


class TreeMeter:
    """The cores and the memory of a tree of processes."""

    def __init__(self, roots: Roots, watchdog: Watchdog | None = None) -> None:
        """A watchdog follows the tree already, and knows of the memory that is in files."""
        self._roots, self._watchdog = roots, watchdog
        self._tree = watchdog.tree if watchdog else Tree()
        self._memory = MemoryGauge(COUNTS_PART)
        self._looks = Pace(LOOKS_PART)
        self._cpu_seconds, self._clock = 0.0, time.monotonic()

    def read(self) -> dict[str, float] | None:
        """None if it is too soon to look again, or no process runs."""
        if not self._looks.is_due():
            return None
        with self._looks.measuring():
            if not self._watchdog:
                self._tree.refresh(self._roots())
            members, seconds, clock = self._tree.users, self._tree.cpu_seconds, time.monotonic()
            self._memory.look(members)
        if not members:
            return None
        # A child that ends between two reads may be missed once, and then its whole life would seem to be new.
        cores = min(max(0.0, seconds - self._cpu_seconds) / (clock - self._clock), os.cpu_count() or 1)
        self._cpu_seconds, self._clock = seconds, clock
        memory = self._memory.estimate(self._watchdog.loose.in_ram() if self._watchdog else 0)
        return {"cpu": cores, "memory_bytes": memory}


class JobMeter:
    def __init__(
        self,
        roots: Roots,
        watchdog: Watchdog | None,
        scratch: Path,
        caches: Collection[Path],
        reader: GpuReader,
        gpus: Collection[int],
    ) -> None:
        self._processes, self._watchdog = TreeMeter(roots, watchdog), watchdog
        self._scratch, self._caches, self._reader, self._gpus = scratch, caches, reader, gpus
        os.utime(scratch)  # for the file system's own clock
        self._since_ns = scratch.stat().st_ctime_ns
        self._walks, self._written = Pace(WALKS_PART), 0

    def read(self) -> dict[str, float] | None:
        values = self._processes.read()
        return values and values | {"disk_bytes": self._disk()} | self._reader.values(self._gpus)

    def _disk(self) -> int:
        if self._watchdog:
            return self._watchdog.written
        if self._walks.is_due():
            with self._walks.measuring():
                self._written = written([self._scratch], self._since_ns, self._caches)
        return self._written


class WorkerMeter:
    """Its own processes and its jobs', and not its host's, of which Slurm or Kubernetes may have given it a part."""

    def __init__(self, home: Path, reader: GpuReader) -> None:
        self._processes, self._home, self._reader = TreeMeter(lambda: {os.getpid(): 0}), home, reader
        self._gpu_reads = Pace(LOOKS_PART)

    def read(self) -> dict[str, float] | None:
        if self._gpu_reads.is_due():
            with self._gpu_reads.measuring():
                self._reader.refresh()
        if not (values := self._processes.read()):
            return None
        disk = shutil.disk_usage(self._home)
        return values | {"disk_bytes": disk.used, "disk_total_bytes": disk.used + disk.free} | self._reader.values()
