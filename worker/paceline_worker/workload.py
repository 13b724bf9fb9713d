"""The interface through which a worker runs any job. A spec's `runner` names the class that implements it."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from paceline.errors import PacelineError
from paceline.formats.checkpoint import StoredFile
from paceline.formats.files.ranged import ListedFile
from paceline.formats.limits import Limits
from paceline.formats.lineage import Lineage
from paceline_worker.messages import Message
from paceline_worker.runtime.forkserver import ForkServer
from paceline_worker.runtime.runtime import Runtime


class StreamedInput(BaseModel):
    """How ranks reach a dataset that is not copied."""

    field: str
    listing: Path
    socket: Path
    folder: Path | None
    """Where its files lie, if this worker sees them."""
    zip: ListedFile | None
    """The dataset's one file, if the listed files lie within that."""
    cache: Path
    cache_bytes: int


class LocalDataset(BaseModel):
    name: str
    cache: Path
    files: dict[str, Path] = {}
    folder: Path | None = None
    """Its files under their own names, with a zip unpacked, for a spec that `unpacks_uploads`; or where they lie."""
    address: str | None = None
    """In S3, for a script that reads it from there."""
    streamed: StreamedInput | None = None
    mounts: list[Path] = []
    hidden: list[Path] = []
    """What a sandbox must show of it, and what it must cover within that."""


class Rendezvous(BaseModel):
    """What rank 0's worker has chosen for all of the attempt's workers."""

    host: str
    port: int
    spare_port: int
    """Free on `host`, for the job's own use."""
    token: str
    """Known only to this attempt."""
    checkpoint: str | None
    pins: dict[str, Any] | None


class Resumed(BaseModel):
    """The checkpoint that the attempt starts from."""

    step: int = 0
    seconds: float = 0.0
    files: dict[str, StoredFile] = {}
    details: dict[str, Any] = {}


class UserEnvironment(BaseModel):
    """What the user's own code runs in."""

    python: str
    variables: dict[str, str]
    secrets: dict[str, str]
    runtime: Runtime


class Launch(BaseModel):
    """All that a workload is told about its attempt on this worker. It holds none of the service's credentials."""

    job_id: str
    attempt: int
    spec: dict[str, Any]
    lineage: Lineage | None = None
    """For a trainer's manifests."""
    datasets: dict[str, LocalDataset]
    scratch: Path
    """A working folder, which is removed after the attempt."""
    checkpoints: Path
    """The folder below which to write checkpoints."""
    kernels: Path | None = None
    """The worker's cache of compiled steps."""
    stored_steps: Path | None = None
    """Those that the job's earlier attempts ran."""
    resume: Path | None
    resumed: Resumed
    warm_start: Path | None
    pause_at: dict[str, Any] | None
    """A sweep's rung. The worker will ask a workload that passes it to stop, but it may as well stop right there."""
    devices: dict[int, str]
    """The ranks on this worker, each with its device, such as `cuda:1`."""
    world_size: int
    node: int
    nodes: int
    """This worker's place among the attempt's workers, and their number."""
    threads: int
    whole_machine: bool
    rendezvous: Rendezvous
    interface: str
    timeout_seconds: float
    limits: Limits
    max_output_bytes: int
    user: UserEnvironment


class Workload(ABC):
    def __init__(self, launch: Launch, server: ForkServer) -> None:
        self.launch = launch
        self.server = server

    @property
    def ranks(self) -> Sequence[int]:
        """Those that send messages."""
        return list(self.launch.devices)

    def roots(self) -> dict[int, int]:
        """The pids at the top of its processes, by which the worker holds them to their limits from another thread.

        With each goes the number of generations, from that process down, that are not the job's own but Paceline's.
        """
        return {}

    def rank_pids(self) -> dict[int, int]:
        """The ranks that are processes, by the pids that they themselves see. Their stacks are labelled with them."""
        return {}

    @property
    def folder(self) -> Path:
        """In which a visitor's command runs."""
        return self.launch.scratch

    def start_porter(self, stdin: int) -> None:
        """For `exec` and `forward`: start `porter.COMMAND` below `roots`, in the sandbox of the job's processes."""
        raise PacelineError("a job of this kind has no way in")

    def caches(self) -> set[Path]:
        """The folders that Paceline fills for the job, which do not count toward its `disk`."""
        launch = self.launch
        decoded = (each.cache for each in launch.datasets.values())
        return {*decoded, launch.scratch / "blocks", *filter(None, [launch.kernels])}

    @abstractmethod
    def start(self, listener: socket.socket | None) -> None:
        """Start the processes. On rank 0's worker, `listener` holds the rendezvous port until this returns."""

    @abstractmethod
    def messages(self, seconds: float) -> Iterator[tuple[int, Message]]:
        """What the ranks say within `seconds`. The last message of each of `ranks` is `Exited`."""

    @abstractmethod
    def ask_to_stop(self) -> None:
        """Have the ranks save a checkpoint and end."""

    @abstractmethod
    def kill(self) -> None:
        """End every process at once."""

    def close(self) -> None:
        """Called last, however the attempt ends."""
        self.kill()
