"""What a workload tells its worker. On a pipe each message is a line of JSON, so that nothing is unpickled."""

import json
import math
import os
import threading
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, TypeAdapter, model_validator

from paceline.formats.checkpoint import MAX_FILES, FileName, StoredFile
from paceline.states import ErrorKind, Outcome
from paceline_worker.status import MAX_MESSAGE, storable

MAX_MESSAGE_BYTES = 1 << 27
"""Enough for the listing of a checkpoint with the most files."""

Step = Annotated[int, Field(ge=0, lt=2**62)]
Label = Annotated[str, Field(min_length=1, max_length=200)]
Values = dict[str, float | None]


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return storable(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {_plain(key): _plain(each) for key, each in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


class Message(BaseModel):
    """Holds only what any database can store: text is made storable, and a number that is not finite becomes None."""

    @model_validator(mode="before")
    @classmethod
    def _storable(cls, fields: Any) -> Any:
        return _plain(fields)


class Alive(Message):
    """Work gets done. Every message but `Output` says so too."""

    type: Literal["alive"] = "alive"


class Output(Message):
    type: Literal["output"] = "output"
    lines: list[str]


class ProgressReport(Message):
    type: Literal["progress"] = "progress"
    step: Step
    epoch: Step = 0
    total_steps: Step | None = None
    samples_per_second: float | None = None
    eta_seconds: float | None = None
    seconds: dict[str, float] | None = None
    peak_memory_bytes: dict[str, int] | None = None
    tokens_per_second: float | None = None


class Started(Message):
    """From here on the rank answers a request to stop, and the time limit runs. Until then it is killed at once."""

    type: Literal["started"] = "started"
    progress: ProgressReport
    subject: Label = "Training"
    """What the job's event says has started."""


class Compiling(Message):
    """The rank compiles, or is done with that, and has taken no step yet. To kill it meanwhile loses nothing."""

    type: Literal["compiling"] = "compiling"
    is_busy: bool


class MetricsReport(Message):
    type: Literal["metrics"] = "metrics"
    step: Step
    values: Values
    epoch: Step | None = None
    seconds: float = 0.0
    ends_epoch: bool = False
    """For a workload that reports once an epoch, counted from 1, and never otherwise."""


class SummaryReport(Message):
    """The results of a job that takes no steps."""

    type: Literal["summary"] = "summary"
    values: Values


class EventReport(Message):
    type: Literal["event"] = "event"
    kind: Label
    message: str
    step: Step | None = None


class ArtifactReport(Message):
    type: Literal["artifact"] = "artifact"
    name: Label
    step: Step
    data: dict[str, Any]


class DatasetReport(Message):
    """What the job found in one of its datasets."""

    type: Literal["dataset"] = "dataset"
    role: str
    contents: dict[str, Any]


class SpecReport(Message):
    """The spec with every `auto` decided. Later attempts get this one."""

    type: Literal["spec"] = "spec"
    spec: dict[str, Any]


class PartOfCheckpoint(BaseModel):
    """Every worker reports its folder under the same `serial`, and their union is the checkpoint.

    A file that the worker's last part or the checkpoint that it resumed from had too is not stored again.
    """

    serial: Step
    untouched: list[str]
    """The files that are as the attempt found them. Another worker's change to one of them counts."""
    by_hash: bool = False
    """Its folder has the files under their hashes, and not under their names."""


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
    metrics: Values = {}
    details: dict[str, Any] = {}
    part: PartOfCheckpoint | None = None

    @model_validator(mode="after")
    def _has_files(self) -> "CheckpointReport":
        if not (self.files or self.part):
            raise ValueError("a checkpoint needs a file")
        return self

    def local_name(self, name: str) -> str:
        """Where a file lies within `folder`."""
        return self.files[name].sha256 if self.part and self.part.by_hash else name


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
        | MetricsReport
        | SummaryReport
        | EventReport
        | ArtifactReport
        | DatasetReport
        | SpecReport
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
