"""The schema of a training job."""

import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from paceline.errors import ConflictError, unknown
from paceline.spec.data import DataSpec, Seed
from paceline.spec.decisions import Decisions, laid_over
from paceline.spec.environment import is_empty
from paceline.spec.families.sized import SIZED
from paceline.spec.fields import ANY_CASE, Count, Fraction, Name, Positive, Section, auto_or, is_auto, refuse
from paceline.spec.problems import SpecError, validate
from paceline.spec.resources import NO_DEVICE, ResourcesSpec
from paceline.spec.text import MAX_DEPTH
from paceline.spec.trainers import TrainerSpec, trainer_adapter
from paceline.spec.training.memory import Footprint, MemoryUse
from paceline.spec.training.optimizers import FUSED, OptimizerSpec, as_section
from paceline.spec.training.pretrained import BASE, BASE_FIELD, TOKEN, PretrainedSpec
from paceline.spec.training.schedules import CosineSchedule, ScheduleSpec, SurveySpec
from paceline.spec.training.watches import BestSpec, EarlyStoppingSpec, WatchSpec, stand_in
from paceline.spec.workload import (
    CheckpointSpec,
    Epochs,
    JobChanges,
    ResumePoint,
    TimeLimit,
    WarmStartSpec,
    WorkloadSpec,
)

Decay = Annotated[Fraction, Field(gt=0)]
Auto = Literal["auto"]

SHARDED_KINDS = ("supervised", "language_model", "custom")
"""The kinds of trainer that may set `shard_weights`."""
_CONSEQUENCES = {
    "epochs": "; the schedule is spread over the new length",
    "chunk_size": "; dropout and other noise differ from here on",
}


class PartSpec(Section):
    """One part's own settings. What it leaves out comes from the top of the spec."""

    optimizer: OptimizerSpec | None = None
    schedule: ScheduleSpec | None = None
    clip_norm: Positive | None = None
    skip_norm: Positive | None = None
    ema_decay: Decay | None = None


def _off_is_none(value: object) -> object:
    return None if value is False else value


EarlyStopping = Annotated[EarlyStoppingSpec | None, BeforeValidator(_off_is_none)]


