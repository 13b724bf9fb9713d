"""When a worker ends by itself: once it has been idle for long enough, or before its allocation's time limit."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import psutil

from paceline.errors import OutageError
from paceline.periodic import Periodic

log = logging.getLogger(__name__)

DRAIN_SECONDS = 120.0
LOOK_SECONDS = 1.0
UNHEARD_SECONDS = 600.0
"""An idle worker that cannot reach the service for so long leaves unasked, as its machine may be paid by the hour."""


@dataclass(frozen=True)
class Lifetime:
    idle_seconds: float | None = None
    retire_seconds: float | None = None
    """From the start of the process, as imports can take a minute on a shared disk."""
    drain_seconds: float = DRAIN_SECONDS
    """How long a worker that is shutting down waits for its checkpoints to be stored."""

    @contextmanager
    def watched(
        self, idle_for: Callable[[], float], may_leave: Callable[[], bool], stop: threading.Event
    ) -> Iterator[None]:
        """Set `stop` when the time has come. `may_leave` asks the service."""
        heard_at = time.monotonic()

        def end(why: str) -> None:
            if not stop.is_set():
                log.info("The worker is leaving, as %s.", why)
                stop.set()

        def leave_if_idle() -> None:
            nonlocal heard_at
            try:
                if idle_for() >= (self.idle_seconds or 0) and may_leave():
                    end(f"it has had no job for {self.idle_seconds:g} s")
                heard_at = time.monotonic()
            except OutageError:
                if time.monotonic() - heard_at > UNHEARD_SECONDS:
                    end("it has no job and cannot reach the service")

        with ExitStack() as watches:
            if self.idle_seconds:
                watches.enter_context(Periodic("watch on idleness", leave_if_idle, LOOK_SECONDS))
            if self.retire_seconds:  # in a thread of its own, which no call to the service holds up
                left = psutil.Process().create_time() + self.retire_seconds - time.time()
                timer = threading.Timer(left, end, [f"it retires after {self.retire_seconds:g} s"])
                timer.start()
                watches.callback(timer.cancel)
            yield
