"""A job's news as server-sent events."""

import asyncio
import json
import time
import zlib
from collections.abc import AsyncIterator
from typing import NamedTuple, Self

from fastapi.sse import KEEPALIVE_COMMENT, format_sse_event
from pydantic import BaseModel

from paceline.errors import NotFoundError
from paceline.states import AT_REST, ENDED
from paceline_api.following import SLOWEST_SECONDS, Follower
from paceline_api.views import EventView, JobView, LogLineView, MetricsView
from paceline_control.store.database import DatabaseDownError
from paceline_control.store.queue.feed import Feed, FeedCursor, FeedPage

TYPES = ("state", "progress", "metrics", "event", "log")
KEEPALIVE_SECONDS = 15.0


class Position(NamedTuple):
    """All that a reader has been sent. As text it is an event's id, so any replica can go on from it."""

    event: int = 0
    log: int = 0
    attempt: int = 0
    metrics: int = 0
    # These two have no history. A checksum of the last one sent says whether the present one is news.
    state: int = 0
    progress: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*map(int, text.split("-")))

    def __str__(self) -> str:
        return "-".join(map(str, self))


POSITION_PATTERN = rf"^([0-9]{{1,18}}(-[0-9]{{1,18}}){{{len(Position._fields) - 1}}})?$"


class Chunk:
    """The events that take a reader from one position to a later one."""

    def __init__(self, page: FeedPage, position: Position, types: frozenset[str]) -> None:
        self.position = position
        self.revision = page.job.revision
        self.complete = page.complete
        self.last = page.complete and page.job.state in ENDED
        self._events: list[bytes] = []
        job = JobView.of(page.job)
        # A reader that stops at a state of rest must have had all that came before it.
        if job.state not in AT_REST and "state" in types:
            self._state(job)
        for row in page.metrics:
            self._add("metrics", _json(MetricsView.of(row)), attempt=row.attempt, metrics=row.change)
        for line in page.lines:
            self._add("log", _json(LogLineView.of(line)), log=line.number)
        for event in page.events:
            self._add("event", _json(EventView.of(event)), event=event.number)
        if "progress" in types and _checksum(progress := _json(job.progress)) != position.progress:
            self._add("progress", progress, progress=_checksum(progress))
        if job.state in AT_REST and "state" in types and self.complete:
            self._state(job)
        if self.last:
            self._add("end", json.dumps({"state": job.state}))
        self.data = b"".join(self._events)

    def _state(self, job: JobView) -> None:
        moving = set() if job.state in AT_REST else {"progress", "metrics"}  # which have events of their own
        if (checksum := _checksum(job.model_dump_json(exclude=moving))) != self.position.state:
            self._add("state", _json(job), state=checksum)

    def _add(self, name: str, data: str, **moves: int) -> None:
        self.position = self.position._replace(**moves)
        self._events.append(format_sse_event(event=name, data_str=data, id=str(self.position)))


def _json(view: BaseModel) -> str:
    # Many readers end a line at U+2028 too.
    return view.model_dump_json(ensure_ascii=True)


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode())


class Streams:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._reading: dict[tuple[str, Position, frozenset[str]], asyncio.Task[Chunk | Exception]] = {}

    async def events(self, follower: Follower, position: Position, types: frozenset[str]) -> AsyncIterator[bytes]:
        sent_at = time.monotonic()
        while not follower.dismissed:
            match chunk := await self._next(follower.job_id, position, types):
                case NotFoundError():
                    yield format_sse_event(event="end", data_str=json.dumps({"state": "deleted"}), id=str(position))
                    return
                case Exception():
                    await asyncio.sleep(2 * SLOWEST_SECONDS)
                    continue
            if chunk.data or time.monotonic() - sent_at > KEEPALIVE_SECONDS:
                yield chunk.data or KEEPALIVE_COMMENT
                position, sent_at = chunk.position, time.monotonic()
            if chunk.last:
                return
            while chunk.complete:
                try:
                    async with asyncio.timeout(KEEPALIVE_SECONDS):
                        await follower.changed_since(chunk.revision)
                    break
                except TimeoutError:  # a proxy closes a connection that stays silent
                    yield KEEPALIVE_COMMENT

    async def _next(self, job_id: str, position: Position, types: frozenset[str]) -> Chunk | Exception:
        """Readers that are up to date wake together and want the same, which is then read and written out once."""
        if not (task := self._reading.get(key := (job_id, position, types))):
            task = self._reading[key] = asyncio.create_task(asyncio.to_thread(self._read, *key))
            task.add_done_callback(lambda _: self._reading.pop(key))
        return await asyncio.shield(task)

    def _read(self, job_id: str, position: Position, types: frozenset[str]) -> Chunk | Exception:
        cursor = FeedCursor(
            event=position.event if "event" in types else None,
            log=position.log if "log" in types else None,
            metrics=(position.attempt, position.metrics) if "metrics" in types else None,
        )
        try:
            return Chunk(self._feed.since(job_id, cursor), position, types)
        except (NotFoundError, DatabaseDownError) as error:
            return error
