"""The tables. Times are seconds since 1970, by the database's clock."""

import secrets
from enum import StrEnum
from itertools import combinations
from typing import Any

from sqlalchemy import JSON, BigInteger, Double, Enum, ForeignKey, Index, Integer, MetaData, Text, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from paceline.states import Outcome, State, Stop, TrialState

Json = dict[str, Any]

# SQLite numbers rows by itself only for a key that is declared INTEGER.
_SERIAL = BigInteger().with_variant(Integer, "sqlite")
_NEVER_REUSE_NUMBERS = {"sqlite_autoincrement": True}


class InputKind(StrEnum):
    DATA = "data"
    CODE = "code"
    BASE = "base"
    CHECKPOINT = "checkpoint"
    IMAGE = "image"
    AFTER = "after"


def new_id(prefix: str) -> str:
    return f"{prefix}-{secrets.token_hex(6)}"


def _words(kind: type[StrEnum]) -> Enum:
    return Enum(kind, native_enum=False, length=16, values_callable=lambda each: [str(word) for word in each])


def _job_key(*, primary_key: bool = False) -> Mapped[str]:
    return mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=primary_key)


def _owner(*, primary_key: bool = False) -> Mapped[str]:
    return mapped_column(ForeignKey("users.name"), primary_key=primary_key)


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_N_name)s",
            "pk": "pk_%(table_name)s",
        }
    )
    type_annotation_map = {  # noqa: RUF012
        str: Text,
        int: BigInteger,
        float: Double,
        Json: JSON(none_as_null=True),
        list[int]: JSON,
        list[float]: JSON,
        list[str]: JSON,
        list[Json]: JSON,
        State: _words(State),
        Stop: _words(Stop),
        TrialState: _words(TrialState),
        Outcome: _words(Outcome),
        InputKind: _words(InputKind),
    }


class Numbered(Base):
    """A row of a list that is read in pages."""

    __abstract__ = True

    number: Mapped[int] = mapped_column(_SERIAL, primary_key=True, sort_order=-1)


class Labelled(Numbered):
    """A job or a sweep. What its spec says of a project, tags and notifications is kept here, and not in `spec`."""

    __abstract__ = True

    name: Mapped[str]
    spec: Mapped[Json]
    project: Mapped[str | None]
    tags: Mapped[list[str]] = mapped_column(default=list)
    notify: Mapped[Json | None]
    waits: Mapped[bool] = mapped_column(default=False)
    """It has yet to be given what its parents make, and is not run until then."""

    @property
    def labels(self) -> Json:
        named = {"name": self.name, "project": self.project, "tags": self.tags, "notify": self.notify}
        return {field: value for field, value in named.items() if value}


class User(Numbered):
    __tablename__ = "users"
    __table_args__ = _NEVER_REUSE_NUMBERS

    name: Mapped[str] = mapped_column(unique=True)
    token_sha256: Mapped[str | None] = mapped_column(unique=True)
    disabled: Mapped[bool] = mapped_column(default=False)
    limits: Mapped[Json]
    """Only those that are set."""
    turn: Mapped[int] = mapped_column(default=0)
    """The number of the latest placement of one of its jobs, counted over all users."""
    created_at: Mapped[float]


class Project(Base):
    __tablename__ = "projects"

    name: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str] = _owner()
    created_at: Mapped[float]


class Member(Base):
    """A project's owner is one too."""

    __tablename__ = "members"

    user: Mapped[str] = _owner(primary_key=True)
    project: Mapped[str] = mapped_column(ForeignKey("projects.name"), primary_key=True, index=True)


class Dataset(Numbered):
    __tablename__ = "datasets"
    __table_args__ = (Index(None, "owner", "number"), Index(None, "project", "number"), _NEVER_REUSE_NUMBERS)

    id: Mapped[str] = mapped_column(unique=True)
    owner: Mapped[str] = _owner()
    project: Mapped[str | None]
    name: Mapped[str] = mapped_column(index=True)
    version: Mapped[int]
    sha256: Mapped[str] = mapped_column(index=True)
    size: Mapped[int]
    file_count: Mapped[int]
    files: Mapped[list[Json]]
    """The first of them. The whole list is an object beside the dataset's own."""
    source: Mapped[str | None]
    """For a registered dataset, the URL at which its files lie."""
    by_hash: Mapped[bool] = mapped_column(default=False)
    """It is a code folder, whose files are among its owner's `CodeFile`s."""
    inspection: Mapped[Json] = mapped_column("survey")
    """What its headers say."""
    contents: Mapped[Json | None]
    """What the latest job to decode it found."""
    created_at: Mapped[float]


