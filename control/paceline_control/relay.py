"""Where a visit's messages wait for their reader: in the broker's Redis, which every API and every worker with the
servers' addresses reaches, or in the memory of `paceline up`. None is ever in the database."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Protocol

import redis

from paceline.errors import OutageError
from paceline.plane.visits import WAIT_SECONDS

Reader = Literal["client", "worker"]

LEASE_SECONDS = 30
"""A visit lapses once its client has not asked for a message for so long."""
MAX_WAITING = 8
"""Messages, for each reader."""


class Relay(Protocol):
    def open(self, key: str, record: bytes, group: str) -> int:
        """Returns how many of that group are open now, if it names one."""

    def record(self, key: str) -> bytes | None:
        """None once it is closed, or has lapsed."""

    def renew(self, key: str) -> None: ...

    def put(self, key: str, reader: Reader, message: bytes) -> bool:
        """False if there was no room within WAIT_SECONDS."""

    def take(self, key: str, reader: Reader) -> bytes:
        """Empty if none came within WAIT_SECONDS, or if it is closed meanwhile."""

    def close(self, key: str) -> None: ...


@dataclass
class _Passage:
    record: bytes
    group: str
    until: float
    waiting: dict[Reader, deque[bytes]] = field(default_factory=lambda: defaultdict(deque))
    changed: threading.Condition = field(default_factory=threading.Condition)


class MemoryRelay(Relay):
    def __init__(self) -> None:
        self._open: dict[str, _Passage] = {}

    def open(self, key: str, record: bytes, group: str) -> int:
        self._open[key] = _Passage(record, group, time.monotonic() + LEASE_SECONDS)
        return sum(each.group == group for name, each in self._open.copy().items() if self.record(name))

    def record(self, key: str) -> bytes | None:
        if (passage := self._open.get(key)) and passage.until > time.monotonic():
            return passage.record
        self.close(key)
        return None

    def renew(self, key: str) -> None:
        if passage := self._open.get(key):
            passage.until = time.monotonic() + LEASE_SECONDS

    def put(self, key: str, reader: Reader, message: bytes) -> bool:
        if not (passage := self._open.get(key)):
            return False
        with passage.changed:
            if has_room := passage.changed.wait_for(lambda: len(passage.waiting[reader]) < MAX_WAITING, WAIT_SECONDS):
                passage.waiting[reader].append(message)
                passage.changed.notify_all()
            return has_room

    def take(self, key: str, reader: Reader) -> bytes:
        if not (passage := self._open.get(key)):
            return b""
        with passage.changed:
            passage.changed.wait_for(lambda: passage.waiting[reader] or key not in self._open, WAIT_SECONDS)
            passage.changed.notify_all()
            return passage.waiting[reader].popleft() if passage.waiting[reader] else b""

    def close(self, key: str) -> None:
        if passage := self._open.pop(key, None):
            with passage.changed:
                passage.changed.notify_all()


class RedisRelay(Relay):
    """Every key expires by itself, whoever dies."""

    def __init__(self, url: str) -> None:
        self._url = url

    @cached_property
    def _client(self) -> redis.Redis:
        return redis.Redis.from_url(self._url, socket_connect_timeout=2, socket_timeout=WAIT_SECONDS + 5)

    @contextmanager
    def _redis(self) -> Iterator[Any]:
        try:
            yield self._client
        except (redis.RedisError, ValueError) as error:
            raise RelayDownError(f"Redis, which carries connections into jobs, does not answer: {error}") from error

    def open(self, key: str, record: bytes, group: str) -> int:
        with self._redis() as server:
            server.set(_name(key), record, ex=LEASE_SECONDS)
            if not group:
                return 0
            server.sadd(members := _name("group", group), key)
            keys = [each.decode() for each in server.smembers(members)]
            gone = [each for each, found in zip(keys, server.mget(map(_name, keys)), strict=True) if not found]
            server.pipeline().srem(members, "", *gone).expire(members, 30 * 86_400).execute()
            return len(keys) - len(gone)

    def record(self, key: str) -> bytes | None:
        with self._redis() as server:
            return bytes(server.get(_name(key)) or b"") or None

    def renew(self, key: str) -> None:
        with self._redis() as server:
            server.expire(_name(key), LEASE_SECONDS)

    def put(self, key: str, reader: Reader, message: bytes) -> bool:
        deadline = time.monotonic() + WAIT_SECONDS
        with self._redis() as server:
            while server.llen(name := _name(key, reader)) >= MAX_WAITING:
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.01)
            server.pipeline().rpush(name, message).expire(name, 4 * LEASE_SECONDS).execute()
        return True

    def take(self, key: str, reader: Reader) -> bytes:
        with self._redis() as server:
            return bytes((server.blpop([_name(key, reader)], WAIT_SECONDS) or (b"", b""))[1])

    def close(self, key: str) -> None:
        with self._redis() as server:
            together = server.pipeline().delete(_name(key), _name(key, "client"), waking := _name(key, "worker"))
            together.rpush(waking, b"").expire(waking, LEASE_SECONDS).execute()


class RelayDownError(OutageError):
    pass


def _name(*parts: str) -> str:
    return ":".join(["paceline.visit", *parts])
