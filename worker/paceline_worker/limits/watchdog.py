"""Watches an attempt's processes, holds them to what no cgroup does, and ends them when they pass a limit."""

import math
import os
import signal
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from paceline.machine import free_disk, reserved_disk
from paceline.periodic import Periodic
from paceline_worker.disk import Disk, remove_tree
from paceline_worker.limits.allowance import JobAllowance
from paceline_worker.limits.cgroups import JobCgroup
from paceline_worker.limits.cores import Throttle
from paceline_worker.limits.files import LooseFiles, written
from paceline_worker.limits.memory import MemoryMeter
from paceline_worker.limits.pacing import Pace
from paceline_worker.limits.tree import Tree, send
from paceline_worker.status import ExitStatus

LOOK_SECONDS = 0.2
TIGHT_SECONDS = 0.04
"""While the job is being held to its cores."""
TEMPORARY = ("tmp", "tmpdir", "home", "image")
"""The folders in an attempt's scratch of which nothing is ever stored."""

Roots = Callable[[], Mapping[int, int]]


def give_back_room(disk: Disk, scratch: Path) -> None:
    """For an attempt whose processes have ended. On a full disk, its last reports would wait for its files to go."""
    if free_disk(scratch) < reserved_disk(scratch):
        for name in (*TEMPORARY, "work", "tree", "output"):
            remove_tree(scratch / name)
        disk.clear_reserve()


class Watchdog:
    def __init__(
        self,
        allowance: JobAllowance,
        cgroup: JobCgroup,
        disk: Disk,
        scratch: Path,
        roots: Roots,
        folders: Collection[Path],
        caches: Collection[Path],
    ) -> None:
        self.breach: ExitStatus | None = None
        self.has_failed = True
        """If not, the job is forgiven the files that it wrote after the last look."""
        self._allowance, self._cgroup = allowance, cgroup
        self._disk, self._scratch, self._roots = disk, scratch, roots
        counted = {self._scratch, *folders} - set(caches)
        self._folders, self._caches = [each for each in counted if counted.isdisjoint(each.parents)], caches
        os.utime(self._scratch)  # for the file system's own clock
        self._since_ns = self._scratch.stat().st_ctime_ns
        self.tree, self.loose = Tree(), LooseFiles(self._disk.home, self._since_ns)
        held = self._cgroup.folders
        self._memory = MemoryMeter(math.inf if "memory" in held else self._allowance.memory, self.loose)
        is_throttled = "cpus" not in held and math.isfinite(self._allowance.cpus)
        self._throttle = Throttle(self._allowance.cpus) if is_throttled else None
        self._surveys, self._walks = Pace(), Pace()
        self.written = 0
        self._free = self._free_at_first = free_disk(self._scratch)
        self._lock, self._ended = threading.Lock(), threading.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Files have a thread of their own, as a walk of millions would leave the job paused or unwatched."""
        with closing(self.loose), ExitStack() as stack:
            stack.callback(self._finish)
            stack.enter_context(Periodic("watch on a job's files", self._watch_files, LOOK_SECONDS))
            stack.enter_context(Periodic("watch on a job's processes", self._watch_processes, 0))
            stack.callback(self._ended.set)
            yield

    def _watch_processes(self) -> None:
        if self._ended.wait(TIGHT_SECONDS if self._throttle and self._throttle.is_tight else LOOK_SECONDS):
            return
        with self._lock:
            self.tree.refresh(self._roots())
            self._check_processes()
            if self.breach:
                self._kill()
            elif self._throttle:
                self._throttle.hold(self.tree)

    def _check_processes(self) -> None:
        users, allowance = self.tree.users, self._allowance
        if self.breach:
            return
        if self._cgroup.was_refused_a_process() or sum(each.threads for each in users) > allowance.processes:
            self.breach = allowance.passed("processes")
        elif self._cgroup.has_run_out_of_memory() or self._memory.is_passed(users):
            self.breach = allowance.passed("memory")

    def _kill(self) -> None:
        """All are stopped first, so that none takes another's death for a reason to start more."""
        send(self.tree.users, signal.SIGSTOP)
        self.tree.refresh(self._roots())
        send(self.tree.users, signal.SIGKILL)
        self._cgroup.kill(spared={each.pid for each in self.tree.ours})

    def _watch_files(self) -> None:
        if self.breach or self._ended.is_set():
            return
        self.loose.find_ram_disks([each.pid for each in self.tree.ours])
        free = free_disk(self._scratch)
        may_be_past = free < 0 or self.written + self._free - free > self._allowance.disk
        if self._surveys.is_due(may_be_past):
            with self._surveys.measuring():
                with self._lock:
                    self.tree.refresh(self._roots())
                self.loose.survey([each.pid for each in self.tree.users])
        if self._walks.is_due(may_be_past) and (breach := self._check_disk()):
            self._end_for_disk(breach)

    def _check_disk(self) -> ExitStatus | None:
        with self._walks.measuring():
            self._free = free_disk(self._scratch)
            self.written = written(self._folders, self._since_ns, self._caches) + self.loose.on_disk
            if self.written > self._allowance.disk:
                return self._allowance.passed("disk")
            if self._free >= 0 or self._disk.clear_reserve():
                self._disk.writers[self._scratch] = self.written
                return None
            total = self._disk.writers[self._scratch] = self.written + written(self._caches, self._since_ns)
        if total < max(reserved_disk(self._scratch), *self._disk.writers.copy().values()):
            return None
        return self._allowance.filled_the_disk(total, is_to_blame=total > self._free_at_first / 2)

    def _end_for_disk(self, breach: ExitStatus) -> None:
        """A script's agent may still store the output, unless that is what takes the room."""
        with self._lock:
            self.breach = self.breach or breach
            self.tree.refresh(self._roots())
            send(self.tree.users, signal.SIGSTOP)
            for name in TEMPORARY:
                remove_tree(self._scratch / name)
            left = written([self._scratch], self._since_ns, self._caches)
            is_hopeless = left > min(self._allowance.disk / 2, self.written / 2)
            send(self.tree.ours if is_hopeless else (), signal.SIGKILL)
            self._kill()

    def _finish(self) -> None:
        """A job may have died of a limit since the last look."""
        with self._lock:
            if self._throttle:
                self._throttle.release(self.tree)
            self._check_processes()
            if self.has_failed and not self.breach:
                is_full = self.loose.in_ram_disks() >= self._allowance.memory * 0.99
                self.breach = self._allowance.passed("memory") if is_full else self._check_disk()
            self.tree.refresh(self._roots())
            self._kill()
        self._disk.writers.pop(self._scratch, None)