class CodeFile(Base):
    __tablename__ = "code_files"

    owner: Mapped[str] = _owner(primary_key=True)
    sha256: Mapped[str] = mapped_column(primary_key=True, index=True)
    key: Mapped[str]
    size: Mapped[int]
    uses: Mapped[int]
    """The number of datasets that have it."""


class Secret(Base):
    __tablename__ = "secrets"

    owner: Mapped[str] = _owner(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    ciphertext: Mapped[str]
    updated_at: Mapped[float]


_JOB_FILTERS = [each for size in (1, 2, 3) for each in combinations(("name", "kind", "state"), size)]
"""With an index for each, of all jobs and of one user's, a list reads only the rows that it shows."""


class Job(Labelled):
    __tablename__ = "jobs"
    __table_args__ = (
        *(Index(None, *columns, "number") for columns in _JOB_FILTERS),
        *(Index(None, "owner", *columns, "number") for columns in ((), *_JOB_FILTERS)),
        Index(None, "owner", "stored_bytes"),
        Index(None, "project", "number"),
        Index(None, "state", "waits"),
        Index(None, "sweep", "state"),
        Index(None, "sweep", "number"),
        UniqueConstraint("idempotency_key", "owner"),
        _NEVER_REUSE_NUMBERS,
    )

    id: Mapped[str] = mapped_column(unique=True)
    owner: Mapped[str] = _owner()
    folded_name: Mapped[str] = mapped_column(default="")
    given: Mapped[Json | None]
    """The spec as its author wrote it, with ids for its datasets. Jobs from before migration 0006 have none."""
    decided: Mapped[Json] = mapped_column(default=dict)
    """By their paths, the values in `spec` that were decided for it, each with its reason."""
    # Copied from the spec, so that lists and placement need not parse it.
    kind: Mapped[str]
    priority: Mapped[int]
    devices: Mapped[int]
    min_devices: Mapped[int | None]
    accelerator: Mapped[str]
    needs: Mapped[Json | None]
    """What else it asks of its workers, as fields of the scheduler's `Needs`."""
    disk_bytes: Mapped[int] = mapped_column(default=0)
    """The room that its inputs take on a worker."""
    unfit: Mapped[Json] = mapped_column(default=dict)
    """By their names, the workers that have turned it down, each with its reason."""

    state: Mapped[State]
    reason: Mapped[str | None]
    stop: Mapped[Stop | None]
    attempt: Mapped[int] = mapped_column(default=0)
    failures: Mapped[float] = mapped_column(default=0)
    """Attempts in a row that were lost before they committed a checkpoint. Some count half."""
    platform: Mapped[str | None]
    """The device model and the torch version on which the checkpoints were made."""
    exact: Mapped[bool] = mapped_column(default=True)
    """It has never had to go on from a checkpoint with another platform, which rounds differently."""
    threads: Mapped[int | None]
    workers: Mapped[list[str]] = mapped_column(default=list)
    ranks: Mapped[int] = mapped_column(default=0)
    may_grow_since: Mapped[float | None]
    """Since when there have been idle devices that it could use."""
    bounces: Mapped[int] = mapped_column(default=0)
    """How often in a row it has had to give devices back soon after it got them."""
    progress: Mapped[Json] = mapped_column(default=dict)
    metrics: Mapped[Json] = mapped_column(default=dict)
    best_metrics: Mapped[Json] = mapped_column(default=dict)
    sweep: Mapped[str | None]
    folded: Mapped[bool] = mapped_column(default=False)
    """It is one of a sweep's jobs, and not the first."""
    pause_at: Mapped[Json | None]
    """It pauses once it has reported `metric` at `epoch` or later. Without a metric, any will do."""
    pins: Mapped[Json | None]
    """The versions that its `packages` were resolved to, which every later attempt gets."""
    image_digest: Mapped[str | None]
    """Likewise, what its `image` was found to be."""
    tracker_runs: Mapped[list[Json]] = mapped_column(default=list)
    warnings: Mapped[list[Json]] = mapped_column(default=list)
    """The `kind` and the `message` of each that still holds, so that no list of jobs has to read their events."""
    error: Mapped[Json | None]
    revision: Mapped[int] = mapped_column(default=0)
    """Grows with each change to the job or to its history, so that its followers need watch nothing else."""
    stored_bytes: Mapped[int] = mapped_column(default=0)
    """The size of its listed checkpoints, and of the log lines, metrics, events and artifacts that it reported."""
    turn: Mapped[int | None]
    """Its owner's turn, as it was when the job came to the front of that user's line."""
    idempotency_key: Mapped[str | None]
    request_sha256: Mapped[str | None]
    """Of the document that came with the key. Jobs from before migration 0010 have none."""

    created_at: Mapped[float]
    submitted_at: Mapped[float]
    """Its age in the queue: when a user last submitted or resumed it."""
    queued_at: Mapped[float]
    """When it last began to wait, for any reason. During a back-off this lies ahead."""
    started_at: Mapped[float | None]
    finished_at: Mapped[float | None]

    @property
    def packages(self) -> list[str]:
        return list(self.pins["packages"]) if self.pins else []


class Tag(Base):
    """The index of jobs' `tags`."""

    __tablename__ = "tags"

    job_id: Mapped[str] = _job_key(primary_key=True)
    tag: Mapped[str] = mapped_column(primary_key=True, index=True)


class Sweep(Labelled):
    __tablename__ = "sweeps"
    __table_args__ = (
        Index(None, "owner", "number"),
        Index(None, "project", "number"),
        UniqueConstraint("idempotency_key", "owner"),
        _NEVER_REUSE_NUMBERS,
    )

    id: Mapped[str] = mapped_column(unique=True)
    owner: Mapped[str] = _owner()
    state: Mapped[State] = mapped_column(index=True)
    stop: Mapped[Stop | None]
    reason: Mapped[str | None]
    error: Mapped[Json | None]
    trial_count: Mapped[int] = mapped_column(default=0)
    rung: Mapped[int] = mapped_column(default=0)
    """How many rungs are complete."""
    revision: Mapped[int] = mapped_column(default=0)
    awaited: Mapped[int | None]
    """While so many of its jobs are queued or running, there is nothing to do."""
    best_trial: Mapped[int | None]
    best_job: Mapped[str | None]
    rules: Mapped[int | None]
    """If it began under earlier rules for reading and splitting data, their version."""
    idempotency_key: Mapped[str | None]
    request_sha256: Mapped[str | None]
    created_at: Mapped[float]
    finished_at: Mapped[float | None]


class Trial(Base):
    __tablename__ = "trials"
    __table_args__ = (Index(None, "sweep_id", "state", "number"), Index(None, "sweep_id", "untidy"))

    sweep_id: Mapped[str] = mapped_column(ForeignKey("sweeps.id", ondelete="CASCADE"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    parameters: Mapped[Json]
    jobs: Mapped[list[str]] = mapped_column(default=list)
    owed: Mapped[list[str]] = mapped_column(default=list)
    """Those of its jobs that are still to be resumed."""
    values: Mapped[list[float]] = mapped_column(default=list)
    """One for each rung that it has reached, and one for its end."""
    state: Mapped[TrialState]
    spread: Mapped[float | None]
    error: Mapped[Json | None]
    untidy: Mapped[bool] = mapped_column(default=False)
    """It is out, and its jobs are still to be ended."""


class Attempt(Base):
    __tablename__ = "attempts"

    job_id: Mapped[str] = _job_key(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    workers: Mapped[list[str]]
    ranks: Mapped[int]
    rendezvous: Mapped[Json | None]
    """What rank 0's worker tells the others: where to meet, and which checkpoint to start from."""
    first_step: Mapped[int | None]
    last_step: Mapped[int | None]
    checkpointed: Mapped[bool] = mapped_column(default=False)
    outcome: Mapped[Outcome | None]
    error_kind: Mapped[str | None]
    message: Mapped[str | None]
    placed_at: Mapped[float]
    started_at: Mapped[float | None]
    ended_at: Mapped[float | None]


class WorkerToken(Base):
    """Revoking one deletes its row."""

    __tablename__ = "worker_tokens"

    name: Mapped[str] = mapped_column(primary_key=True)
    sha256: Mapped[str] = mapped_column(unique=True)
    projects: Mapped[list[str] | None] = mapped_column(JSON(none_as_null=True))
    """Its workers run only these projects' jobs or, with None, any job. A project that is deleted leaves the list."""
    created_at: Mapped[float]


class Handout(Base):
    """A token's workers have been given the dataset or the file of code with this hash, and so may ask after it."""

    __tablename__ = "handouts"

    token: Mapped[str] = mapped_column(ForeignKey("worker_tokens.name", ondelete="CASCADE"), primary_key=True)
    sha256: Mapped[str] = mapped_column(primary_key=True)


class Worker(Base):
    """One life of a worker process. Started again, it is another row under the same name."""

    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(index=True)
    identity: Mapped[str] = mapped_column(default="")
    """The same at each start, which a name that was made up is not."""
    token: Mapped[str | None]
    """The name of the token that it joined with. None for a worker that has the servers' addresses."""
    accelerator: Mapped[str]
    devices: Mapped[int]
    platform: Mapped[str]
    device_platforms: Mapped[list[str]] = mapped_column(default=list)
    """Each device's platform, if they are not all alike."""
    threads: Mapped[int]
    labels: Mapped[Json] = mapped_column(default=dict)
    cpus: Mapped[int] = mapped_column(default=0)
    memory: Mapped[int] = mapped_column(default=0)
    gpu_memory: Mapped[list[int]] = mapped_column(default=list)
    disk_bytes: Mapped[int | None]
    runs_own_code: Mapped[bool] = mapped_column(default=True)
    sandbox_fault: Mapped[str | None]
    address: Mapped[str | None]
    runs_images: Mapped[bool] = mapped_column(default=False)
    pool: Mapped[str | None]
    pilot: Mapped[str | None]
    """It is cleared when its pilot is requeued, and so is to have another worker."""
    draining: Mapped[bool] = mapped_column(default=False)
    faulty_devices: Mapped[Json] = mapped_column(default=dict)
    """Why each device that is out of service is so, by its index."""
    retired: Mapped[bool] = mapped_column(default=False)
    lease_seconds: Mapped[float]
    lease_until: Mapped[float]
    seen_at: Mapped[float]
    lost_allocations: Mapped[list[Json]] = mapped_column(default=list)
    """Those that it held when its lease last lapsed, each with its `seen_at` of then."""


class Pool(Base):
    """A process that starts workers, as it last reported. It is changed only under the lock of the `Round`."""

    __tablename__ = "pools"

    name: Mapped[str] = mapped_column(primary_key=True)
    token: Mapped[str]
    info: Mapped[Json]
    """Its `PoolInfo`."""
    replaced: Mapped[list[str]] = mapped_column(default=list)
    """The ids of its last few processes."""
    sample: Mapped[Json | None]
    """The `WorkerInfo` of its latest worker, which the next are taken to be like."""
    pilots: Mapped[list[Json]] = mapped_column(default=list)
    """Each `Pilot`, with the time `since` which it has had its state."""
    wanted: Mapped[int] = mapped_column(default=0)
    """How many workers should be on their way."""
    surplus_since: Mapped[float | None]
    """Since when more have been."""
    fault: Mapped[str | None]
    failing_since: Mapped[float | None]
    seen_at: Mapped[float]


class Drain(Base):
    """A worker that starts with this identity is drained from the start."""

    __tablename__ = "drains"

    identity: Mapped[str] = mapped_column(primary_key=True)


class Allocation(Base):
    """A worker's part of a live attempt. It holds the devices, and it is the worker's right to write."""

    __tablename__ = "shares"

    job_id: Mapped[str] = _job_key(primary_key=True)
    worker_id: Mapped[str] = mapped_column(ForeignKey("workers.id"), primary_key=True, index=True)
    owner: Mapped[str]
    """The job's."""
    attempt: Mapped[int]
    first_rank: Mapped[int]
    devices: Mapped[list[int]]
    claim: Mapped[str | None]
    batches: Mapped[int] = mapped_column(default=0)
    """Batches of records written, so that one sent again after a broken connection is known."""
    visits: Mapped[int] = mapped_column(default=0)
    """How many have been opened. They are numbered from 1."""
    placed_at: Mapped[float]


class Prefetch(Base):
    """A worker's task to get the image of a job that waits. It holds no device, and lasts until the job next moves."""

    __tablename__ = "prefetches"

    job_id: Mapped[str] = _job_key(primary_key=True)
    worker_id: Mapped[str] = mapped_column(ForeignKey("workers.id", ondelete="CASCADE"), primary_key=True, index=True)
    claim: Mapped[str | None]
    batches: Mapped[int] = mapped_column(default=0)
    is_over: Mapped[bool] = mapped_column(default=False)


class Stint(Numbered):
    """A time for which a job held devices of one worker, in one project. It refers to no row, and is never deleted."""

    __tablename__ = "stints"
    __table_args__ = (Index(None, "ended_at", "job_id"),)

    job_id: Mapped[str]
    worker_id: Mapped[str]
    owner: Mapped[str]
    project: Mapped[str | None]
    device: Mapped[str]
    """A model of GPU, or `cpu`."""
    devices: Mapped[int]
    began_at: Mapped[float]
    ended_at: Mapped[float | None]


class Metrics(Base):
    __tablename__ = "metrics"
    __table_args__ = (Index(None, "job_id", "number"), Index(None, "job_id", "attempt", "change"))

    job_id: Mapped[str] = _job_key(primary_key=True)
    step: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    epoch: Mapped[int | None]
    number: Mapped[int]
    """The row's cursor, from 1. Clients rely on it being the epoch where a job has one row for each epoch."""
    attempt: Mapped[int]
    """The attempt that first reported these values."""
    change: Mapped[int]
    """Grows with each row that an attempt writes, so that followers are sent a row again when it gains values."""
    seconds: Mapped[float]
    values: Mapped[Json]


class SystemPoint(Numbered):
    """What was used during the `seconds` up to `time`."""

    __abstract__ = True

    time: Mapped[float]
    seconds: Mapped[float]
    values: Mapped[Json]


class JobPoint(SystemPoint):
    __tablename__ = "job_points"
    __table_args__ = (Index(None, "job_id", "first_rank", "number"), _NEVER_REUSE_NUMBERS)

    job_id: Mapped[str] = _job_key()
    attempt: Mapped[int]
    first_rank: Mapped[int]
    """Its allocation's. Points that share it are one curve, over however many workers the job passes."""
    worker: Mapped[str]


class WorkerPoint(SystemPoint):
    __tablename__ = "worker_points"
    __table_args__ = (Index(None, "worker_id", "number"), _NEVER_REUSE_NUMBERS)

    worker_id: Mapped[str] = mapped_column(ForeignKey("workers.id", ondelete="CASCADE"))


class Event(Numbered):
    __tablename__ = "events"
    __table_args__ = (Index(None, "job_id", "number"), _NEVER_REUSE_NUMBERS)

    job_id: Mapped[str] = _job_key()
    attempt: Mapped[int]
    step: Mapped[int]
    kind: Mapped[str]
    message: Mapped[str]
    time: Mapped[float]


class LogLine(Numbered):
    __tablename__ = "log_lines"
    __table_args__ = (Index(None, "job_id", "number"), _NEVER_REUSE_NUMBERS)

    job_id: Mapped[str] = _job_key()
    attempt: Mapped[int]
    rank: Mapped[int]
    line: Mapped[str]
    time: Mapped[float]


class Checkpoint(Numbered):
    __tablename__ = "checkpoints"
    __table_args__ = (Index(None, "job_id", "step"), _NEVER_REUSE_NUMBERS)

    id: Mapped[str] = mapped_column(unique=True)
    job_id: Mapped[str] = _job_key()
    attempt: Mapped[int]
    epoch: Mapped[int | None]
    step: Mapped[int]
    details: Mapped[Json]
    """What the workload's spec needs in order to tell whether the job can be resumed from here."""
    seconds: Mapped[float]
    """Seconds of training up to this step."""
    improved: Mapped[bool]
    """It was the best so far when it was made. The latest such checkpoint is the best."""
    metrics: Mapped[Json]
    files: Mapped[Json]
    """By name. Each has the `key` of its object, which other checkpoints may share."""
    lineage: Mapped[Json | None]
    """Its `Lineage`. Checkpoints of earlier releases have none."""
    created_at: Mapped[float]

    @property
    def size(self) -> int:
        return sum(file["size"] for file in self.files.values())


class CheckpointShard(Base):
    """One worker's files, at one of the saves of a live attempt."""

    __tablename__ = "checkpoint_parts"

    job_id: Mapped[str] = _job_key(primary_key=True)
    serial: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    node: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    shards: Mapped[int]
    """How many make the checkpoint whole."""
    fields: Mapped[Json]


class CompiledStep(Base):
    """Native code that one of a job's attempts ran, so that the next need not compile it."""

    __tablename__ = "compiled_steps"

    job_id: Mapped[str] = _job_key(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    maker: Mapped[str] = mapped_column(primary_key=True)
    """The hash of the token of the worker that stored it. Empty for a worker that has the servers' addresses."""
    platform: Mapped[str]
    file: Mapped[Json]
    """Its `size`, its `sha256` and its object's `key`."""


class Input(Numbered):
    """A dataset or another job's checkpoint that a job or a sweep reads, or a job that it only comes after."""

    __tablename__ = "inputs"

    job_id: Mapped[str | None] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), index=True)
    sweep_id: Mapped[str | None] = mapped_column(ForeignKey("sweeps.id", ondelete="CASCADE"), index=True)
    owner: Mapped[str] = mapped_column(index=True)
    field: Mapped[str]
    """Where the spec names it."""
    kind: Mapped[InputKind]
    dataset_id: Mapped[str | None] = mapped_column(index=True)
    lasting: Mapped[bool] = mapped_column(default=False)
    """It is needed after the job has ended, as a base model whose weights the job's checkpoints lack."""
    source_job_id: Mapped[str | None] = mapped_column(index=True)
    """The job that the checkpoint is of, or with whose checkpoint the base model came."""
    source_sweep_id: Mapped[str | None] = mapped_column(index=True)
    """The sweep that was named. Its winner becomes the source job."""
    through_job_id: Mapped[str | None]
    """For a base model, the job with whose checkpoint it came. Who may see that job may read it."""
    awaited: Mapped[bool] = mapped_column(default=False, index=True)
    """A queued job or sweep waits for the source to end."""
    checkpoint_id: Mapped[str | None]
    """None until the checkpoint is pinned."""
    path: Mapped[str | None]
    """The file or folder that was asked for. The names of `files` are relative to it."""
    inspection: Mapped[Json | None]
    """As a dataset's, for data and for a model."""
    files: Mapped[Json] = mapped_column(default=dict)
    """Those of the checkpoint that the job needs. They are kept while this row is."""
    size: Mapped[int] = mapped_column(default=0)


class NamedModel(Numbered):
    __tablename__ = "named_models"
    __table_args__ = _NEVER_REUSE_NUMBERS

    name: Mapped[str]
    folded_name: Mapped[str] = mapped_column(unique=True)
    owner: Mapped[str] = _owner()
    project: Mapped[str | None]
    aliases: Mapped[Json] = mapped_column(default=dict)
    """The version that each stands for."""
    last_version: Mapped[int] = mapped_column(default=0)
    created_at: Mapped[float]
    updated_at: Mapped[float]

    def aliases_of(self, version: int) -> list[str]:
        return [alias for alias, each in self.aliases.items() if each == version]


class ModelVersion(Numbered):
    __tablename__ = "model_versions"
    __table_args__ = (UniqueConstraint("model", "version"), _NEVER_REUSE_NUMBERS)

    model: Mapped[int] = mapped_column(BigInteger, ForeignKey("named_models.number", ondelete="CASCADE"))
    version: Mapped[int]
    user: Mapped[str]
    note: Mapped[str | None]
    job_id: Mapped[str] = mapped_column(index=True)
    checkpoint_id: Mapped[str]
    spec: Mapped[Json]
    """To submit again. Its job's own changes if that is resumed."""
    # Copied from the checkpoint, so that a list need not read its files.
    step: Mapped[int]
    size: Mapped[int]
    metrics: Mapped[Json]
    created_at: Mapped[float]


class AliasMove(Numbered):
    __tablename__ = "alias_moves"
    __table_args__ = (Index(None, "model", "number"), _NEVER_REUSE_NUMBERS)

    model: Mapped[int] = mapped_column(BigInteger, ForeignKey("named_models.number", ondelete="CASCADE"))
    alias: Mapped[str]
    version: Mapped[int | None]
    previous: Mapped[int | None]
    user: Mapped[str]
    time: Mapped[float]


class VersionHold(Base):
    """A model's version was made from the job, the checkpoint or the dataset with this id."""

    __tablename__ = "holds"

    version: Mapped[int] = mapped_column(
        BigInteger, ForeignKey("model_versions.number", ondelete="CASCADE"), primary_key=True
    )
    subject: Mapped[str] = mapped_column(primary_key=True, index=True)


class Figure(Base):
    """The data of an artifact. It is small, and as a row it is fenced, ordered and deleted like the metrics."""

    __tablename__ = "figures"

    job_id: Mapped[str] = _job_key(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    step: Mapped[int]
    data: Mapped[Json]
    created_at: Mapped[float]


class Garbage(Base):
    """Objects to be removed. The row is written first, so that no crash can orphan them."""

    __tablename__ = "garbage"

    prefix: Mapped[str] = mapped_column(primary_key=True)
    job_id: Mapped[str | None]
    attempt: Mapped[int | None]
    """Set for an attempt's prefix, which is swept once the attempt is over, and again later."""
    sweeps: Mapped[int]
    due_at: Mapped[float] = mapped_column(index=True)
    retry_at: Mapped[float | None]
    """Set when the object store would not delete it."""


class Transfer(Base):
    """An upload that is arriving, or a checkpoint that is being downloaded. It lapses unless an API renews it."""

    __tablename__ = "transfers"

    id: Mapped[str] = mapped_column(primary_key=True)
    """For a download, the checkpoint's id."""
    owner: Mapped[str] = mapped_column(index=True)
    size: Mapped[int]
    expires_at: Mapped[float]
    job_id: Mapped[str | None] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), index=True)
    checkpoint: Mapped[Json | None]
    """What a download needs of the checkpoint's row, which retention may remove meanwhile."""


class Backup(Base):
    """One that is being taken. Until it lapses, no object is deleted."""

    __tablename__ = "backups"

    name: Mapped[str] = mapped_column(primary_key=True)
    expires_at: Mapped[float]


class Fingerprint(Base):
    """Of something outside the tables that the service depends on: the key for secrets, or the database's place."""

    __tablename__ = "fingerprints"

    name: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str]


class Channel(Base):
    __tablename__ = "channels"

    name: Mapped[str] = mapped_column(primary_key=True)
    ciphertext: Mapped[str]
    """Of its URL."""
    error: Mapped[str | None]
    """Of the last try, if that failed."""
    updated_at: Mapped[float]


class Notification(Numbered):
    """One that has yet to be delivered."""

    __tablename__ = "notifications"
    __table_args__ = _NEVER_REUSE_NUMBERS

    channel: Mapped[str] = mapped_column(index=True)
    subject: Mapped[str]
    """The id of a job or a sweep."""
    state: Mapped[State]
    title: Mapped[str]
    body: Mapped[str]
    created_at: Mapped[float]
    due_at: Mapped[float] = mapped_column(index=True)


class Counter(Base):
    __tablename__ = "tallies"

    name: Mapped[str] = mapped_column(primary_key=True)
    label: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[float]


class Round(Base):
    """A single row. Its lock lets one round of placement run at a time."""

    __tablename__ = "rounds"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    ran_at: Mapped[float]
    served_at: Mapped[float] = mapped_column(default=0)
    """When an API last ran one. While none does, workers that have only a token cannot renew their leases."""
    awaited: Mapped[list[str]] = mapped_column(default=list)
    """The ids of the workers that may not leave for idleness, as a job is about to use them."""
