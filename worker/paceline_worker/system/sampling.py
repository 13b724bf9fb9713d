"""Reads a meter every second, and makes a sample of the readings of each span."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from paceline.periodic import Periodic
from paceline.plane.records import SystemSample, combined

LOOK_SECONDS = 1.0
LONGEST_SPAN = 15.0


def span_at(age: float) -> float:
    """They begin short, so that a job of a few seconds has curves too."""
    return min(age / 4, LONGEST_SPAN)


class SystemSampler:
    def __init__(
        self, read: Callable[[], dict[str, float] | None], send: Callable[[SystemSample], object], since: float
    ) -> None:
        """A sample's `age` counts from `since`, on the monotonic clock."""
        self._read, self._send, self._since = read, send, since
        self._began = self._read_at = self._sent_at = time.monotonic()
        self._readings: list[tuple[float, dict[str, float]]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        with Periodic("system sampler", self._look, LOOK_SECONDS):
            yield
        self._flush()

    def _look(self) -> None:
        # CPU time is counted in hundredths of a second, which says nothing of a shorter while.
        if time.monotonic() < self._read_at + LOOK_SECONDS / 2 or not (values := self._read()):
            return
        before, self._read_at = self._read_at, time.monotonic()
        self._readings.append((self._read_at - before, values))
        if self._read_at >= self._sent_at + span_at(self._read_at - self._began):
            self._flush()

    def _flush(self) -> None:
        readings, self._readings, self._sent_at = self._readings, [], self._read_at
        if readings:
            seconds = sum(each for each, _ in readings)
            self._send(SystemSample(age=self._read_at - self._since, seconds=seconds, values=combined(readings)))
