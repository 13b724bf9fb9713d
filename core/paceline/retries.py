"""Waiting out an outage."""

import logging
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from paceline.errors import OutageError, PacelineError

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25

Result = TypeVar("Result")


def retry(
    call: Callable[[], Result],
    check: Callable[[], None] = lambda: None,
    on_outage: Callable[[Exception], None] = lambda error: log.warning("Will keep trying: %s", error),
) -> Result:
    """Call until the database or the object store answers. `check` runs between tries, and raises to give up."""
    told = False
    while True:
        try:
            return call()
        except OutageError as error:
            if not told:
                on_outage(error)
            told = True
        check()
        time.sleep(RETRY_SECONDS)


def unless_set(stop: threading.Event) -> Callable[[], None]:
    """A `check` for a process that is still starting, and so has nothing to save when it is told to stop."""

    def check() -> None:
        if stop.is_set():
            raise PacelineError("stopped while waiting for the database")

    return check
