"""What a workload tells its worker. On a pipe each message is a line of JSON, so that nothing is unpickled."""

import json
import os
import threading
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, TypeAdapter, model_validator

from paceline.formats.checkpoint import MAX_FILES, FileName, StoredFile
from paceline.plane.records import ArtifactReport as ArtifactReport
from paceline.plane.records import DecisionsReport as DecisionsReport
from paceline.plane.records import EventReport as EventReport
from paceline.plane.records import Message as Message
from paceline.plane.records import MetricsReport as MetricsReport
from paceline.plane.records import ProgressReport as ProgressReport
from paceline.plane.records import Started as Started
from paceline.plane.records import Step, StepName, Values
from paceline.plane.records import SummaryReport as SummaryReport
from paceline.states import ErrorKind, Outcome
from paceline_worker.status import MAX_MESSAGE

MAX_MESSAGE_BYTES = 1 << 27
"""Enough for the listing of a checkpoint with the most files."""


class Alive(Message):
    """Work gets done. Every message but `Output` says so too."""

    type: Literal["alive"] = "alive"


class Output(Message):
    type: Literal["output"] = "output"
    lines: list[str]


class Compiling(Message):
    """The rank compiles, or is done with that, and has taken no step yet. To kill it meanwhile loses nothing."""

    type: Literal["compiling"] = "compiling"
    is_busy: bool


class StepReport(Message):
    """The rank runs this file of the attempt's `kernels`, which the job has not stored."""

    type: Literal["step"] = "step"
    name: StepName


class DatasetReport(Message):
    """What the job found in one of its datasets."""

    type: Literal["dataset"] = "dataset"
    role: str
    contents: dict[str, Any]


class ShardOfCheckpoint(BaseModel):
    """Every worker reports its folder under the same `serial`, and their union is the checkpoint.

    A file that the worker's last shard or the checkpoint that it resumed from had too is not stored again.
    """

    serial: Step
    untouched: list[str] = []
    """The files that are as the attempt found them. Another worker's change to one of them counts."""
    by_hash: bool = False
    """Its folder has the files under their hashes, and not under their names."""
    of_ranks: bool = False
    """It has all that this worker's ranks wrote of a trainer's checkpoint, and no other worker has those files."""


class CheckpointReport(Message):
    """A folder in the attempt's `checkpoints` is whole. It is the worker's from now on, to store and remove."""

    type: Literal["checkpoint"] = "checkpoint"
    folder: Path
    files: dict[FileName, StoredFile] = Field(max_length=2 * MAX_FILES)
    step: Step
    epoch: Step | None = None
    seconds: float = 0.0
    """Seconds of work up to this step, over all attempts."""
    improved: bool = False
    metrics: Values = Field({})
    details: dict[str, Any] = Field({})
    shard: ShardOfCheckpoint | None = None
    """Without it, this worker's folder is the whole checkpoint."""

    @model_validator(mode="after")
    def _has_files(self) -> "CheckpointReport":
        if not (self.files or self.shard):
            raise ValueError("a checkpoint needs a file")
        return self

    def local_name(self, name: str) -> str:
        """Where a file lies within `folder`."""
        return self.files[name].sha256 if self.shard and self.shard.by_hash else name


class Ended(Message):
    """A rank's own account of how it ends."""

    type: Literal["ended"] = "ended"
    outcome: Outcome | None
    message: Annotated[str, AfterValidator(lambda text: text[:MAX_MESSAGE])] | None = None
    error_kind: ErrorKind | None = None


class Exited(Message):
    """The rank's process is gone. The code is None if its parent died first."""

    type: Literal["exited"] = "exited"
    code: int | None


_ANY = TypeAdapter[Message](
    Annotated[
        Alive
        | Output
        | ProgressReport
        | Started
        | Compiling
        | StepReport
        | MetricsReport
        | SummaryReport
        | EventReport
        | ArtifactReport
        | DatasetReport
        | DecisionsReport
        | CheckpointReport
        | Ended
        | Exited,
        Field(discriminator="type"),
    ]
)


def decode(line: bytes | bytearray) -> Message:
    """Raises ValueError for a line that is no message."""
    return _ANY.validate_python(json.loads(line))


class RankChannel:
    """A rank's end of the pipe to its worker. Any thread may send."""

    def __init__(self, descriptor: int) -> None:
        self.stop_requested = False
        """The worker wants the rank to save a checkpoint and return."""
        self._descriptor = descriptor
        self._lock = threading.Lock()

    def send(self, message: Message) -> None:
        # The first newline ends whatever a rank that was killed in mid-message left behind.
        data = memoryview(f"\n{message.model_dump_json()}\n".encode())
        if len(data) > MAX_MESSAGE_BYTES:
            raise ValueError(f"a {type(message).__name__} may be up to {MAX_MESSAGE_BYTES >> 20} MiB")
        with self._lock:
            while data:
                data = data[os.write(self._descriptor, data) :]
