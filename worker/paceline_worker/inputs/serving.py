"""Serves an attempt's streamed datasets to its ranks, which have no credentials, over a Unix socket.

A request and its answer are each a *frame*: a line of JSON, which ends with the length of the bytes that follow it.
"""

import json
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from paceline.errors import OutageError, PacelineError
from paceline.formats.files.streams import DataError
from paceline.plane.interface import MAX_INDEX_BYTES, Assignment, ControlPlane, SupersededError, Ticket
from paceline.plane.records import Meeting
from paceline_worker.attempt.outbox import Outbox
from paceline_worker.attempt.ranges import RANGE_BYTES
from paceline_worker.inputs.remote import Meter, RemoteDataset
from paceline_worker.status import EndedEarlyError

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 1024
MAX_READS = 64
"""At a time. With the size of a range, this bounds the worker's memory."""
_MAX_LINE_BYTES = 1 << 16
_READING = "reading-"


def send_frame(peer: socket.socket, *words: object, payload: bytes = b"") -> None:
    peer.sendall(json.dumps([*words, len(payload)]).encode() + b"\n")
    if payload:
        peer.sendall(payload)


def receive_words(stream: IO[bytes]) -> list[Any]:
    if not (line := stream.readline(_MAX_LINE_BYTES)).endswith(b"\n"):
        raise ConnectionError("the worker has stopped serving the job's data")
    return list(json.loads(line))


@contextmanager
def short_address(path: Path) -> Iterator[str]:
    """A socket's address may have only 107 bytes, which a home's path can exceed."""
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


class DataServer:
    def __init__(self, plane: ControlPlane, ticket: Ticket, assignment: Assignment, outbox: Outbox, path: Path) -> None:
        self.path = path
        self.is_in_use = self.is_closed = False
        self._plane, self._ticket, self._assignment, self._outbox = plane, ticket, assignment, outbox
        self._datasets: dict[str, tuple[RemoteDataset, Meter]] = {}
        self._listener: socket.socket | None = None
        self._connections, self._reads = threading.Semaphore(MAX_CONNECTIONS), threading.Semaphore(MAX_READS)
        self._storing = threading.Lock()
        self._waiting: set[socket.socket] = set()
        self._indexed_at = self._told_at = -math.inf
        self._others: dict[str, Any] = {}

    def serve(self, dataset: RemoteDataset) -> None:
        self._datasets[dataset.field] = dataset, Meter(self._outbox, "indexing", dataset.field)
        if not self._listener:
            self._listener = socket.socket(socket.AF_UNIX)
            with short_address(self.path) as address:
                self._listener.bind(address)
            self._listener.listen(MAX_CONNECTIONS)
            threading.Thread(target=self._accept, args=[self._listener], name="data server", daemon=True).start()

    def close(self) -> None:
        self.is_closed = True
        with suppress(OSError):
            if self._listener:
                self._listener.shutdown(socket.SHUT_RDWR)  # which, unlike closing it, ends `accept`

    def is_awaited(self, stall_seconds: float) -> bool:
        """Whether ranks here wait for data. The other workers are told, as their ranks then wait for these."""
        clock = time.monotonic()
        is_awaited = bool(self._waiting) or clock < self._indexed_at + 1
        if is_awaited and self._assignment.nodes > 1 and clock > self._told_at + stall_seconds / 4:
            self._told_at, node = clock, self._assignment.node
            self._outbox.record(Meeting(node=node, rendezvous={f"{_READING}{node}": clock}))
        return is_awaited

    def was_awaited_elsewhere(self) -> bool:
        """Whether another worker's ranks have waited for data, since this was last asked."""
        if not self._datasets or self._assignment.nodes == 1:
            return False
        try:
            told = self._plane.rendezvous(self._ticket) or {}
        except OutageError:  # then they cannot read either
            return True
        others = {key: each for key, each in told.items() if key.startswith(_READING)}
        others.pop(f"{_READING}{self._assignment.node}", None)
        before, self._others = self._others, others
        return others != before

    def _accept(self, listener: socket.socket) -> None:
        with listener, suppress(OSError):
            while self._connections.acquire():
                threading.Thread(target=self._converse, args=[listener.accept()[0]], name="data", daemon=True).start()

    def _converse(self, peer: socket.socket) -> None:
        try:
            with peer, peer.makefile("rb") as stream, suppress(OSError, ValueError, EndedEarlyError, SupersededError):
                while True:
                    request = receive_words(stream)
                    with self._reads:
                        self._reply(peer, stream, request)
        except Exception:
            log.exception("Could not serve data to %s", self._ticket.job_id)
        finally:
            self._connections.release()

    def _reply(self, peer: socket.socket, stream: IO[bytes], request: list[Any]) -> None:
        self._waiting.add(peer)
        try:
            kind, payload = "ok", self._answer(stream, request)
        except PacelineError as error:
            kind, payload = "data" if isinstance(error, DataError) else "lost", os.fsencode(str(error))
        finally:
            self._waiting.discard(peer)
        send_frame(peer, kind, payload=payload)

    def _answer(self, stream: IO[bytes], request: list[Any]) -> bytes:
        """Own code can send anything."""
        if not (request and isinstance(request[0], str) and request[0] in self._datasets):
            raise ValueError("no such dataset")
        dataset, meter = self._datasets[request[0]]
        match request[1:]:
            case ["read", str(name), int(start), int(stop), 0] if 0 <= start <= stop <= start + RANGE_BYTES:
                if file := dataset.listing.find(name):
                    return dataset.read(file, start, stop)
            case ["stored_index", str(name), 0]:
                with self._storing:
                    return dataset.stored_index(name)
            case ["store_index", str(name), int(size)] if 0 < size <= MAX_INDEX_BYTES:
                with self._storing:
                    if len(index := stream.read(size)) == size:  # else the rank died while it sent it
                        dataset.store_index(name, index)
                        return b""
            case ["indexing", int(done), int(total), 0]:
                self._indexed_at = time.monotonic()
                meter.set(done, total)
                return b""
        raise ValueError("no such request")
