"""Background work that runs on a timer, or sooner when woken, and outlives any outage."""

import logging
import threading
from collections.abc import Callable
from typing import Self

from paceline.errors import PacelineError

log = logging.getLogger(__name__)


class Periodic:
    def __init__(self, name: str, work: Callable[[], object], seconds: float | None) -> None:
        """With no `seconds`, `work` runs only when woken. Wakes that come while it runs count as one."""
        self._work = work
        self._seconds = seconds
        self._woken = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def wake(self) -> None:
        self._woken.set()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self.wake()
        self._thread.join(timeout=5)

    def _run(self) -> None:
        failing = False
        while not self._closed:
            self._woken.clear()
            try:
                self._work()
            except Exception as error:
                if not failing:
                    unexpected = not isinstance(error, PacelineError)
                    log.warning("The %s will keep trying: %s", self._thread.name, error, exc_info=unexpected)
                failing = True
            else:
                if failing:
                    log.info("The %s works again.", self._thread.name)
                failing = False
            self._woken.wait(self._seconds)
