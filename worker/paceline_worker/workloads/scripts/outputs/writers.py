"""Follows which files a script has open for writing."""

import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from paceline_worker.workloads.scripts.outputs.scanning import CLOCK_TICK_NS

LAUNCHER_SECONDS = 10.0
"""A shell or `torchrun` may outlive a killed process by so long, while the file that it wrote lies closed and still."""


class _Exit(NamedTuple):
    """Of the processes that ended between two looks, perhaps by a kill."""

    noticed_at: float
    open_files: set[str]
    span: range
    """From the one look to the other, in the nanoseconds of a file's time."""


class Writers:
    def __init__(self, find: Callable[[], dict[int, set[str]]]) -> None:
        self._find, self._looking = find, threading.Lock()
        self._by_process: dict[int, set[str]] = {}
        self._looked_at = 0
        self._opened_at: dict[str, float] = {}
        self._exits: list[_Exit] = []

    def look(self) -> set[str]:
        """The files that are open now."""
        with self._looking:
            began = time.time_ns()
            before, now, clock = self._by_process, self._find(), time.monotonic()
            held = set[str]().union(*now.values())
            exits = [each._replace(open_files=each.open_files - held) for each in self._exits]
            if now.keys() - before.keys():  # the command has gone on to another program, so the last one ended well
                exits = []
            elif gone := before.keys() - now.keys():
                span = range(self._looked_at - CLOCK_TICK_NS, time.time_ns())
                exits.append(_Exit(clock, set[str]().union(*(before[pid] for pid in gone)) - held, span))
            elif now:  # time tells nothing unless the command lives on, as this process may itself have stood still
                exits = [each for each in exits if each.noticed_at > clock - LAUNCHER_SECONDS]
            self._by_process, self._looked_at, self._exits = now, began, exits
            self._opened_at = {path: self._opened_at.get(path, clock) for path in held | self.dropped}
            return held

    @property
    def dropped(self) -> set[str]:
        """Those that were last seen open in a process that has just ended."""
        return set[str]().union(*(each.open_files for each in self._exits))

    @property
    def unseen(self) -> list[range]:
        """A file that was last changed at one of these times may have been open in such a process, and not seen."""
        return [each.span for each in self._exits]

    def open_seconds(self, path: str) -> float:
        return time.monotonic() - self._opened_at.get(path, math.inf)
