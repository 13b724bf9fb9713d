"""Many streams of bytes between a client and a worker, over the messages of one visit.

As in SSH, a stream's writer may be only one window ahead of its reader. So each end can always take the next message,
its memory stays flat, and a stream that nobody reads holds up no other.
"""

import json
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from enum import IntEnum
from itertools import count
from typing import Any

from paceline.errors import PacelineError
from paceline.plane.visits import MAX_MESSAGE_BYTES

MAX_STREAMS = 65
"""The first carries notes."""
WINDOW_BYTES = 512 << 10
BLOCK_BYTES = 63 << 10
PATIENCE_SECONDS = 0.25
"""A wait on a socket or a pipe ends so often, to see whether its stream is still there."""
_VIOLATION = "the connection broke, as its other end does not keep to the protocol"
_SERIAL, _HEADER = struct.Struct("!Q"), struct.Struct("!BQI")


class _Signal(IntEnum):
    OPEN, DATA, CREDIT, FINISH, CLOSE = range(5)


class Tunnel:
    def __init__(self, send: Callable[[bytes], bool], receive: Callable[[], bytes]) -> None:
        """`send` says whether there was room, and `receive` may give nothing. An error of either ends the tunnel."""
        self.error: Exception | None = None
        """Why it has ended."""
        self.changed = threading.Condition()
        self.queued_bytes = 0
        self._streams: dict[int, TunnelStream] = {}
        """Those that one end or the other has yet to close."""
        self._arrived, self._outgoing, self._numbers = deque[TunnelStream](), deque[bytes](), count()
        for work, call in ((self._send_all, send), (self._receive_all, receive)):
            in_background(self._guarded, work, call)

    def open(self) -> "TunnelStream":
        """For the client. It waits while too many are open."""
        with self.changed:
            self._await(lambda: len(self._streams) < MAX_STREAMS)
            self.queue(_Signal.OPEN, number := next(self._numbers))
            return self._streams.setdefault(number, TunnelStream(self, number))

    def accept(self) -> "TunnelStream":
        """For the worker: the client's next stream."""
        with self.changed:
            self._await(lambda: bool(self._arrived))
            return self._arrived.popleft()

    def end(self, error: Exception) -> None:
        with self.changed:
            self.error = self.error or error
            self.changed.notify_all()

    def queue(self, signal: _Signal, number: int, data: bytes = b"", amount: int = 0) -> None:
        with self.changed:
            self._outgoing.append(frame := _HEADER.pack(signal, number, amount or len(data)) + data)
            self.queued_bytes += len(frame)
            self._forget_if_closed(number)
            self.changed.notify_all()

    def _forget_if_closed(self, number: int) -> None:
        if (stream := self._streams.get(number)) and stream.is_closed and stream.is_abandoned:
            del self._streams[number]

    def _await(self, condition: Callable[[], bool]) -> None:
        self.changed.wait_for(lambda: self.error or condition())
        if self.error:
            raise self.error

    def _guarded(self, work: Callable[[Any], None], call: object) -> None:
        try:
            work(call)
        except struct.error:
            self.end(PacelineError(_VIOLATION))
        except Exception as error:
            self.end(error)

    def _send_all(self, send: Callable[[bytes], bool]) -> None:
        for serial in count():
            message = bytearray(_SERIAL.pack(serial))
            with self.changed:
                self._await(lambda: bool(self._outgoing))
                while self._outgoing and len(message) + len(self._outgoing[0]) <= MAX_MESSAGE_BYTES:
                    message += self._outgoing.popleft()
                self.queued_bytes -= len(message) - _SERIAL.size
                self.changed.notify_all()
            while not (self.error or send(bytes(message))):
                pass

    def _receive_all(self, receive: Callable[[], bytes]) -> None:
        serials = count()
        while not self.error:
            if not (message := receive()):
                continue
            if _SERIAL.unpack_from(message)[0] != next(serials):
                raise PacelineError("the connection broke, as a message was lost on its way")
            with self.changed:
                at = _SERIAL.size
                while at < len(message):
                    signal, number, amount = _HEADER.unpack_from(message, at)
                    at += _HEADER.size + (length := amount * (signal == _Signal.DATA))
                    self._take(signal, number, message[at - length : at], amount)
                self.changed.notify_all()

    def _take(self, signal: int, number: int, data: bytes, amount: int) -> None:
        stream = self._streams.get(number)
        if signal == _Signal.OPEN and not stream and len(self._streams) < MAX_STREAMS:
            self._arrived.append(self._streams.setdefault(number, TunnelStream(self, number)))
        elif signal == _Signal.OPEN or not stream or len(stream.unread) + len(data) > WINDOW_BYTES:
            raise PacelineError(_VIOLATION)
        elif signal == _Signal.CREDIT:
            stream.credit += amount
        else:
            stream.unread += data
            stream.is_finished |= signal != _Signal.DATA
            stream.is_abandoned |= signal == _Signal.CLOSE
            self._forget_if_closed(number)


