"""Token workers' heartbeats wait here for news. One thread renews all their leases and looks for all their orders."""

import asyncio
import time
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field

from paceline.plane.interface import Order
from paceline.plane.wire import News, Poll
from paceline_control.services import Services
from paceline_control.store.workers import Heartbeat
from paceline_control.token_plane import as_joined

LOOK_SECONDS = 0.1
"""What another replica has decided is noticed within this time. This one's own rounds are noticed at once."""


@dataclass(eq=False)
class _Waiting:
    heartbeat: Heartbeat
    known: list[Order]
    until: float
    reply: asyncio.Future[News] = field(default_factory=asyncio.Future)


class Polls:
    def __init__(self, services: Services, thread: Executor) -> None:
        self._services, self._thread = services, thread
        self._arrived: list[_Waiting] = []
        self._waiting: dict[str, _Waiting] = {}
        """By their workers' ids, those that have been renewed."""
        self._deletions = 0.0
        self._woken = asyncio.Event()
        self._watching: asyncio.Task[None] | None = None
        services.after_round.append(self._wake)

    async def reply(self, poll: Poll, token: str) -> News:
        heartbeat = Heartbeat(as_joined(poll.worker, token, self._services.settings), token, poll.draining)
        self._arrived.append(waiting := _Waiting(heartbeat, poll.known, time.monotonic() + poll.seconds))
        self._woken.set()
        if not self._watching or self._watching.done():
            self._watching = asyncio.create_task(self._watch())
        return await asyncio.shield(waiting.reply)

    def _wake(self) -> None:
        if self._watching and not self._watching.done():
            with suppress(RuntimeError):  # the server has just stopped
                self._watching.get_loop().call_soon_threadsafe(self._woken.set)

    async def _watch(self) -> None:
        while self._arrived or self._waiting:
            self._woken.clear()
            began, arrived, self._arrived = time.monotonic(), self._arrived, []
            try:
                await self._look(arrived)
            except Exception as error:
                for each in (each for each in (*arrived, *self._waiting.values()) if not each.reply.done()):
                    each.reply.set_exception(error)
                self._waiting = {}
            # However many arrive, looking takes about a fifth of the time.
            await asyncio.sleep(rest := min(4 * (time.monotonic() - began), LOOK_SECONDS))
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_SECONDS - rest):
                    await self._woken.wait()

    async def _look(self, arrived: list[_Waiting]) -> None:
        workers, ids = self._services.workers, {*self._waiting, *(each.heartbeat.worker.id for each in arrived)}
        refusals, orders, deletions = await asyncio.get_running_loop().run_in_executor(
            self._thread,
            lambda: (
                workers.renew_all([each.heartbeat for each in arrived]),
                workers.orders(ids),
                self._services.datasets.deletions() if arrived else self._deletions,
            ),
        )
        self._deletions = deletions

        def answer(waiting: _Waiting) -> None:
            waiting.reply.set_result(News(orders=orders[waiting.heartbeat.worker.id], deletions=deletions))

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
