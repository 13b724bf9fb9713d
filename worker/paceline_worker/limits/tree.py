"""Follows a job's processes through /proc, at the cost of one small read for each."""

import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

PAGE = os.sysconf("SC_PAGE_SIZE")
TICKS = os.sysconf("SC_CLK_TCK")
LISTING_SECONDS = 2.0


@dataclass(frozen=True)
class JobProcess:
    pid: int
    parent: int
    born: int
    threads: int
    resident: int
    """In bytes, with all that it shares or maps."""
    seconds: float
    reaped_seconds: float
    """Of CPU time: its own, and that of the children that it has waited for."""

    @classmethod
    def read(cls, pid: int) -> "JobProcess | None":
        try:
            with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:  # noqa: PTH123 - pathlib would double the cost
                words = file.read(4096).rpartition(b")")[2].split()
            own, reaped = ((int(words[at]) + int(words[at + 1])) / TICKS for at in (11, 13))
            return cls(pid, int(words[1]), int(words[19]), int(words[17]), int(words[21]) * PAGE, own, reaped)
        except (OSError, IndexError):
            return None


class Tree:
    """A process that has been seen in it stays in it, even as an orphan."""

    def __init__(self) -> None:
        self.users: list[JobProcess] = []
        self.ours: list[JobProcess] = []
        """The job's own processes, and those of Paceline's above them."""
        self._known: dict[int, tuple[int, int]] = {}
        """By pid: when it was born, and how many generations from it down are Paceline's."""
        self._listed: set[tuple[str, int]] = set()
        self._roots: set[int] = set()
        self._newest, self._listed_at = b"", 0.0

    @property
    def cpu_seconds(self) -> float:
        """Of the job's own processes, living or ended."""
        users = self.users
        return sum(each.seconds for each in users) + sum(each.reaped_seconds for each in (*users, *self.ours))

    def refresh(self, roots: Mapping[int, int]) -> None:
        """`roots` has the processes at the top, each with the number of generations that are Paceline's own."""
        living = {
            pid: member
            for pid, (born, _) in self._known.items()
            if (member := JobProcess.read(pid)) and member.born == born
        }
        known = {pid: self._known[pid] for pid in living}
        if fresh := roots.keys() - self._roots:
            self._roots |= fresh
            self._listed, self._listed_at = set(), 0.0  # their children may have been taken for strangers
        children: dict[int, list[JobProcess]] = {}
        for member in filter(None, map(JobProcess.read, self._newcomers() - living.keys() - fresh)):
            children.setdefault(member.parent, []).append(member)
        for member in filter(None, map(JobProcess.read, fresh)):
            living[member.pid], known[member.pid] = member, (member.born, roots[member.pid])
        parents = list(living)
        for parent in parents:
            for member in children.pop(parent, ()):
                living[member.pid], known[member.pid] = member, (member.born, max(0, known[parent][1] - 1))
                parents.append(member.pid)
        self._known = known
        self.ours = [each for each in living.values() if known[each.pid][1]]
        self.users = [each for each in living.values() if not known[each.pid][1]]

    def _newcomers(self) -> set[int]:
        """A stranger never becomes a descendant, so each is read once. A pid that is used again has another inode."""
        newest, clock = Path("/proc/loadavg").read_bytes().split()[-1], time.monotonic()
        if newest == self._newest and clock < self._listed_at + LISTING_SECONDS:
            return set()
        self._newest, self._listed_at, before = newest, clock, self._listed
        with os.scandir("/proc") as entries:
            self._listed = {(each.name, each.inode()) for each in entries if each.name.isdigit()}
        return {int(name) for name, _ in self._listed - before}


def send(members: Iterable[JobProcess], number: int) -> None:
    for member in members:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(member.pid, number)
