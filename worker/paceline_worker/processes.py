"""The rank processes of one attempt on this worker: starts them, listens to them, and ends them."""

import json
import os
import selectors
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import psutil

from paceline_worker.forkserver import ForkServer
from paceline_worker.protocol import Briefing

MAX_LINE_BYTES = 4000
MAX_MESSAGE_BYTES = 1 << 24

Message = dict[str, Any]


@dataclass
class _Rank:
    pid: int
    server: "subprocess.Popen[bytes]"


@dataclass
class _Pipe:
    rank: int
    is_output: bool
    unfinished: bytes = b""


class Processes:
    def __init__(self, server: ForkServer) -> None:
        self._server = server
        self._living: dict[int, _Rank] = {}
        self._pipes = selectors.DefaultSelector()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        for key in list(self._pipes.get_map().values()):
            self._close(key.fd)
        self._pipes.close()

    def __bool__(self) -> bool:
        return bool(self._living)

    def start(self, briefing: Briefing, folder: Path, listener: socket.socket | None) -> None:
        path = folder / f"rank-{briefing.rank}.json"
        path.write_text(briefing.model_dump_json())
        theirs = []
        for is_output in (False, True):
            ours, other_end = os.pipe()
            os.set_blocking(ours, False)
            self._pipes.register(ours, selectors.EVENT_READ, _Pipe(briefing.rank, is_output))
            theirs.append(other_end)
        try:
            pid = self._server.fork(path, [*theirs, listener.fileno()] if listener else theirs)
            self._living[briefing.rank] = _Rank(pid, self._server.process)
        finally:
            for descriptor in theirs:
                os.close(descriptor)

    def listen(self, seconds: float) -> Iterator[tuple[int, Message]]:
        """What the ranks say within `seconds`. Printed lines come as `output`. A rank's last word is `exit`."""
        exits: dict[int, Message] = {}
        deadline = time.monotonic() + 0.5
        while ready := self._pipes.select(seconds):
            for key, _ in ready:
                for message in self._read(key.fd, key.data):
                    if message["type"] == "exit":
                        exits.setdefault(key.data.rank, message)
                    else:
                        yield key.data.rank, message
            if not exits or time.monotonic() > deadline:
                break
            seconds = 0  # take what a rank printed last before announcing its exit
        for rank, process in list(self._living.items()):
            if rank not in exits and process.server.poll() is not None:
                _kill_tree(process.pid)
                exits[rank] = {"type": "exit", "code": None}
        for rank, message in exits.items():
            if self._living.pop(rank, None):
                yield rank, message

    def _read(self, descriptor: int, pipe: _Pipe) -> Iterator[Message]:
        data = os.read(descriptor, 1 << 16)
        *lines, pipe.unfinished = (pipe.unfinished + (data or b"\n")).split(b"\n")
        if len(pipe.unfinished) > (MAX_LINE_BYTES if pipe.is_output else MAX_MESSAGE_BYTES):
            lines, pipe.unfinished = [*lines, pipe.unfinished], b""
        lines = [line for line in lines if line]
        if not pipe.is_output:
            for line in lines:
                with suppress(ValueError):  # cut short by a kill
                    yield json.loads(line)
        elif lines:
            texts = [line[:MAX_LINE_BYTES].decode(errors="replace").replace("\0", "\ufffd") for line in lines]
            yield {"type": "output", "lines": texts}
        if not data:
            self._close(descriptor)
            if not pipe.is_output:
                yield {"type": "exit", "code": None}

    def _close(self, descriptor: int) -> None:
        self._pipes.unregister(descriptor)
        os.close(descriptor)

    def ask_to_stop(self) -> None:
        for process in self._living.values():
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGTERM)

    def kill(self) -> None:
        for process in self._living.values():
            _kill_tree(process.pid)


def _kill_tree(pid: int) -> None:
    """Kill a rank's process group, and also those of its descendants that have left the group."""
    descendants = []
    with suppress(psutil.Error):
        descendants = psutil.Process(pid).children(recursive=True)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()
