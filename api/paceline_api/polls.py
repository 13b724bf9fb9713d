"""Token workers' heartbeats wait here for news. One thread renews all their leases and looks for all their orders."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field

from paceline.plane.interface import Order
from paceline.plane.records import SystemSample
from paceline.plane.wire import News, Poll
from paceline_api.access import unknown_worker_token
from paceline_control.services import Services
from paceline_control.store import system
from paceline_control.store.models import WorkerToken
from paceline_control.store.workers import Heartbeat
from paceline_control.token_plane import as_joined

LOOK_SECONDS = 0.1
"""What another replica has decided is noticed within this time. This one's own rounds are noticed at once."""
REST_SECONDS, MAX_REST_SECONDS = 0.0005, 0.25
"""After a look, for each worker that waits. A round is followed by twice that, as both cost more with more workers."""
REPORTS_SHARE = 0.15
"""Of one core, for the reports that can wait. The process has no second one for its heartbeats."""
MAX_PACE_SECONDS = 30.0


@dataclass(eq=False)
class _Waiting:
    heartbeat: Heartbeat
    sha256: str
    known: list[Order]
    until: float
    sample: SystemSample | None
    reply: asyncio.Future[News] = field(default_factory=asyncio.Future)


class Polls:
    def __init__(self, services: Services, thread: Executor) -> None:
        self._services, self._thread = services, thread
        self._arrived: list[_Waiting] = []
        self._waiting: dict[str, _Waiting] = {}
        """By their workers' ids, those that have been renewed."""
        self.heard: dict[str, WorkerToken] = {}
        """By their hashes, the tokens that were in force when their workers were last renewed."""
        self._deletions, self._report_seconds = 0.0, 0.005
        self._woken = asyncio.Event()
        self._watching: asyncio.Task[None] | None = None
        services.after_round.append(self._after_round)

    async def reply(self, poll: Poll, token: WorkerToken) -> News:
        heartbeat = Heartbeat(as_joined(poll.worker, token.name, self._services.settings), token.name, poll.draining)
        waiting = _Waiting(heartbeat, token.sha256, poll.known, time.monotonic() + poll.seconds, poll.sample)
        self._arrived.append(waiting)
        self._woken.set()
        if not self._watching or self._watching.done():
            self._watching = asyncio.create_task(self._watch())
        return await asyncio.shield(waiting.reply)

    def note_report(self, seconds: float) -> None:
        """The processor's time for one report. A rare large one counts for no more than a tenth of a second."""
        self._report_seconds += (min(seconds, 0.1) - self._report_seconds) / 20

    @property
    def _rest(self) -> float:
        return min(len(self._waiting) * REST_SECONDS, MAX_REST_SECONDS)

    def _after_round(self) -> None:
        if self._watching and not self._watching.done():
            with suppress(RuntimeError):  # the server has just stopped
                self._watching.get_loop().call_soon_threadsafe(self._woken.set)
            time.sleep(2 * self._rest)

    async def _watch(self) -> None:
        while self._arrived or self._waiting:
            self._woken.clear()
            arrived, self._arrived = self._arrived, []
            try:
                await self._look(arrived)
            except Exception as error:
                for each in (each for each in (*arrived, *self._waiting.values()) if not each.reply.done()):
                    each.reply.set_exception(error)
                self._waiting = {}
            await asyncio.sleep(rest := self._rest)
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_SECONDS - rest):
                    await self._woken.wait()

    def _renew(self, arrived: list[_Waiting]) -> Sequence[Exception | None]:
        """Why each was refused, if it was."""
        if not arrived:
            return []
        valid = self._services.worker_tokens.in_force(hashes := {each.sha256 for each in arrived})
        self.heard = {sha256: each for sha256, each in self.heard.items() if sha256 not in hashes} | valid
        self._deletions = self._services.datasets.deletions()
        refusals = iter(self._services.workers.renew_all([each.heartbeat for each in arrived if each.sha256 in valid]))
        found = [next(refusals) if each.sha256 in valid else unknown_worker_token() for each in arrived]
        renewed = (each for each, refusal in zip(arrived, found, strict=True) if not refusal)
        samples = {each.heartbeat.worker.id: each.sample for each in renewed if each.sample}
        system.add_to_workers(self._services.database, samples)
        return found

    async def _look(self, arrived: list[_Waiting]) -> None:
        ids = {*self._waiting, *(each.heartbeat.worker.id for each in arrived)}
        refusals, orders = await asyncio.get_running_loop().run_in_executor(
            self._thread, lambda: (self._renew(arrived), self._services.workers.orders(ids))
        )
        pace = min(sum(map(len, orders.values())) * self._report_seconds / REPORTS_SHARE, MAX_PACE_SECONDS)

        def answer(waiting: _Waiting) -> None:
            its = orders[waiting.heartbeat.worker.id]
            waiting.reply.set_result(News(orders=its, deletions=self._deletions, pace=pace))

        for each, refusal in zip(arrived, refusals, strict=True):
            if refusal:
                each.reply.set_exception(refusal)
                continue
            if earlier := self._waiting.get(each.heartbeat.worker.id):
                answer(earlier)
            self._waiting[each.heartbeat.worker.id] = each
        clock = time.monotonic()
        for worker_id, each in list(self._waiting.items()):
            if clock >= each.until or orders[worker_id] != each.known:
                answer(self._waiting.pop(worker_id))
