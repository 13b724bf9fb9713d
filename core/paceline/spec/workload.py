"""What every job's spec has, whatever the job runs. The store and the worker need to know no more than this."""

from collections.abc import Mapping
from functools import reduce
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import BeforeValidator, Field

from paceline.errors import ConflictError
from paceline.spec.decisions import Decisions
from paceline.spec.environment import EnvironmentSpec, is_empty
from paceline.spec.fields import NOT_BOOLEAN, Count, Name, Positive, Section, listed
from paceline.spec.labels import LabelsSpec
from paceline.spec.parents import BEST, OutputSpec, Parent, ParentSection, Use
from paceline.spec.problems import SpecError, validate
from paceline.spec.resources import Devices, Processes, ResourcesSpec, Size, shown_bytes
from paceline.spec.training.memory import Footprint
from paceline.spec.training.pretrained import BASE_FIELD, PretrainedSpec

Epochs = Annotated[float, Field(gt=0, le=1_000_000, allow_inf_nan=False), NOT_BOOLEAN]
TimeLimit = Annotated[Positive | None, Field(description="Seconds of training, over all attempts.")]
MAX_AFTER = 1000


class CheckpointSpec(Section):
    every_seconds: Positive | None = 300.0
    every_epochs: Count | None = None
    every_steps: Count | None = None
    keep_last: Count = Field(3, description="The best checkpoint is kept as well.")


class WarmStartSpec(ParentSection):
    shorthand = "job"
    field: ClassVar[Use] = "warm_start"
    """Where it stands in a spec."""
    is_input: ClassVar[bool] = False
    """Whether every attempt needs the checkpoint, with all of its files."""

    job: Name = Field(description="The id of the job whose weights this one begins with.")
    checkpoint: Name = Field(BEST, description="`best`, `latest` or a checkpoint's id.")


class GitSpec(Section):
    commit: Name
    branch: Name | None = None
    dirty: bool = Field(False, description="Whether the folder had changes that were not committed.")


class JobChanges(Section):
    """What may change when a job is resumed."""

    devices: Devices | None = None
    min_devices: Devices | None = None
    memory: Size | None = None
    disk: Size | None = None
    processes: Processes | None = None
    epochs: Epochs | None = None
    chunk_size: Count | None = None
    time_limit_seconds: Positive | None = None
    code: Name | None = Field(None, description="A dataset with mended code.")
    git: GitSpec | None = Field(None, description="For a script, where that code came from.")


class ResumePoint(NamedTuple):
    """A job's latest checkpoint. `details` is whatever its workload reported with it."""

    step: int
    seconds: float
    details: Mapping[str, Any]


class SourceJob(NamedTuple):
    """The job whose checkpoint another one starts from."""

    spec: "WorkloadSpec"
    packages: list[str]
    is_own: bool
    """Whether both have the same owner."""


