"""The schema of a job."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from paceline.spec.code import FactorySpec
from paceline.spec.data import DataSpec
from paceline.spec.fields import ANY_CASE, NOT_BOOLEAN, Count, Fraction, Name, Positive, Section, refuse, unknown
from paceline.spec.optimizers import OptimizerSpec
from paceline.spec.trainers import CustomSpec, TrainerSpec

Epochs = Annotated[float, Field(gt=0, le=1_000_000, allow_inf_nan=False), NOT_BOOLEAN]
Devices = Annotated[int, Field(ge=1, le=4096), NOT_BOOLEAN]

HIGHER_IS_BETTER = ("accuracy", "r2")


class ScheduleSpec(Section):
    shorthand = "kind"

    kind: Annotated[Literal["constant", "cosine"], ANY_CASE] = "cosine"
    warmup_steps: Annotated[int, Field(ge=0, le=2**31 - 1), NOT_BOOLEAN] = 0
    warmup_fraction: Fraction = Field(0.0, description="Warm-up as a share of all the steps.")

    @model_validator(mode="after")
    def _one_warmup(self) -> Self:
        if self.warmup_steps and self.warmup_fraction:
            refuse({("warmup_fraction",): "give this or warmup_steps, not both"})
        return self


class PartSpec(Section):
    """One part's own settings. What it leaves out comes from the top of the spec."""

    optimizer: OptimizerSpec | None = None
    schedule: ScheduleSpec | None = None
    clip_norm: Positive | None = None
    skip_norm: Positive | None = None


class ResourcesSpec(Section):
    devices: Devices = 1
    accelerator: Annotated[Literal["auto", "cpu", "cuda"], ANY_CASE] = "auto"


class CheckpointSpec(Section):
    every_seconds: Positive | None = 300.0
    every_epochs: Count | None = None
    every_steps: Count | None = None
    keep_last: Count = Field(3, description="The best checkpoint is kept as well.")


class BestSpec(Section):
    shorthand = "metric"

    metric: Name
    mode: Annotated[Literal["min", "max"], ANY_CASE] | None = Field(
        None, description="By default max for accuracy and r2, else min."
    )

    @model_validator(mode="after")
    def _mode_from_metric(self) -> Self:
        self.mode = self.mode or ("max" if self.metric.endswith(HIGHER_IS_BETTER) else "min")
        return self


class TrainingSpec(Section):
    """What the engine needs to know, whatever is trained."""

    epochs: Epochs = 10.0
    batch_size: Count = Field(128, description="Rows in a batch, over all devices.")
    chunk_size: Count | None = Field(
        None, description="Rows that a device works on at once. By default batch_size / devices, rounded up."
    )
    seed: Annotated[int, Field(ge=0, le=2**63 - 1), NOT_BOOLEAN] = 0
    precision: Annotated[Literal["auto", "fp32", "bf16"], ANY_CASE] = "auto"
    deterministic: bool = Field(True, description="Use only kernels that give the same bits each time.")
    optimizer: OptimizerSpec = Field(default_factory=OptimizerSpec)
    schedule: ScheduleSpec = Field(default_factory=lambda: ScheduleSpec(warmup_fraction=0.1))
    clip_norm: Positive | None = Field(None, description="Scale a gradient down to this norm.")
    skip_norm: Positive | None = Field(None, description="Skip an update whose gradient has a larger norm.")
    parts: dict[str, PartSpec] = Field({})
    best: BestSpec | None = Field(None, description="The metric that picks the best checkpoint.")
    resources: ResourcesSpec = Field(default_factory=ResourcesSpec)
    checkpoint: CheckpointSpec = Field(default_factory=CheckpointSpec)
    time_limit_seconds: Positive | None = Field(None, description="Seconds of training, over all attempts.")

    @model_validator(mode="after")
    def _one_chunk_a_device(self) -> Self:
        self.chunk_size = self.rows_a_chunk
        return self

    @property
    def rows_a_chunk(self) -> int:
        return self.chunk_size or math.ceil(self.batch_size / self.resources.devices)

    def total_steps(self, steps_per_epoch: int) -> int:
        # Rounding first keeps 1.1 epochs of 100 steps at 110.
        return max(1, math.ceil(round(self.epochs * steps_per_epoch, 6)))

    def part(self, name: str) -> PartSpec:
        """The settings in force for a part."""
        own = self.parts.get(name, PartSpec())
        return PartSpec(**{field: value or getattr(self, field) for field, value in own})


class _Subject(Section):
    # A base of its own, so that these fields come first wherever a spec is shown.
    name: Name | None = None
    trainer: TrainerSpec
    data: DataSpec = Field(default_factory=DataSpec)
    code: Name | None = Field(None, description="An uploaded .py or zip with the modules that the spec names.")


class JobSpec(TrainingSpec, _Subject):
    """A training job."""

    priority: Annotated[int, Field(ge=-1_000_000, le=1_000_000), NOT_BOOLEAN] = 0

    @model_validator(mode="after")
    def _fits_the_trainer(self) -> Self:
        wrong: dict[tuple[str, ...], str] = {}
        if self.code and not self.factories():
            wrong["code",] = "is not used; name something from it in trainer.network, data.dataset or trainer"
        if not isinstance(self.trainer, CustomSpec):  # whose parts and metrics are known only once it is built
            names, metrics = self.trainer.part_names, self.trainer.metric_names()
            wrong |= {("parts", part): unknown("part", part, names) for part in self.parts if part not in names}
            if self.best and self.best.metric not in metrics:
                wrong["best", "metric"] = unknown("metric", self.best.metric, metrics)
        optional = self.data.dataset or (isinstance(self.trainer, CustomSpec) and not self.data.validation)
        if not (self.data.train or optional):
            wrong["data", "train"] = "is required"
        refuse(wrong)
        return self

    def factories(self) -> list[str]:
        """The paths of the fields that name the user's own code."""
        network = getattr(self.trainer, "network", None)
        fields = {"trainer": self.trainer, "trainer.network": network, "data.dataset": self.data.dataset}
        return [path for path, section in fields.items() if isinstance(section, FactorySpec)]

    def uploads(self) -> dict[str, str]:
        """Its datasets and its code, by the name of the field that names each."""
        return self.data.datasets() | ({"code": self.code} if self.code else {})


class JobChanges(Section):
    """What may change when a job is resumed."""

    devices: Devices | None = None
    epochs: Epochs | None = None
    chunk_size: Count | None = None
    time_limit_seconds: Positive | None = None
