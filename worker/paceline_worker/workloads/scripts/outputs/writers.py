"""Follows which files a script has open for writing."""

import math
import threading
import time
from collections.abc import Callable

LAUNCHER_SECONDS = 10.0
"""A shell or `torchrun` may outlive a killed process by so long, while the file that it wrote lies closed and still."""


class Writers:
    def __init__(self, find: Callable[[], dict[int, set[str]]]) -> None:
        self._find, self._looking = find, threading.Lock()
        self._by_process: dict[int, set[str]] = {}
        self._opened_at: dict[str, float] = {}
        self._dropped_at: dict[str, float] = {}

    def look(self) -> set[str]:
        """The files that are open now."""
        with self._looking:
            before, now, clock = self._by_process, self._find(), time.monotonic()
            held = set[str]().union(*now.values())
            dropped = self._dropped_at | {path: clock for pid in before.keys() - now.keys() for path in before[pid]}
            if now.keys() - before.keys():  # the command has gone on to another program, so the last one ended well
                dropped = {}
            dropped = {path: at for path, at in dropped.items() if at > clock - LAUNCHER_SECONDS and path not in held}
            self._opened_at = {path: self._opened_at.get(path, clock) for path in {*held, *dropped}}
            self._by_process, self._dropped_at = now, dropped
            return held

    @property
    def dropped(self) -> set[str]:
        """Those that were last seen open in a process that has just ended, perhaps by a kill."""
        return set(self._dropped_at)

    def open_seconds(self, path: str) -> float:
        return time.monotonic() - self._opened_at.get(path, math.inf)