class WorkloadSpec(LabelsSpec, EnvironmentSpec):
    runner: ClassVar[str]
    """The worker's `Workload` that runs such a job, as module:name."""
    unpacks_uploads: ClassVar[bool] = False
    """Whether the worker gives it each of `uploads` as a folder."""

    name: Name | None = None
    resources: ResourcesSpec = Field(default_factory=ResourcesSpec)
    checkpoint: CheckpointSpec = Field(default_factory=CheckpointSpec)
    time_limit_seconds: TimeLimit = None
    priority: Annotated[int, Field(ge=-1_000_000, le=1_000_000), NOT_BOOLEAN] = 0
    after: Annotated[list[Name], BeforeValidator(listed)] = Field(
        [], max_length=MAX_AFTER, exclude_if=is_empty, description="The ids of jobs that must have succeeded first."
    )

    @property
    def kind(self) -> str:
        """What lists of jobs show and filter by."""
        raise NotImplementedError

    @property
    def default_name(self) -> str:
        return self.kind

    @property
    def stop_seconds(self) -> float:
        """How long the workload may take to stop, beyond the worker's own grace."""
        return 0.0

    @property
    def reads_own_data(self) -> bool:
        """Whether its datasets may be in any form, as the user's code reads them."""
        return self.unpacks_uploads or bool(self.factories())

    def uploads(self) -> dict[str, str]:
        """The datasets that the worker fetches for the job, by their roles. Some may be other jobs' outputs."""
        return {}

    def named_datasets(self) -> dict[str, str]:
        """Those of its `uploads` that are no job's output."""
        parents = self.parents()
        return {role: name for role, name in self.uploads().items() if self.field_of(role) not in parents}

    def parents(self) -> dict[str, Parent]:
        """The jobs that it names, by the fields that do so."""
        found = {f"after.{number}": Parent(job, use="after") for number, job in enumerate(self.after)}
        if start := self.starts_from():
            found[start.field] = Parent(start.job, start.checkpoint, start.field)
        sections = {field: self._at(field) for field in map(self.field_of, self.uploads())}
        found |= {field: each.parent for field, each in sections.items() if isinstance(each, OutputSpec)}
        if (network := self.base_model()) and network.parent:
            found[BASE_FIELD] = network.parent
        return found

    def set_parent(self, field: str, parent: Parent) -> None:
        """For one of `parents`, once its job or its checkpoint is known by its id."""
        if parent.use == "after":
            self.after[int(field.partition(".")[2])] = parent.job
        elif field == BASE_FIELD and (network := self.base_model()):
            network.pretrained = parent.job if parent.checkpoint == BEST else f"{parent.job}@{parent.checkpoint}"
        else:
            section = self._at(field)
            section.job, section.checkpoint = parent.job, parent.checkpoint

    def _at(self, field: str) -> Any:
        keys = field.split(".")
        return reduce(lambda node, key: node[key] if isinstance(node, dict) else getattr(node, key), keys, self)

    def why_not_streamed(self) -> str | None:
        """What keeps it from streaming its data, whatever the data's format."""
        return f"a {self.kind} job reads its files itself"

    def field_of(self, role: str) -> str:
        """The dotted path of the field that names one of `uploads`."""
        return role

    def set_upload(self, role: str, dataset: str) -> None:
        *sections, field = self.field_of(role).split(".")
        section = reduce(getattr, sections, self)
        section.update({field: dataset}) if isinstance(section, dict) else setattr(section, field, dataset)

    def factories(self) -> list[str]:
        """The paths of the fields that name the user's own code."""
        return []

    def needed_secrets(self) -> set[str]:
        """Its `secrets`, and those that only its worker uses."""
        return set(self.secrets)

    def starts_from(self) -> WarmStartSpec | None:
        """The section that names another job's checkpoint, which the worker fetches for the first attempt."""
        return None

    def base_model(self) -> PretrainedSpec | None:
        """The section that names a pretrained model, which the worker fetches as the dataset of the role `base`."""
        return None

    def given_source(self, source: SourceJob) -> Self:
        """The spec with what it takes over from the job that it `starts_from`. Raises SpecError if that won't do."""
        return self

    def given_decisions(self, decided: Decisions) -> Self:
        """The spec with what its ranks have decided. Own code can send anything, so this may raise SpecError."""
        raise SpecError({"": "a job cannot change its own data, secrets or resources"})

    def memory_advice(self, footprint: Footprint | None = None) -> str:
        """What to try when the job runs out of memory."""
        return "give the worker more memory"

    def resumed(self, changes: JobChanges, latest: ResumePoint | None, succeeded: bool) -> tuple[Self, list[str]]:
        """The spec with the changes made, and a sentence on each. Raises if the job would have nothing left to do."""
        if succeeded:
            raise ConflictError("the job is done; submit its spec again to repeat it")
        after, notes = self._changed(changes)
        after._check_time_left(latest)
        return after, list(notes.values())

    def _changed(self, changes: JobChanges) -> tuple[Self, dict[str, str]]:
        after, notes = self.model_copy(deep=True), {}
        for field, value in changes.model_dump(exclude_none=True).items():
            section = after.resources if field in ResourcesSpec.model_fields else after
            if field not in type(section).model_fields:
                raise SpecError({field: f"does not apply to a {self.kind} job"})
            if (old := getattr(section, field)) != value:
                setattr(section, field, value)
                notes[field] = f"{field} is {_shown(field, value)}, where it was {_shown(field, old)}"
        if after.resources.fewest > after.resources.devices and not changes.min_devices:
            after.resources.min_devices = after.resources.devices
        if changes.min_devices:
            validate(type(self), after.model_dump())
        return after, notes

    def _check_time_left(self, latest: ResumePoint | None) -> None:
        if latest and self.time_limit_seconds and self.time_limit_seconds <= latest.seconds:
            advice = "resume it with a larger `time_limit_seconds`"
            raise ConflictError(f"the job has trained for {latest.seconds:.1f} s; {advice}")


def _shown(field: str, value: object) -> str:
    if isinstance(value, int) and field in ("memory", "disk"):
        return shown_bytes(value)
    return "unset" if value is None else f"{value:g}" if isinstance(value, int | float) else str(value)
