"""A pool's process: it tells the service which pilots it has, and starts and stops those that the service names."""

import logging
import threading
import time
from collections.abc import Callable
from http import HTTPStatus

from paceline.client.transport import ApiError, UnreachableError
from paceline.errors import PacelineError, storable
from paceline.plane.pools import MAX_FAULT_CHARACTERS, Pilot, PoolInfo, PoolOrders, PoolReport
from paceline_cli.pools.backend import TOKEN_VARIABLE, Backend, Recipe, Sighting, last_lines

log = logging.getLogger(__name__)

REPORT_SECONDS = 2.0
QUIET_SECONDS = 60.0
"""How often a pool with no pilots asks its backend."""
STARTS_AT_ONCE = 10
GIVE_UP_SECONDS = 60.0
BACKEND_ERRORS = (PacelineError, OSError)


class Backoff:
    def __init__(self, first: float, longest: float, clock: Callable[[], float]) -> None:
        self._first, self._longest, self._clock = first, longest, clock
        self.clear()

    def clear(self) -> None:
        self.fault: str | None = None
        self._seconds = self._until = 0.0

    def fail(self, fault: str) -> None:
        if self.is_over:  # pilots that die together count once
            self._seconds = min(self._longest, 2 * self._seconds or self._first)
            self._until = self._clock() + self._seconds
        self.fault = fault
        log.warning("The pool tries again in %.0f s, as %s", self._until - self._clock(), fault)

    @property
    def is_over(self) -> bool:
        return self._clock() >= self._until


class PoolProcess:
    def __init__(
        self,
        info: PoolInfo,
        recipe: Recipe,
        backend: Backend,
        send: Callable[[PoolReport], PoolOrders],
        poll_seconds: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._info, self._recipe, self._backend, self._send = info, recipe, backend, send
        self._poll_seconds, self._clock = poll_seconds, clock
        self._pilots: dict[str, Sighting] = {}
        self._joined: set[str] = set()
        self._list_at = 0.0
        self._asking = Backoff(poll_seconds, 120, clock)
        """While it has a fault, the pilots are unknown, so none is started or stopped."""
        self._starting = Backoff(5, 600, clock)
        """It keeps its fault until a new worker joins."""

    def run(self, stop: threading.Event) -> None:
        """Until `stop` is set, or the service refuses the pool. The pilots are left for the next process to find."""
        is_cut_off = False
        while not stop.is_set():
            try:
                self.step()
                is_cut_off = False
            except (ApiError, UnreachableError) as error:
                if isinstance(error, ApiError) and error.status < 500 and error.status != HTTPStatus.TOO_MANY_REQUESTS:
                    if error.status != HTTPStatus.UNAUTHORIZED:
                        raise
                    self._stop_all(stop)
                    raise PacelineError(f"{TOKEN_VARIABLE} has been revoked, so the pool stopped its pilots") from None
                if not is_cut_off:
                    log.warning("The pool will keep trying: %s", error)
                is_cut_off = True
            stop.wait(min(REPORT_SECONDS, self._poll_seconds))
        if left := [name for name, each in self._pilots.items() if each.state in ("pending", "running")]:
            log.warning("These pilots are left until the pool runs again: %s.", ", ".join(left))

    def step(self) -> None:
        is_fresh = (self._asking.fault or self._clock() >= self._list_at) and self._list()
        starts, stops = self._report()
        if (starts or stops) and not is_fresh and self._list():  # a pilot may have begun, or been requeued, since
            starts, stops = self._report()
        if self._asking.fault:
            return
        try:
            for pilot in stops:
                self._stop(pilot)
        except BACKEND_ERRORS as error:
            self._asking.fail(f"it cannot stop a pilot: {self._clean(str(error))}")
            return
        for _ in range(starts):
            if self._starting.is_over:
                self._start(self._recipe.new_pilot())

    def _list(self) -> bool:
        if not self._asking.is_over:
            return False
        try:
            pilots = self._backend.pilots()
        except BACKEND_ERRORS as error:
            self._asking.fail(f"it cannot list its pilots: {self._clean(str(error))}")
            return False
        # Those that ended before this process began are no failures: the service may have forgotten their workers.
        self._joined |= {name for name in pilots.keys() - self._pilots.keys() if pilots[name].state == "ended"}
        self._pilots = pilots
        self._asking.clear()
        self._list_at = self._clock() + (self._poll_seconds if self._pilots else QUIET_SECONDS)
        return True

    def _report(self) -> tuple[int, list[str]]:
        """How many pilots to start now, and which to stop."""
        live = [
            Pilot(id=name, state=state, detail=self._clean(detail)[:200])
            for name, (state, detail) in self._pilots.items()
            if state != "ended"
        ]
        fault = self._asking.fault or self._starting.fault
        orders = self._send(PoolReport(pool=self._info, pilots=None if self._asking.fault else live, fault=fault))
        for pilot in set(orders.joined) & self._pilots.keys() - self._joined:
            log.info("The worker of %s has joined.", pilot)
            self._starting.clear()
        self._joined = (self._joined | set(orders.joined)) & self._pilots.keys()
        stops = [name for name, each in self._pilots.items() if each.state == "ended"]
        stops += [each.id for each in live if each.id in orders.stop and each.state != "stopping"]
        # After a failure, one pilot shows whether the cause is gone.
        is_trying = any(each.state != "stopping" and each.id not in self._joined for each in live)
        most = 0 if not self._starting.is_over else int(not is_trying) if self._starting.fault else STARTS_AT_ONCE
        return min(orders.start, most), stops

    def _start(self, pilot: str) -> None:
        try:
            self._backend.start(pilot)
        except BACKEND_ERRORS as error:  # it may have started nonetheless, which the next list will show
            self._starting.fail(f"it cannot start a pilot: {self._clean(str(error))}")
            self._list_at = 0.0
        else:
            log.info("Started %s.", pilot)
            self._pilots[pilot] = Sighting("pending")
            self._list_at = min(self._list_at, self._clock() + self._poll_seconds)

    def _stop(self, pilot: str) -> None:
        state, detail = self._pilots[pilot]
        if pilot not in self._joined and state != "pending":
            how = f"ended before its worker joined ({self._clean(detail)[:300]})"
            how = how if state == "ended" else "ran, but its worker never joined"
            output = self._clean(last_lines(self._backend.output(pilot)))
            self._starting.fail(f"{pilot} {how}" + (f". Its last lines:\n{output}" if output else ""))
        self._backend.stop(pilot)
        log.info("Stopped %s.", pilot)
        self._pilots[pilot] = Sighting("stopping")

    def _stop_all(self, stop: threading.Event) -> None:
        """Their workers can do nothing more, and a cloud would go on charging for them."""
        deadline = self._clock() + GIVE_UP_SECONDS
        while (pilots := self._backend.pilots()) and self._clock() < deadline:
            for name in [name for name, each in pilots.items() if each.state != "stopping"]:
                self._backend.stop(name)
            if stop.wait(self._poll_seconds):
                return

    def _clean(self, text: str) -> str:
        """Every user whose job waits can read it."""
        return storable(text.replace(self._recipe.token, "[token]"))[500 - MAX_FAULT_CHARACTERS :]