class TunnelStream:
    def __init__(self, tunnel: Tunnel, number: int) -> None:
        self._tunnel, self._number, self._changed = tunnel, number, tunnel.changed
        self.unread, self.credit, self._owed = bytearray(), WINDOW_BYTES, 0
        self.is_closed = False
        self.is_finished = self.is_abandoned = False
        """The other end has written all, and it has closed the stream."""

    @property
    def is_over(self) -> bool:
        """Whether what is written from now on is lost."""
        return self.is_closed or self.is_abandoned or bool(self._tunnel.error)

    def read(self, seconds: float | None = None) -> bytes:
        """Empty at its end, or at the tunnel's."""
        with self._changed:
            if not self._changed.wait_for(lambda: self.unread or self.is_finished or self.is_over, seconds):
                raise TimeoutError
            data = bytes(self.unread[:BLOCK_BYTES])
            del self.unread[:BLOCK_BYTES]
            self._owed += len(data)
            if self._owed >= WINDOW_BYTES // 4:
                self._signal(_Signal.CREDIT, self._owed)
                self._owed = 0
            return data

    def write(self, data: bytes) -> None:
        tunnel = self._tunnel
        while data:
            with self._changed:
                self._changed.wait_for(lambda: self.is_over or (self.credit and tunnel.queued_bytes < WINDOW_BYTES))
                if self.is_over:
                    return
                tunnel.queue(_Signal.DATA, self._number, block := data[: min(self.credit, BLOCK_BYTES)])
                self.credit, data = self.credit - len(block), data[len(block) :]

    def finish(self) -> None:
        """No more will be written."""
        self._signal(_Signal.FINISH)

    def close(self) -> None:
        with self._changed:
            if not self.is_closed:
                self.is_closed = True
                self._tunnel.queue(_Signal.CLOSE, self._number)

    def _signal(self, signal: _Signal, amount: int = 0) -> None:
        with self._changed:
            if not self.is_over:
                self._tunnel.queue(signal, self._number, amount=amount)

    def note(self, **fields: object) -> None:
        with self._changed:
            self.write(json.dumps(fields).encode() + b"\n")

    def notes(self, seconds: float | None = None) -> Iterator[dict[str, Any]]:
        """`seconds` is how long the first may take."""
        pending = b""
        while len(pending) < WINDOW_BYTES and (data := self.read(seconds)):
            *lines, pending = (pending + data).split(b"\n")
            yield from map(json.loads, lines)
            seconds = None

    def fill_from(self, read: Callable[[int], bytes]) -> None:
        """Until either ends. `read` raises TimeoutError after PATIENCE_SECONDS."""
        with suppress(OSError):
            while not self.is_over:
                with suppress(TimeoutError):
                    if not (data := read(BLOCK_BYTES)):
                        break
                    self.write(data)
        self.finish()

    def empty_into(self, write: Callable[[bytes], int]) -> None:
        """Likewise. `write` gives the number of bytes that it took, and its other errors are raised."""
        while data := self.read():
            while data:
                try:
                    data = data[write(data) :]
                except TimeoutError:
                    if self.is_closed or self._tunnel.error:
                        return

    def splice(self, connection: socket.socket) -> None:
        """Pass bytes both ways, and close both at the end."""
        with connection, closing(self):
            connection.settimeout(PATIENCE_SECONDS)
            filling = in_background(self.fill_from, connection.recv)
            with suppress(OSError):  # it may still have an answer to be read
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.empty_into(connection.send)
                connection.shutdown(socket.SHUT_WR)
            filling.join()


def in_background(work: Callable[..., object], *arguments: object) -> threading.Thread:
    (thread := threading.Thread(target=work, args=arguments, name="visit", daemon=True)).start()
    return thread