class TrainingSpec(Section):
    """What the engine needs to know, whatever is trained."""

    epochs: Epochs = 10.0
    batch_size: Count = 128
    chunk_size: Count | None = None
    seed: Seed = 0
    precision: Annotated[Literal["auto", "fp32", "bf16"], ANY_CASE] = "auto"
    deterministic: bool = Field(True, description="Use only kernels that give the same bits each time.")
    compile: bool | Annotated[Literal["auto"], ANY_CASE] = Field(
        "auto", description="Compile the whole step. `auto` does so for a job that is long enough to gain by it."
    )
    optimizer: OptimizerSpec = Field(default_factory=OptimizerSpec)
    shard_optimizer: bool = Field(False, exclude_if=is_empty, description="Each rank keeps a slice of its state.")
    shard_weights: bool = Field(
        False, exclude_if=is_empty, description="Each rank keeps a slice of the weights, gradients and optimizer state."
    )
    schedule: ScheduleSpec = Field(default_factory=lambda: CosineSchedule(warmup_fraction=0.1))
    survey: SurveySpec | None = None
    clip_norm: Positive | None = Field(None, description="Scale a gradient down to this norm.")
    skip_norm: Positive | None = Field(None, description="Skip an update whose gradient has a larger norm.")
    max_skips: Count = Field(20, description="This many skipped updates in a row fail the job as diverged.")
    ema_decay: Decay | None = None
    parts: dict[str, PartSpec] = Field({})
    best: BestSpec | None = None
    early_stopping: EarlyStopping = None
    validate_every_steps: Count | None = Field(None, description="Score one batch of validation rows so often.")
    resources: ResourcesSpec = Field(default_factory=ResourcesSpec)
    checkpoint: CheckpointSpec = Field(default_factory=CheckpointSpec)
    time_limit_seconds: TimeLimit = None

    @model_validator(mode="after")
    def _one_chunk_a_device(self) -> Self:
        refuse({} if self.resources.devices else NO_DEVICE)
        if not is_auto(self.batch_size):
            self.chunk_size = self.rows_a_chunk
        return self

    @model_validator(mode="after")
    def _can_be_sharded(self) -> Self:
        names = [each.name for each in (self.optimizer, *(part.optimizer for part in self.parts.values())) if each]
        field = "shard_weights" if self.shard_weights else "shard_optimizer"
        if getattr(self, field) and (others := [name for name in names if name not in FUSED]):
            refuse({(field,): f"works with {', '.join(FUSED)}, and not with {others[0]}"})
        if self.shard_weights and self.compile is True:
            refuse({("compile",): "cannot be true with shard_weights, whose steps run eagerly"})
        if self.shard_weights and len(self.parts) > 1:
            refuse({("shard_weights",): f"needs a trainer of one part, and `parts` names {len(self.parts)}"})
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

    def watches(self) -> dict[tuple[str, ...], WatchSpec]:
        """The sections that watch a metric, by their paths."""
        sections = {("best",): self.best, ("early_stopping",): self.early_stopping, ("schedule",): self.schedule}
        schedules = {("parts", name, "schedule"): part.schedule for name, part in self.parts.items()}
        return {path: each for path, each in [*sections.items(), *schedules.items()] if isinstance(each, WatchSpec)}

    def optimizers(self, parts: Iterable[str]) -> dict[str, tuple[OptimizerSpec, list[str]]]:
        """Each optimizer section that is in force, by its path, with the names of the parts that it trains."""
        sections: dict[str, tuple[OptimizerSpec, list[str]]] = {}
        for name in parts:
            own = self.parts.get(name, PartSpec()).optimizer
            path = f"parts.{name}.optimizer" if own else "optimizer"
            sections.setdefault(path, (own or self.optimizer, []))[1].append(name)
        return sections

    def auto_rates(self) -> list[str]:
        """The paths of the optimizer sections whose rate a survey is to find."""
        sections = {"optimizer": (self.optimizer, []), **self.optimizers(self.parts)}
        return [path for path, (each, _) in sections.items() if each.lr == "auto" and not each.awaits_default]

    def with_rate(self, path: str, lr: float) -> Self:
        """A copy in which the optimizer section at `path` has this rate, if its own is `auto`."""
        parts = {
            name: part.replace(optimizer=part.optimizer.fill(lr=lr))
            for name, part in self.parts.items()
            if part.optimizer and path == f"parts.{name}.optimizer"
        }
        return self.replace(parts=self.parts | parts) if parts else self.replace(optimizer=self.optimizer.fill(lr=lr))


class _Subject(Section, defer_build=True):
    # A base of its own, so that these fields come first wherever a spec is shown.
    name: Name | None = None
    trainer: TrainerSpec
    data: DataSpec = Field(default_factory=DataSpec)
    code: Name | None = Field(None, description="An uploaded .py or zip with the modules that the spec names.")
    warm_start: WarmStartSpec | None = None


