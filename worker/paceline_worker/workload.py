"""The interface through which a worker runs any job. A spec's `runner` names the class that implements it."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from paceline.formats.limits import Limits
from paceline_worker.forkserver import ForkServer
from paceline_worker.messages import Message


class LocalDataset(BaseModel):
    name: str
    cache: Path
    files: dict[str, Path] = {}


class Rendezvous(BaseModel):
    """Where rank 0 listens, and the id of the checkpoint that all ranks start from."""

    host: str
    port: int
    checkpoint: str | None


class Launch(BaseModel):
    """All that a workload is told about its attempt on this worker. It holds no credentials."""

    spec: dict[str, Any]
    datasets: dict[str, LocalDataset]
    scratch: Path
    """A working folder, which is removed after the attempt."""
    checkpoints: Path
    """The folder below which to write checkpoints."""
    resume: Path | None
    warm_start: Path | None
    devices: dict[int, str]
    """The ranks on this worker, each with its device, such as `cuda:1`."""
    world_size: int
    threads: int
    rendezvous: Rendezvous
    interface: str
    timeout_seconds: float
    limits: Limits


class Workload(ABC):
    def __init__(self, launch: Launch, server: ForkServer) -> None:
        self.launch = launch
        self.server = server

    @abstractmethod
    def start(self, listener: socket.socket | None) -> None:
        """Start the processes. On rank 0's worker, `listener` holds the rendezvous port until this returns."""

    @abstractmethod
    def messages(self, seconds: float) -> Iterator[tuple[int, Message]]:
        """What the ranks say within `seconds`. The last message of each rank of the launch is `Exited`."""

    @abstractmethod
    def ask_to_stop(self) -> None:
        """Have the ranks save a checkpoint and end."""

    @abstractmethod
    def kill(self) -> None:
        """End every process at once."""

    def close(self) -> None:
        """Called last, however the attempt ends."""
        self.kill()
