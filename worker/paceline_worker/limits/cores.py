"""Holds a job to its cores with no cgroup, by pausing it until it has earned the CPU time that it took.

Unlike a narrower affinity, that leaves the cores that the job sees as they are, and with them its threads and bits.
"""

import os
import signal
import time

from paceline_worker.limits.tree import Tree, send

BURST_SECONDS = 1.0
"""A job may save up so much of its cores' time."""


class Throttle:
    def __init__(self, cpus: float) -> None:
        self._cpus = cpus
        self._credit = cpus * BURST_SECONDS
        self._seconds, self._clock = 0.0, time.monotonic()
        self._is_paused = False

    @property
    def is_tight(self) -> bool:
        """Whether it should be asked again soon, to keep the pauses short."""
        return self._credit < self._cpus * BURST_SECONDS / 2

    def hold(self, tree: Tree) -> None:
        seconds = tree.cpu_seconds
        elapsed = (clock := time.monotonic()) - self._clock
        # A child that ends between two reads may be missed once, and then its whole life would seem to be new.
        used = min(max(0.0, seconds - self._seconds), 2 * elapsed * (os.cpu_count() or 1))
        self._seconds, self._clock = seconds, clock
        self._credit = min(self._credit + self._cpus * elapsed - used, self._cpus * BURST_SECONDS)
        if self._credit < 0:
            self._is_paused = True
            send(tree.users, signal.SIGSTOP)
        else:
            self.release(tree)

    def release(self, tree: Tree) -> None:
        if self._is_paused:
            self._is_paused = False
            send(reversed(tree.users), signal.SIGCONT)