class JobSpec(WorkloadSpec, TrainingSpec, _Subject):
    """A training job."""

    runner = "paceline_worker.processes:Training"

    # The engine gets numbers for these: each `auto` is decided before it starts.
    epochs: Annotated[Epochs | Auto, auto_or(Epochs)] = 10.0  # type: ignore[assignment]
    batch_size: Annotated[Count | Auto, auto_or(Count)] = Field(  # type: ignore[assignment]
        128, description="Rows in a batch, over all devices."
    )
    chunk_size: Annotated[Count | Auto | None, auto_or(Count | None)] = Field(  # type: ignore[assignment]
        None, description="Rows that a device works on at once. By default batch_size / devices, rounded up."
    )
    ema_decay: Annotated[Decay | Auto | None, auto_or(Decay | None)] = Field(  # type: ignore[assignment]
        None, description="Score and deliver a moving average of the weights."
    )
    best: Annotated[BestSpec | Auto | None, auto_or(BestSpec | None)] = Field(  # type: ignore[assignment]
        None, description="The metric that picks the best checkpoint."
    )
    early_stopping: Annotated[EarlyStopping | Auto, auto_or(EarlyStopping)] = None  # type: ignore[assignment]

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_kind(cls, value: Any) -> Any:
        """Where no data has a say in a default, `auto` gets it at once."""
        try:
            trainer = trainer_adapter().validate_python(value["trainer"])
        except (ValidationError, KeyError, TypeError):  # which the fields will report
            return value
        given = {
            key: each for key, each in value.items() if trainer.follows_data or not (key in SIZED and is_auto(each))
        }
        if given.get("optimizer"):
            given["optimizer"] = as_section(given["optimizer"])
        return trainer.with_defaults(given)

    @model_validator(mode="after")
    def _fits_the_trainer(self) -> Self:
        wrong = self.trainer.misfits(self.data, 0 if self.batch_size == "auto" else self.batch_size, self.parts)
        for name, part in self.parts.items():
            if part.optimizer and part.optimizer.awaits_default:
                wrong["parts", name, "optimizer", "survey"] = "applies only to the job's own optimizer"
        wrong |= self.environment_faults(bool(self.factories()), bool(self.code))
        if self.base_model() and self.secrets:  # the worker uses the token, and no rank gets it
            wrong.pop(("secrets",), None)
            wrong |= {} if self.secrets == [TOKEN] else {("secrets",): f"a pretrained model uses only {TOKEN}"}
        if self.shard_weights and self.kind not in SHARDED_KINDS:
            wrong["shard_weights",] = f"works with the kinds {', '.join(SHARDED_KINDS)}, and not with {self.kind}"
        if self.data.workers and not self.data.dataset:
            wrong["data", "workers"] = "needs data.dataset; other data is decoded once, and needs no workers"
        if self.data.max_tokens and not self.base_model():
            wrong["data", "max_tokens"] = f"needs {BASE_FIELD}"
        if self.data.pack and self.kind != "language_model":
            wrong["data", "pack"] = "is for the kind `language_model`"
        if self.data.text and not self.trainer.reads_text:
            wrong["data", "text"] = "needs a supervised trainer with the `tabular` network, or a pretrained one"
        if self.code and not self.factories():
            wrong["code",] = "is not used; name something from it as a network, a dataset or the trainer"
        if names := self.trainer.part_names:
            wrong |= {("parts", part): unknown("part", part, names) for part in self.parts if part not in names}
        if not self.trainer.loss_guides_rate:
            why = f"{self.trainer.misleading_loss} is no guide to a rate, so there is no survey; give a number"
            wrong |= {(*path.split("."), "lr"): why for path in self.auto_rates()}
            wrong |= {("survey",): why} if self.survey else {}
        validated = self.trainer.is_validated(self.data)
        wrong |= self.unknown_metrics(validated)
        if self.validate_every_steps and not validated:
            wrong["validate_every_steps",] = "needs validation data"
        if self.trainer.needs_train(self.data) and not self.data.train:
            wrong["data", "train"] = "is required"
        if self.data.stream is True and (obstacle := self.why_not_streamed()):
            wrong["data", "stream"] = f"cannot be true, as {obstacle}"
        refuse(wrong)
        return self

    def why_not_streamed(self) -> str | None:
        if self.trainer.reads in ("transitions", "instances"):
            return f"{self.kind} draws from all its {self.trainer.reads} at once"
        if self.data.rules:
            return "data.rules asks for a release that did not stream"
        return None if self.data.train or self.data.dataset else "there is no data.train"

    def unknown_metrics(self, validated: bool) -> dict[tuple[str, ...], str]:
        """What is wrong with each field that names a metric, as far as the trainer's kind and task tell."""
        if not self.trainer.metric_names():
            return {}
        reported = self.trainer.metric_names(validated)
        names = list(dict.fromkeys([*self.trainer.metric_names(), *reported]))
        wrong: dict[tuple[str, ...], str] = {}
        for path, watch in self.watches().items():
            if watch.metric and watch.metric not in names:
                wrong[*path, "metric"] = unknown("metric", watch.metric, names)
            elif watch.metric and not validated and watch is not self.best and stand_in(watch.metric) not in reported:
                wrong[*path, "metric"] = f'"{watch.metric}" needs validation data'
        return wrong

    def factories(self) -> list[str]:
        return [*self.trainer.factories(), *(["data.dataset"] if self.data.dataset else [])]

    @property
    def decided_batch_size(self) -> int:
        assert self.batch_size != "auto"
        return self.batch_size

    def given_decisions(self, decided: Decisions) -> Self:
        if any(path.count(".") > MAX_DEPTH for path in decided):
            return super().given_decisions(decided)
        after = validate(type(self), laid_over(self.model_dump(mode="json"), decided))
        accelerators = (self.resources.accelerator, after.resources.accelerator)
        if after._grants() != self._grants() or accelerators[0] not in ("auto", accelerators[1]):
            return super().given_decisions(decided)
        return after

    def _grants(self) -> list[object]:
        """What was checked when the job was submitted."""
        shared = self.model_dump(
            include={*WorkloadSpec.model_fields, "warm_start"}, exclude={"resources": {"accelerator"}}
        )
        repository = (base := self.base_model()) and base.repository
        return [shared, self.kind, self.uploads(), self.parents(), self.factories(), repository]

    @property
    def reads_own_data(self) -> bool:
        return bool(self.data.dataset)

    def uploads(self) -> dict[str, str]:
        base = {BASE: network.pretrained} if (network := self.base_model()) and network.is_uploaded else {}
        return self.data.datasets() | ({"code": self.code} if self.code else {}) | base

    def field_of(self, role: str) -> str:
        return {"code": "code", BASE: BASE_FIELD}.get(role, f"data.{role}")

    @property
    def kind(self) -> str:
        return self.trainer.kind

    def starts_from(self) -> WarmStartSpec | None:
        return self.warm_start

    def base_model(self) -> PretrainedSpec | None:
        return self.trainer.pretrained

    def memory_advice(self, footprint: Footprint | None = None) -> str:
        if self.batch_size == "auto" or self.chunk_size == "auto":  # no model has been built yet
            return super().memory_advice()
        return self.memory_use().advice(footprint)

    def memory_use(self) -> MemoryUse:
        parts: list[JobSpec | PartSpec] = [self, *self.parts.values()]
        optimizers = [part.optimizer for part in parts if part.optimizer]
        is_fused = all(each.name in FUSED for each in optimizers)
        return MemoryUse(
            batch_size=0 if self.batch_size == "auto" else self.batch_size,
            chunk_size=0 if self.chunk_size == "auto" else self.chunk_size or 0,
            devices=self.resources.devices,
            kind=self.kind,
            precision=self.precision,
            max_tokens=self.data.max_tokens or 0,
            moments=max(each.moments for each in optimizers),
            is_fused=is_fused,
            could_shard_weights=is_fused and self.kind in SHARDED_KINDS and len(self.parts) < 2,
            shard_optimizer=self.shard_optimizer,
            shard_weights=self.shard_weights,
            has_ema=any(part.ema_decay not in (None, "auto") for part in parts),
            has_frozen_groups=any(group.frozen for each in optimizers for group in each.groups),
            network=self.base_model(),
        )

    def resumed(self, changes: JobChanges, latest: ResumePoint | None, succeeded: bool) -> tuple[Self, list[str]]:
        if succeeded and self.survey and self.survey.only:
            raise ConflictError("the job is a survey, and is done; to train, submit its spec without `survey.only`")
        if changes.code and not self.code:
            raise SpecError({"code": "does not apply, as the job has none"})
        after, notes = self._changed(changes.replace(git=None))
        if "devices" in notes and after.batch_size != "auto" and after.chunk_size != "auto":
            devices, chunks = after.resources.devices, math.ceil(after.batch_size / after.rows_a_chunk)
            if chunks < devices:  # smaller chunks would draw other noise, and give another model
                remedy = f"to use them all, resume with a chunk_size of {math.ceil(after.batch_size / devices)}"
                notes["devices"] += f"; only {chunks} of them will have a chunk of each batch, so {remedy}"
        if latest and after.epochs != "auto":
            after._check_steps_left(latest, succeeded, same_epochs="epochs" not in notes)
        after._check_time_left(latest)
        return after, [note + _CONSEQUENCES.get(field, "") for field, note in notes.items()]

    def _check_steps_left(self, latest: ResumePoint, succeeded: bool, same_epochs: bool) -> None:
        steps_per_epoch = latest.details["steps_per_epoch"]
        done, finished = f"{latest.step / steps_per_epoch:.4g}", self.total_steps(steps_per_epoch) <= latest.step
        if finished and not same_epochs:
            raise SpecError({"epochs": f"must be more than the {done} that are done"})
        if succeeded and finished:
            raise ConflictError(f"the job has done all of its {done} epochs; resume it with more `epochs`")
        if succeeded and same_epochs:
            raise ConflictError(f"the job stopped early, after {done} epochs; to go on, resume it with other `epochs`")
