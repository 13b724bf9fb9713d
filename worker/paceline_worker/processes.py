"""The workload that is one Python function in each rank. The ranks are forked from the warm fork server."""

import os
import selectors
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

import psutil
from pydantic import BaseModel

from paceline_worker.forkserver import ForkServer
from paceline_worker.messages import MAX_MESSAGE_BYTES, Channel, Exited, Message, Output, decode
from paceline_worker.workload import Launch, Workload

MAX_LINE_BYTES = 4000


class RankConfig(BaseModel):
    function: str
    rank: int
    launch: Launch


@dataclass(frozen=True)
class Rank:
    """What a workload's function is called with. It returns an `Ended`."""

    number: int
    launch: Launch
    channel: Channel
    listener: int | None
    """In rank 0 of several, the descriptor of the socket that listens at the rendezvous."""

    @property
    def device(self) -> str:
        return self.launch.devices[self.number]


@dataclass
class _Process:
    pid: int
    server: "subprocess.Popen[bytes]"


@dataclass
class _Pipe:
    rank: int
    is_output: bool
    unfinished: bytes = b""


class ForkedRanks(Workload):
    function: ClassVar[str]
    """As module:name. Only the ranks import it, so the worker itself never loads torch."""

    def __init__(self, launch: Launch, server: ForkServer) -> None:
        super().__init__(launch, server)
        self._living: dict[int, _Process] = {}
        self._pipes = selectors.DefaultSelector()

    def start(self, listener: socket.socket | None) -> None:
        for rank in self.launch.devices:
            path = self.launch.scratch / f"rank-{rank}.json"
            path.write_text(RankConfig(function=self.function, rank=rank, launch=self.launch).model_dump_json())
            theirs = []
            for is_output in (False, True):
                ours, other_end = os.pipe()
                os.set_blocking(ours, False)
                self._pipes.register(ours, selectors.EVENT_READ, _Pipe(rank, is_output))
                theirs.append(other_end)
            listening = [listener.fileno()] if listener and rank == 0 and self.launch.world_size > 1 else []
            try:
                self._living[rank] = _Process(self.server.fork(path, [*theirs, *listening]), self.server.process)
            finally:
                for descriptor in theirs:
                    os.close(descriptor)

    def messages(self, seconds: float) -> Iterator[tuple[int, Message]]:
        exits: dict[int, Exited] = {}
        deadline = time.monotonic() + 0.5
        while ready := self._pipes.select(seconds):
            for key, _ in ready:
                for message in self._read(key.fd, key.data):
                    if isinstance(message, Exited):
                        exits.setdefault(key.data.rank, message)
                    else:
                        yield key.data.rank, message
            if not exits or time.monotonic() > deadline:
                break
            seconds = 0  # take what a rank printed last before announcing its exit
        for rank, process in list(self._living.items()):
            if rank not in exits and process.server.poll() is not None:
                exits[rank] = Exited(code=None)
        for rank, message in exits.items():
            if gone := self._living.pop(rank, None):
                if message.code is None:  # nobody is left to clean up after it
                    _kill_tree(gone.pid)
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
                    yield decode(line)
        elif lines:
            yield Output(
                lines=[line[:MAX_LINE_BYTES].decode(errors="replace").replace("\0", "\ufffd") for line in lines]
            )
        if not data:
            self._close(descriptor)
            if not pipe.is_output:
                yield Exited(code=None)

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

    def close(self) -> None:
        self.kill()
        for key in list(self._pipes.get_map().values()):
            self._close(key.fd)
        self._pipes.close()


class Training(ForkedRanks):
    function = "paceline_worker.ranks.training:train"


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
