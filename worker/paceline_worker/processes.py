"""The workload that is one Python function in each rank. The ranks are forked from the warm fork server."""

import os
import selectors
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel

from paceline.spec import parse_job
from paceline.spec.training.memory import Footprint
from paceline_worker.lines import LineSplitter
from paceline_worker.messages import MAX_MESSAGE_BYTES, Exited, Message, Output, RankChannel, decode
from paceline_worker.runtime.forkserver import ForkServer, kill_tree
from paceline_worker.runtime.jobserver import JobServer
from paceline_worker.visits import porter
from paceline_worker.workload import Launch, Workload


class RankConfig(BaseModel):
    function: str
    rank: int
    launch: Launch
    sockets: list[str]
    """The names of those that it is handed."""
    cgroups: set[Path]
    """Those that it must enter, as the server that forks it is outside them."""


@dataclass
class Rank:
    """What a workload's function is called with. It returns an `Ended`."""

    number: int
    launch: Launch
    channel: RankChannel
    listener: int | None
    """In rank 0, if the workload `listens`, the descriptor of the socket that listens at the rendezvous."""
    door: int | None = None
    """For a script's keeper."""
    footprint: Footprint | None = None
    """Of its model, once it has built one."""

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
    output: LineSplitter | None
    """None for the pipe of its messages."""
    unfinished: bytearray = field(default_factory=bytearray)


class ForkedRanks(Workload):
    function: ClassVar[str]
    """As module:name. Only the ranks import it, so the worker itself never loads torch."""
    imports_own_code: ClassVar[bool] = True
    """Whether the ranks themselves run the user's code, and so must start within the user's environment."""

    def __init__(self, launch: Launch, server: ForkServer) -> None:
        super().__init__(launch, server)
        self._living: dict[int, _Process] = {}
        self._pipes = selectors.DefaultSelector()
        self._porters: list[subprocess.Popen[bytes]] = []
        """Those that the worker itself has started."""

    @property
    def listens(self) -> bool:
        """Whether rank 0 gets the socket at the rendezvous."""
        # From a network of its own, a rank could dial the host's loopback with that socket. It makes its own.
        return self.launch.world_size > 1 and not self.launch.user.runtime.network

    def roots(self) -> dict[int, int]:
        if isinstance(self.server, JobServer):
            return {self.server.process.pid: 1}
        porters = {each.pid: 1 for each in self._porters if each.poll() is None}
        return {process.pid: 0 for process in self._living.copy().values()} | porters

    def rank_pids(self) -> dict[int, int]:
        return {process.pid: rank for rank, process in self._living.copy().items()}

    def start_porter(self, stdin: int) -> None:
        """The fork server that all jobs share is within none of this job's limits."""
        if isinstance(self.server, JobServer):
            return porter.knock(self.server.door, stdin)
        user, living = self.launch.user, [each for each in self._porters if each.poll() is None]
        self._porters = [*living, user.runtime.spawn(porter.COMMAND, user.variables, stdin=stdin)]

    def sockets(self, rank: int, listener: socket.socket | None) -> dict[str, socket.socket]:
        """What a rank is handed, by the fields of `Rank`."""
        return {"listener": listener} if listener and rank == 0 and self.listens else {}

    def start(self, listener: socket.socket | None) -> None:
        launch, spec = self.launch, parse_job(self.launch.spec)
        user = launch.user
        apart = self.imports_own_code and bool(user.runtime.is_confined or spec.packages or spec.env or user.secrets)
        if apart:  # such a server sees only the job's own GPUs
            devices = enumerate(launch.devices.items())
            renamed = {rank: name if name == "cpu" else f"cuda:{index}" for index, (rank, name) in devices}
            launch = launch.model_copy(update={"devices": renamed})
        cgroups = user.runtime.cgroups if self.imports_own_code and not apart else set()
        paths = {rank: launch.scratch / f"rank-{rank}.json" for rank in self.ranks}
        for rank, path in paths.items():  # all of them now, before any of the user's code can put a link there
            sockets = list(self.sockets(rank, listener))
            config = RankConfig(function=self.function, rank=rank, launch=launch, sockets=sockets, cgroups=cgroups)
            path.write_text(config.model_dump_json())
        if apart:
            self.server = JobServer(user)
        for rank, path in paths.items():
            theirs = []
            for is_output in (False, True):
                ours, other_end = os.pipe()
                os.set_blocking(ours, False)
                self._pipes.register(ours, selectors.EVENT_READ, _Pipe(rank, LineSplitter() if is_output else None))
                theirs.append(other_end)
            handed = [each.fileno() for each in self.sockets(rank, listener).values()]
            try:
                self._living[rank] = _Process(self.server.fork(path, [*theirs, *handed]), self.server.process)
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
                    self.server.kill(gone.pid)
                yield rank, message

    def _read(self, descriptor: int, pipe: _Pipe) -> Iterator[Message]:
        data = os.read(descriptor, 1 << 16)
        if not data:
            self._close(descriptor)
        if pipe.output:
            yield from [Output(lines=lines)] if (lines := pipe.output.feed(data)) else []
            return
        pipe.unfinished += data or b"\n"
        whole: list[bytearray] = []
        if not data or b"\n" in data:  # a long message is not searched again at each read
            *whole, pipe.unfinished = pipe.unfinished.split(b"\n")
        if len(pipe.unfinished) > MAX_MESSAGE_BYTES:
            pipe.unfinished.clear()
        for line in filter(None, whole):
            with suppress(ValueError):  # cut short by a kill
                yield decode(line)
        if not data:
            yield Exited(code=None)

    def _close(self, descriptor: int) -> None:
        self._pipes.unregister(descriptor)
        os.close(descriptor)

    def ask_to_stop(self) -> None:
        for process in self._living.values():
            self.server.terminate(process.pid)

    def kill(self) -> None:
        for process in self._living.values():
            self.server.kill(process.pid)

    def close(self) -> None:
        self.kill()
        for key in list(self._pipes.get_map().values()):
            self._close(key.fd)
        self._pipes.close()
        for each in self._porters:
            if each.poll() is None:
                kill_tree(each.pid)
                each.wait()
        if isinstance(self.server, JobServer):
            self.server.close()


class Training(ForkedRanks):
    function = "paceline_worker.workloads.training:train"


class Prediction(ForkedRanks):
    function = "paceline_worker.workloads.prediction:predict"
