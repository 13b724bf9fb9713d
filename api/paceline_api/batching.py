"""Lets the requests that arrive together share one query, and so one thread and one connection."""

import asyncio
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Executor
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Answer = TypeVar("Answer")


class Batched(Generic[Key, Answer]):
    """An answer is never older than its question: one that is asked during a query waits for the next."""

    def __init__(self, query: Callable[[list[Key]], Mapping[Key, Answer]], thread: Executor) -> None:
        self._query, self._thread = query, thread
        self._waiting: dict[Key, list[asyncio.Future[Answer | None]]] = {}
        self._running: asyncio.Task[None] | None = None

    async def get(self, key: Key) -> Answer | None:
        self._waiting.setdefault(key, []).append(future := asyncio.get_running_loop().create_future())
        if not self._running or self._running.done():
            self._running = asyncio.create_task(self._run())
        answer: Answer | None = await future
        return answer

    async def _run(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, {}
            answers: Mapping[Key, Answer] = {}
            failure = None
            try:
                answers = await asyncio.get_running_loop().run_in_executor(self._thread, self._query, list(batch))
            except Exception as error:
                failure = error
            for key, future in ((key, each) for key, futures in batch.items() for each in futures if not each.done()):
                future.set_exception(failure) if failure else future.set_result(answers.get(key))
