"""Keeps a costly measurement to a small part of the time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

USUAL_PART = 0.01
URGENT_PART = 0.25


class Pace:
    def __init__(self, part: float = USUAL_PART) -> None:
        self._part = part
        self._ended = self._cost = 0.0

    def is_due(self, is_urgent: bool = False) -> bool:
        """It is urgent if something cheaper to read says that the limit may have been passed."""
        return time.monotonic() >= self._ended + self._cost / (URGENT_PART if is_urgent else self._part)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        began = time.thread_time()
        yield
        self._ended, self._cost = time.monotonic(), time.thread_time() - began
