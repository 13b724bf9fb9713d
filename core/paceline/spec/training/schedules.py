"""The options of each kind of learning-rate schedule."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from paceline.errors import unknown
from paceline.spec.fields import (
    ANY_CASE,
    NOT_BOOLEAN,
    Count,
    Fraction,
    NonNegative,
    Positive,
    Section,
    Share,
    check_arguments,
    listed,
    refuse,
    tagged,
)
from paceline.spec.training.watches import WatchSpec

Whole = Annotated[int, Field(ge=0, le=2**31 - 1), NOT_BOOLEAN]
Floor = Annotated[Share, Field(description="The lowest rate, as a share of the peak.")]
Factor = Annotated[Fraction, Field(gt=0, description="Each drop multiplies the rate by this.")]


class _Schedule(Section):
    kind: str
    warmup_steps: Whole = 0
    warmup_fraction: Fraction = Field(0.0, description="Warm-up as a share of all the steps.")
    warmup_epochs: NonNegative = 0.0

    @model_validator(mode="after")
    def _one_warmup(self) -> Self:
        given = [name for name in ("warmup_steps", "warmup_fraction", "warmup_epochs") if getattr(self, name)]
        refuse({(name,): f"give this or {given[0]}, not both" for name in given[1:]})
        return self


class Cyclic(_Schedule):
    cycles: Annotated[Count, Field(le=100)] = Field(1, description="How many times the schedule runs.")
    cycle_multiplier: Annotated[Positive, Field(le=100)] = Field(2.0, description="Each cycle is so much longer.")


class ConstantSchedule(Cyclic):
    kind: Literal["constant"] = "constant"


class CosineSchedule(Cyclic):
    kind: Literal["cosine"] = "cosine"
    floor: Floor = 0.02


class LinearSchedule(Cyclic):
    kind: Literal["linear"] = "linear"
    floor: Floor = 0.0


class ExponentialSchedule(Cyclic):
    kind: Literal["exponential"] = "exponential"
    floor: Annotated[Floor, Field(gt=0)] = 0.02


class TriangleSchedule(Cyclic):
    kind: Literal["triangle"] = "triangle"
    floor: Floor = 0.02
    peak_fraction: Annotated[Fraction, Field(gt=0)] = Field(
        0.5, description="The share of a cycle that is spent rising."
    )


class StepSchedule(Cyclic):
    """With neither `every_epochs` nor `at_epochs`, the rate drops after one third and after two."""

    kind: Literal["step"] = "step"
    factor: Factor = 0.1
    every_epochs: Annotated[Positive, Field(ge=1e-6)] | None = None
    at_epochs: Annotated[list[Positive], BeforeValidator(listed), Field(max_length=100)] = Field([])

    @model_validator(mode="after")
    def _one_rule(self) -> Self:
        if self.every_epochs and self.at_epochs:
            refuse({("at_epochs",): "give this or every_epochs, not both"})
        return self


class PlateauSchedule(WatchSpec, _Schedule):
    kind: Literal["plateau"] = "plateau"
    factor: Factor = 0.1
    patience: Whole = Field(2, description="Epochs with no improvement that pass without a drop.")
    threshold: Fraction = Field(1e-4, description="An improvement is a change of more than this share of the best.")
    drops: Count = Field(3, description="The most that there will be.")
    stop: bool = Field(False, description="End the job when the metric stalls again after the last drop.")


TORCH_SCHEDULES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "ConstantLR": ({}, {"factor": Share, "total_iters": Whole}),
    "CosineAnnealingLR": ({"T_max": Count}, {"eta_min": NonNegative}),
    "CosineAnnealingWarmRestarts": ({"T_0": Count}, {"T_mult": Count, "eta_min": NonNegative}),
    "CyclicLR": (
        {"base_lr": NonNegative, "max_lr": Positive},
        {"step_size_up": Count, "step_size_down": Count, "gamma": Positive, "cycle_momentum": bool}
        | {
            "mode": Literal["triangular", "triangular2", "exp_range"],
            "base_momentum": Share,
            "max_momentum": Share,
        },
    ),
    "ExponentialLR": ({"gamma": Positive}, {}),
    "LinearLR": ({}, {"start_factor": Share, "end_factor": Share, "total_iters": Count}),
    "MultiStepLR": ({"milestones": list[Whole]}, {"gamma": Positive}),
    "OneCycleLR": (
        {"max_lr": Positive, "total_steps": Count},
        {"pct_start": Share, "anneal_strategy": Literal["cos", "linear"], "three_phase": bool}
        | {"div_factor": Positive, "final_div_factor": Positive}
        | {"cycle_momentum": bool, "base_momentum": Share, "max_momentum": Share},
    ),
    "PolynomialLR": ({}, {"total_iters": Count, "power": Positive}),
    "StepLR": ({"step_size": Count}, {"gamma": Positive}),
}
"""The classes of torch.optim.lr_scheduler that need no function, with their required and their other arguments."""


class TorchSchedule(Cyclic):
    kind: Literal["torch"] = "torch"
    name: str = Field(description="A class of torch.optim.lr_scheduler. It is stepped once an epoch.")
    args: dict[str, Any] = Field({}, description="Its arguments, by torch's names.")

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        if name.lower() == "reducelronplateau":
            raise ValueError("for ReduceLROnPlateau, use kind: plateau")
        name = {known.lower(): known for known in TORCH_SCHEDULES}.get(name.lower(), name)
        if name not in TORCH_SCHEDULES:
            raise ValueError(unknown("scheduler", name, TORCH_SCHEDULES))
        return name

    @model_validator(mode="after")
    def _check_arguments(self) -> Self:
        required, optional = TORCH_SCHEDULES[self.name]
        missing = {("args", name): f"is required by {self.name}" for name in required if name not in self.args}
        refuse(check_arguments(self.name, self.args, required | optional) | missing)
        return self


ScheduleSpec = Annotated[
    ConstantSchedule
    | CosineSchedule
    | LinearSchedule
    | ExponentialSchedule
    | TriangleSchedule
    | StepSchedule
    | PlateauSchedule
    | TorchSchedule,
    Field(discriminator="kind"),
    tagged("kind", default="cosine"),
]


class SurveySpec(Section):
    """The learning-rate survey that `lr: auto` runs."""

    only: bool = Field(False, description="End the job after the survey, with no training.")
    min_lr: Positive = 1e-6
    max_lr: Positive = 10.0
    steps: Annotated[Count, Field(ge=20, le=1000)] = 300
    spacing: Annotated[Literal["exponential", "linear"], ANY_CASE] = "exponential"

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if self.max_lr <= self.min_lr:
            refuse({("max_lr",): f"must be above min_lr, which is {self.min_lr:g}"})
        return self
