"""What the API answers."""

from datetime import datetime
from typing import Any, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, computed_field
from pydantic.json_schema import SkipJsonSchema

from paceline.formats.architecture import Architecture
from paceline.formats.checkpoint import StoredFile
from paceline.formats.inspection import Inspection
from paceline.formats.lineage import Lineage
from paceline.spec.decisions import Decisions
from paceline.spec.training.watches import Mode, infer_mode
from paceline.states import ErrorKind, Outcome, State
from paceline_control.store.accounts.quotas import Usage
from paceline_control.store.accounts.users import ADMIN
from paceline_control.store.models import Checkpoint, User
from paceline_control.store.pages import Page
from paceline_control.store.workers import WorkerStatus

Item = TypeVar("Item", bound=BaseModel)
Values = dict[str, float | None]


class View(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    @classmethod
    def of(cls, row: object) -> Self:
        return cls.model_validate(row)

    @classmethod
    def listing(cls, page: Page[Any]) -> "Listing[Self]":
        return Listing(items=[cls.of(row) for row in page.items], next=None if page.next is None else str(page.next))


class Listing(BaseModel, Generic[Item]):
    items: list[Item]
    next: str | None = None


class PreparingView(BaseModel):
    activity: Literal["checking", "downloading", "unpacking", "indexing"]
    field: str = Field(description="Where the spec names the dataset or the image.")
    done_bytes: int
    total_bytes: int


class ProgressView(BaseModel):
    preparing: PreparingView | None = Field(None, description="What a worker does with the data before the first step.")
    epoch: int = 0
    step: int = 0
    total_steps: int | None = None
    samples_per_second: float | None = None
    tokens_per_second: float | None = Field(None, description="For a pretrained model of text. Padding does not count.")
    eta_seconds: float | None = None
    seconds: dict[str, float] | None = Field(
        None, description="Rank 0's time so far, by compute, data, communication, validation and checkpoints."
    )
    peak_memory_bytes: dict[str, int] | None = Field(None, description="Of rank 0: `host` and, on a GPU, `device`.")


class ErrorView(BaseModel):
    kind: ErrorKind
    message: str


class WarningView(BaseModel):
    kind: str
    message: str


class TrackerRunView(BaseModel):
    tracker: Literal["wandb", "mlflow"]
    url: str


class LabelledView(View):
    id: str
    name: str
    owner: str
    project: str | None
    tags: list[str]
    spec: dict[str, Any]

    @classmethod
    def of(cls, row: Any) -> Self:
        view = cls.model_validate(row)
        view.spec = row.spec | row.labels
        return view


class JobView(LabelledView):
    kind: str
    decided: Decisions = Field(description="The values in `spec` that were decided for it, by path, with the reasons.")
    sweep: str | None = Field(description="The id of the sweep that made it.")
    state: State
    reason: str | None
    attempt: int
    workers: list[str]
    ranks: int
    exact: bool = Field(description="False once it has gone on with another platform, so that its bits may differ.")
    progress: ProgressView
    metrics: Values
    best_metrics: Values = Field(description="The values of the best checkpoint's epoch.")
    packages: list[str] = Field(description="The versions that the spec's `packages` were resolved to.")
    tracker_runs: list[TrackerRunView] = Field(description="Its runs in Weights & Biases or MLflow.")
    image_digest: str | None = Field(description="What the spec's `image` was at the first attempt, and is at each.")
    error: ErrorView | None
    warnings: list[WarningView] = Field(description="What its owner should know, even if it succeeds. The latest 20.")
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None

    @computed_field(description="Whether less or more is better, for each metric whose name or `best` tells it.")  # type: ignore[prop-decorator]
    @property
    def modes(self) -> dict[str, Mode]:
        best = self.spec.get("best")
        given = {best["metric"]: best["mode"]} if isinstance(best, dict) else {}
        return {name: mode for name in self.metrics if (mode := given.get(name) or infer_mode(name))}


class MetricsView(View):
    epoch: int | None
    step: int
    seconds: float
    values: Values


class StepView(View):
    step: int
    values: Values


class SystemView(View):
    number: int
    time: datetime
    seconds: float = Field(description="Of the span that ends at `time`. Bytes are its peak, and the rest its mean.")
    worker: str
    attempt: int | None = None
    values: dict[str, float]


class ArtifactView(View):
    name: str
    media_type: str
    step: int
    created_at: datetime


class EventView(View):
    number: int
    time: datetime
    kind: str
    message: str
    attempt: int
    step: int


class LogLineView(View):
    number: int
    time: datetime
    attempt: int
    rank: int
    line: str


class AttemptView(View):
    number: int
    workers: list[str]
    ranks: int
    first_step: int | None
    last_step: int | None
    outcome: Outcome | None
    message: str | None
    placed_at: datetime
    started_at: datetime | None
    ended_at: datetime | None


class CheckpointView(View):
    id: str
    attempt: int
    epoch: int | None
    step: int
    size: int
    best: bool = False
    metrics: Values
    files: dict[str, StoredFile]
    links: dict[str, str] = Field({}, description="Links to its folders, each with its target relative to itself.")
    withheld: list[str] = Field([], description="Files that only the job's owner gets, as they hold a secret.")
    lineage: Lineage | None = Field(description="What it was made from. Null if an earlier release stored it.")
    created_at: datetime

    @classmethod
    def ranked(cls, checkpoint: Checkpoint, best: bool) -> Self:
        view = cls.of(checkpoint)
        view.best = best
        return view


class FileView(BaseModel):
    name: str
    size: int
    sha256: str | None = Field(None, description="Registering reads no file, and so gives a `version` instead.")
    version: str | None = Field(None, description="Its ETag, or its size and time of change.")


class DatasetView(View, Inspection):
    architecture: SkipJsonSchema[Architecture | None] = Field(None, exclude=True)
    id: str
    name: str
    owner: str
    project: str | None
    version: int
    sha256: str
    size: int
    source: str | None
    file_count: int
    files: list[FileView]
    contents: dict[str, Any] | None
    created_at: datetime

    @classmethod
    def of(cls, row: Any) -> Self:
        return cls.model_validate(row).model_copy(update=dict(Inspection(**row.inspection)))


class SecretView(View):
    name: str
    updated_at: datetime


class ProjectView(View):
    name: str
    owner: str
    members: list[str]
    created_at: datetime


class ChannelView(View):
    name: str
    url: str | None = Field(None, description="With the secrets that Apprise knows of masked.")
    error: str | None = Field(None, description="Of the last try, if that failed.")
    waiting: int = Field(0, description="The notifications that have yet to be delivered.")


class ShareView(View):
    job_id: str
    attempt: int
    devices: list[int]


class WorkerView(View):
    id: str
    name: str
    token: str | None = Field(description="The name of the worker token that it joined with, if it did.")
    accelerator: str
    platform: str
    devices: int
    free_devices: int = 0
    threads: int
    labels: dict[str, str]
    cpus: int
    memory: int = Field(description="In bytes. This and `cpus` are its allocation's, and not its host's.")
    gpu_memory: list[int] = Field(description="Each GPU's.")
    runs_images: bool = Field(description="If not, `paceline doctor` on its machine says why.")
    pool: str | None = Field(description="The pool that started it, if one did.")
    pilot: str | None
    draining: bool
    faulty_devices: dict[int, str] = Field(description="Why each device that is out of service is so, by its index.")
    jobs: list[ShareView] = Field([], description="For a lost worker, those that it held.")
    state: Literal["ready", "draining", "lost"] = "ready"
    seen_at: datetime
    last_seen: datetime | None = Field(None, description="The same as `seen_at`.")
    system: dict[str, float] = Field({}, description="In the list of workers, the latest values of its system curves.")

    @classmethod
    def holding(cls, status: WorkerStatus) -> Self:
        """Other users' jobs show only as devices that are not free."""
        view, allocations = cls.of(status.worker), status.allocations
        view.state, view.last_seen = "lost" if status.lost else "draining" if view.draining else "ready", view.seen_at
        view.jobs = [ShareView.of(allocation) for allocation in allocations if allocation.job_id not in status.hidden]
        view.free_devices = view.devices - len(
            set(view.faulty_devices).union(*(allocation.devices for allocation in allocations))
        )
        return view


class WorkerTokenView(View):
    name: str
    projects: list[str] | None = Field(description="Its workers run only these projects' jobs. Null is any job.")
    workers: int = Field(description="How many hold a lease with it now.")
    created_at: datetime


class IssuedWorkerToken(WorkerTokenView):
    token: str = Field(description="Shown only this once.")


class LimitsView(BaseModel):
    """Null is no limit. But without one for `priority`, a user's jobs rank no higher than 0."""

    devices: int | None = None
    queued_jobs: int | None = None
    stored_bytes: int | None = None
    priority: int | None = None


class UserView(View):
    name: str
    admin: bool
    disabled: bool
    limits: LimitsView
    usage: Usage
    created_at: datetime

    @classmethod
    def using(cls, user: User, usage: Usage, **more: str) -> Self:
        row = {name: getattr(user, name) for name in ("name", "disabled", "limits", "created_at")}
        return cls.model_validate(row | {"admin": user.name == ADMIN, "usage": usage} | more)


class TokenView(UserView):
    token: str = Field(description="Shown only this once.")


class TrainerView(View):
    kind: str
    description: str
    parts: list[str]
    json_schema: dict[str, Any] = Field(serialization_alias="schema")
