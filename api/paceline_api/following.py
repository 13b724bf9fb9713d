"""Streams and long polls wait here. One query watches all of their jobs, and none of them holds a thread."""

import asyncio
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Annotated, TypeVar

from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from paceline.errors import LimitError, NotFoundError
from paceline.states import AT_REST, State
from paceline_api.access import Caller, unknown_token
from paceline_control.services import Services
from paceline_control.store.accounts.users import ADMIN
from paceline_control.store.database import DatabaseDownError
from paceline_control.store.models import Job, Sweep
from paceline_control.store.queue.feed import JobRevision

log = logging.getLogger(__name__)

QUICKEST_SECONDS = 0.02
SLOWEST_SECONDS = 0.5

Followed = TypeVar("Followed", Job, Sweep)

_DELETED = JobRevision(2**63, State.CANCELLED, math.inf)
_UNSEEN = JobRevision(-1, State.QUEUED, math.inf)


@dataclass(eq=False)
class Follower:
    job_id: str
    caller: Caller
    seen: JobRevision = _UNSEEN
    refusal: Exception | None = None
    """Its token no longer works, or the job is no longer shared with it."""
    dismissed: bool = False
    """It is refused, or the server is shutting down."""
    eager: bool = False
    woken: asyncio.Event = field(default_factory=asyncio.Event)

    async def changed_since(self, revision: int) -> None:
        while self.seen.revision <= revision and not self.dismissed:
            self.woken.clear()
            await self.woken.wait()

    async def long_poll(
        self, request: Request, job: Followed, seconds: float, read: Callable[[str], Followed]
    ) -> Followed:
        """The job or the sweep, once it is at rest or the time is up."""
        self.eager = True
        rest, gone = asyncio.create_task(self._at_rest(job, read)), asyncio.create_task(_disconnect(request))
        try:
            done, _ = await asyncio.wait([rest, gone], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            rest.cancel()
            gone.cancel()
        if self.refusal:
            raise self.refusal
        if gone in done and rest not in done:
            raise ClientDisconnect
        return rest.result() if rest in done else await run_in_threadpool(read, self.job_id)

    async def _at_rest(self, job: Followed, read: Callable[[str], Followed]) -> Followed:
        revision = job.revision
        while job.state not in AT_REST and not self.dismissed:
            await self.changed_since(revision)
            revision = self.seen.revision
            if self.seen.state in AT_REST or self.dismissed:
                job = await run_in_threadpool(read, self.job_id)
        return job


async def _disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


class Followers:
    def __init__(self, services: Services, closing: threading.Event) -> None:
        self._services = services
        self._closing = closing
        self._followers: set[Follower] = set()
        self._by_user = Counter[str]()
        self._arrived = asyncio.Event()
        self._watching: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._followers)

    @contextmanager
    def follow(self, job_id: str, caller: Caller) -> Iterator[Follower]:
        if self._by_user[caller.name] >= (limit := self._services.settings.max_streams):
            raise LimitError(f"a user may hold {limit:,} streams and long polls open (PACELINE_MAX_STREAMS); close one")
        follower = Follower(job_id, caller)
        self._followers.add(follower)
        self._by_user[caller.name] += 1
        self._arrived.set()
        if not self._watching or self._watching.done():
            self._watching = asyncio.create_task(self._watch())
        try:
            yield follower
        finally:
            self._followers.remove(follower)
            self._by_user[caller.name] -= 1

    async def _watch(self) -> None:
        everyone_at = 0.0
        while followers := list(self._followers):
            self._arrived.clear()
            if (began := time.monotonic()) >= everyone_at:
                everyone_at, due = began + SLOWEST_SECONDS, followers
            else:  # or one impatient long poll would set the pace of every stream
                due = [each for each in followers if each.seen is _UNSEEN or _patience(each) < SLOWEST_SECONDS]
            try:
                await self._look(due)
            except Exception as error:  # they wait an outage out
                if not isinstance(error, DatabaseDownError):
                    log.exception("Could not look for news of jobs")
            for follower in followers if self._closing.is_set() else ():
                follower.dismissed = True
                follower.woken.set()
            # However many arrive, looking takes no more than a fifth of the time.
            rest = min(max(4 * (time.monotonic() - began), QUICKEST_SECONDS), SLOWEST_SECONDS)
            await asyncio.sleep(rest)
            with suppress(TimeoutError):
                async with asyncio.timeout(min(min(map(_patience, followers)) - rest, everyone_at - time.monotonic())):
                    await self._arrived.wait()

    async def _look(self, followers: list[Follower]) -> None:
        job_ids = {each.job_id for each in followers}
        tokens = {each.caller.token_sha256 for each in followers if each.caller.token_sha256}
        revisions = await asyncio.to_thread(self._services.feed.revisions, job_ids)
        valid = await asyncio.to_thread(self._services.users.holders, tokens) if tokens else {}
        guests = {
            each
            for each in followers
            if each.caller.name not in (ADMIN, revisions.get(each.job_id, _DELETED).owner or each.caller.name)
        }
        names = {each.caller.name for each in guests}
        members = await asyncio.to_thread(self._services.projects.memberships, names) if names else set()
        for follower in followers:
            before, follower.seen = follower.seen, revisions.get(follower.job_id, _DELETED)
            if follower.caller.token_sha256 and follower.caller.token_sha256 not in valid:
                follower.refusal, follower.dismissed = unknown_token(), True
            elif follower in guests and (follower.caller.name, follower.seen.project) not in members:
                missing = f'no {follower.job_id.partition("-")[0]} "{follower.job_id}"'
                follower.refusal, follower.dismissed = NotFoundError(missing), True
            concerned = not follower.eager or follower.seen.state in AT_REST
            if follower.dismissed or (concerned and follower.seen.revision != before.revision):
                follower.woken.set()


def _patience(follower: Follower) -> float:
    """A long poll learns quickly of the end of a short job or of a stop, and weighs little on a long job."""
    if not follower.eager:
        return SLOWEST_SECONDS
    if follower.seen.state is State.STOPPING:
        return 5 * QUICKEST_SECONDS
    return min(max(follower.seen.age / 20, QUICKEST_SECONDS), SLOWEST_SECONDS)


async def _followers(request: Request) -> Followers:
    followers: Followers = request.app.state.followers
    return followers


TheFollowers = Annotated[Followers, Depends(_followers)]
