"""Counts a job's memory with no cgroup, as a cgroup would: each page once, and no page that a file on disk backs.

A sum of resident sizes would count a DataLoader's dataset once for each of its processes, and all of a mapped file.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from paceline_worker.limits.files import LooseFiles
from paceline_worker.limits.pacing import Pace
from paceline_worker.limits.tree import PAGE, JobProcess

_AMOUNT = re.compile(rb"^(\w+): +(\d+) kB", re.MULTILINE)
_SHARED_MAPPING = re.compile(
    rb"^\S+ ...s \S+ (\w+):(\w+) (\d+) .* \(deleted\)\n(?:.*\n)+?Pss: +(\d+) kB",
    re.MULTILINE,
)


class MemoryMeter:
    def __init__(self, limit: float, files: LooseFiles) -> None:
        self._limit, self._files = limit, files
        self._pace = Pace()
        self._overcount = 0
        """By how much the resident sizes exceeded the true count, when that was last made."""

    def is_passed(self, members: Sequence[JobProcess]) -> bool:
        """The true count walks page tables, so it is made only where the resident sizes leave a doubt."""
        resident = sum(each.resident for each in members) + self._files.in_ram()
        if resident < self._limit or not self._pace.is_due(resident - self._overcount >= self._limit):
            return False
        with self._pace.measuring():
            self._overcount = resident - (found := self.count(members))
        # Twice, as a page counts double in a process that forks or ends during a count.
        return found >= self._limit and self.count(members) >= self._limit

    def count(self, members: Sequence[JobProcess]) -> int:
        amounts = {each.pid: _proportional(each.pid) for each in members}
        found = sum(private for private, _ in amounts.values()) + self._files.in_ram()
        if found < self._limit <= found + sum(shared for _, shared in amounts.values()):
            found += sum(self._only_mapped(pid) for pid, (_, shared) in amounts.items() if shared)
        return found

    def _only_mapped(self, pid: int) -> int:
        """Its part of the shared memory that has no name and no open descriptor."""
        total = 0
        with suppress(OSError):
            for major, minor, inode, size in _SHARED_MAPPING.findall(Path(f"/proc/{pid}/smaps").read_bytes()):
                device = os.makedev(int(major, 16), int(minor, 16))
                if device in self._files.ram_devices and (device, int(inode)) not in self._files.in_memory:
                    total += int(size) << 10
        return total


class MemoryGauge:
    """Follows the count closely at little cost. Between two counts, it adds what each process has gained or freed."""

    def __init__(self, part: float) -> None:
        self._pace = Pace(part)
        self._anonymous: dict[tuple[int, int], int] = {}
        self._overcounts: dict[tuple[int, int], int] = {}
        """By pid and birth: a process's anonymous memory, and how much of that was other processes' part."""
        self._shared = 0

    def look(self, members: Sequence[JobProcess]) -> None:
        self._anonymous = {(each.pid, each.born): _anonymous(each.pid) for each in members}
        # All that a new process has may be its parent's, as a DataLoader's is.
        self._overcounts = {key: self._overcounts.get(key, size) for key, size in self._anonymous.items()}

    def estimate(self, in_files: int) -> int:
        if self._pace.is_due():
            with self._pace.measuring():
                self._shared = 0
                for key in self._anonymous:
                    private, shared = _proportional(key[0])
                    self._anonymous[key] = size = _anonymous(key[0])
                    self._overcounts[key], self._shared = size - private, self._shared + shared
        private = sum(max(0, size - self._overcounts[key]) for key, size in self._anonymous.items())
        return private + max(self._shared, in_files)  # what is shared is mostly those files, mapped


def _anonymous(pid: int) -> int:
    with suppress(OSError), open(f"/proc/{pid}/statm", "rb", buffering=0) as file:  # noqa: PTH123
        _, resident, of_files, *_ = map(int, file.read(256).split())
        return (resident - of_files) * PAGE
    return 0


def _proportional(pid: int) -> tuple[int, int]:
    """Its parts of the anonymous and of the shared memory that it has. A page of n processes counts 1/n."""
    with suppress(OSError, KeyError):
        sizes = {
            name: int(size) << 10 for name, size in _AMOUNT.findall(Path(f"/proc/{pid}/smaps_rollup").read_bytes())
        }
        if b"Pss_Anon" not in sizes:  # before Linux 5.3
            return min(sizes[b"Pss"], sizes[b"Anonymous"]), sizes[b"Pss"]
        return sizes[b"Pss_Anon"], sizes[b"Pss_Shmem"]
    return _anonymous(pid), 0  # a process can forbid the above
