"""Where a rank's time goes, by the host's clock. Whatever is in no other phase is compute."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

Phase = Literal["data", "communication", "validation", "checkpoints"]


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[Phase, float] = dict.fromkeys(get_args(Phase), 0.0)

    def add(self, phase: Phase, began: float) -> None:
        """Add the time since that reading of `perf_counter`. Steps use this, as it costs far less than `timing`."""
        self.seconds[phase] += time.perf_counter() - began

    @contextmanager
    def timing(self, phase: Phase) -> Iterator[None]:
        """Count all time within this context toward `phase`, even a validation's own data loading."""
        before, began = dict(self.seconds), time.perf_counter()
        yield
        self.seconds = before
        self.add(phase, began)
