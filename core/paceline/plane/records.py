"""What a worker reports of an attempt. The first few are also the messages in which a workload tells its worker."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, model_validator

from paceline.errors import storable
from paceline.spec.decisions import Decisions

ROW_BYTES = 100
"""What a row costs its owner's quota, beside its text."""
READY = "ready"
"""In an attempt's rendezvous, the places of the workers that have all that they need in order to start."""
MAX_STEPS, MAX_STEP_BYTES = 256, 1 << 28
"""How many compiled steps are stored with one job, and their size in all."""
MAX_TRACKER_RUNS = 20

StepName = Annotated[str, Field(pattern=r"^[0-9a-f]{32}\.pt2$")]
Step = Annotated[int, Field(ge=0, lt=2**62)]
Label = Annotated[str, Field(min_length=1, max_length=200)]
Values = dict[str, float | None]
ReadingName = Annotated[
    str, Field(pattern=r"^(cpu|(memory|disk|disk_total)_bytes|gpu/[0-9]{1,3}/(utilization|memory_bytes|watts))$")
]


def row_bytes(content: str | dict[str, Any]) -> int:
    return ROW_BYTES + len((content if isinstance(content, str) else json.dumps(content)).encode())


def plain(value: Any) -> Any:
    if isinstance(value, str):
        return storable(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {plain(key): plain(each) for key, each in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


class Message(BaseModel):
    """Holds only what any database can store: text is made storable, and a number that is not finite becomes None."""

    @model_validator(mode="before")
    @classmethod
    def _storable(cls, fields: Any) -> Any:
        return plain(fields)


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


class DecisionsReport(Message):
    """Values for what the spec left to be decided. Later attempts get the spec with these laid over it."""

    type: Literal["decisions"] = "decisions"
    decided: Decisions


class Printed(BaseModel):
    type: Literal["printed"] = "printed"
    rank: int
    lines: list[str]


class LogCut(BaseModel):
    """Of these ranks' lines, drop so many before the last `keep`. `notice` marks the gap."""

    type: Literal["log_cut"] = "log_cut"
    ranks: list[int]
    keep: int
    drop: int
    notice: str | None


class Preparing(BaseModel):
    """How far a worker has come with the data, before the first step."""

    type: Literal["preparing"] = "preparing"
    activity: Literal["checking", "downloading", "unpacking", "indexing"]
    field: str
    done_bytes: Step
    total_bytes: Step


class Meeting(BaseModel):
    """What rank 0's worker tells the others or, with no `rendezvous`, that this worker is ready to start."""

    type: Literal["meeting"] = "meeting"
    node: int
    rendezvous: dict[str, Any] = {}


class Pinned(BaseModel):
    """The versions that the job's packages were resolved to."""

    type: Literal["pinned"] = "pinned"
    pins: dict[str, Any]


class Found(BaseModel):
    """What the job found in one of its inputs."""

    type: Literal["found"] = "found"
    field: str
    contents: dict[str, Any]


class StoredShard(BaseModel):
    """One worker's files of a checkpoint are stored. It is listed once `shards` workers have stored this `serial`."""

    type: Literal["shard"] = "shard"
    serial: int
    node: int = 0
    shards: int = 1
    fields: dict[str, Any]
    """Those of a checkpoint, and `untouched`: the names of the files that are as the attempt found them."""
    if_changed: bool = False
    """The checkpoint is of no use if it has the files of the latest."""
    upload_seconds: float = 0.0


class StoredStep(BaseModel):
    """A compiled step is stored, in a save whose name begins with `compiled-`."""

    type: Literal["compiled"] = "compiled"
    name: StepName
    size: Step
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    key: Annotated[str, Field(pattern=r"^[\w/-]{1,200}$")]


class Damaged(BaseModel):
    type: Literal["damaged"] = "damaged"
    checkpoint: str
    cause: str


class SystemSample(BaseModel):
    """What an attempt or a worker used during the `seconds` that ended at its `age`."""

    type: Literal["system"] = "system"
    age: float = Field(ge=0, le=1e10)
    seconds: float = Field(gt=0, le=1e10)
    values: dict[ReadingName, Annotated[float, Field(ge=0, le=2**63)]] = Field(max_length=400)


def combined(spans: Iterable[tuple[float, dict[str, float]]]) -> dict[str, float]:
    """Several spans' values, each with its seconds, as those of one. Bytes keep their peak, and the rest their mean."""
    readings = defaultdict(list)
    for seconds, values in spans:
        for name, value in values.items():
            readings[name].append((value, seconds))
    return {
        name: max(pairs)[0]
        if name.endswith("_bytes")
        else round(sum(value * seconds for value, seconds in pairs) / sum(seconds for _, seconds in pairs), 3)
        for name, pairs in readings.items()
    }


class TrackerRun(BaseModel):
    """The job has a run in an experiment tracker."""

    type: Literal["tracker"] = "tracker"
    tracker: Literal["wandb", "mlflow"]
    url: Annotated[str, Field(max_length=2000, pattern=r"^https?://[\w.:\[\]-]+/[^\s\p{C}]*$")]


Record = Annotated[
    ProgressReport
    | Started
    | MetricsReport
    | SummaryReport
    | EventReport
    | ArtifactReport
    | DecisionsReport
    | Printed
    | LogCut
    | Preparing
    | Meeting
    | Pinned
    | Found
    | StoredShard
    | StoredStep
    | Damaged
    | SystemSample
    | TrackerRun,
    Field(discriminator="type"),
]
