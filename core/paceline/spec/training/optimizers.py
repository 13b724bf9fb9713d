"""torch.optim's optimizers and their arguments, so that a wrong one is refused without importing torch."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from paceline.errors import unknown
from paceline.spec.fields import (
    NOT_BOOLEAN,
    Fraction,
    Name,
    NonNegative,
    Positive,
    Section,
    auto_or,
    check_arguments,
    is_auto,
    listed,
    optional,
    refuse,
)


class Optimizer(NamedTuple):
    default_lr: float
    arguments: dict[str, Any]


_Number = Annotated[float, Field(allow_inf_nan=False), NOT_BOOLEAN]
_DECAY: dict[str, Any] = {"weight_decay": NonNegative}
_ADAPTIVE: dict[str, Any] = {**_DECAY, "eps": NonNegative}
_ADAM: dict[str, Any] = {**_ADAPTIVE, "betas": tuple[Fraction, Fraction]}
_DECOUPLED: dict[str, Any] = {**_ADAM, "decoupled_weight_decay": bool}

OPTIMIZERS = {
    "ASGD": Optimizer(0.05, {**_DECAY, "lambd": NonNegative, "alpha": NonNegative, "t0": NonNegative}),
    "Adadelta": Optimizer(1.0, {**_ADAPTIVE, "rho": Fraction}),
    "Adafactor": Optimizer(
        0.01, {**_DECAY, "beta2_decay": _Number, "eps": tuple[NonNegative | None, NonNegative], "d": Positive}
    ),
    "Adagrad": Optimizer(0.01, {**_ADAPTIVE, "lr_decay": NonNegative, "initial_accumulator_value": NonNegative}),
    "Adam": Optimizer(0.002, {**_DECOUPLED, "amsgrad": bool}),
    "AdamW": Optimizer(0.002, {**_ADAM, "amsgrad": bool}),
    "Adamax": Optimizer(0.002, _ADAM),
    "NAdam": Optimizer(0.002, {**_DECOUPLED, "momentum_decay": NonNegative}),
    "RAdam": Optimizer(0.002, _DECOUPLED),
    "RMSprop": Optimizer(0.001, {**_ADAPTIVE, "alpha": Fraction, "momentum": NonNegative, "centered": bool}),
    "Rprop": Optimizer(0.01, {"etas": tuple[Positive, Positive], "step_sizes": tuple[Positive, Positive]}),
    "SGD": Optimizer(0.05, {**_DECAY, "momentum": NonNegative, "dampening": NonNegative, "nesterov": bool}),
}

FUSED = ("Adam", "AdamW", "SGD")
"""Each has one kernel, which gives a slice of the weights the same bits as the whole."""
UNSUITABLE = {
    "LBFGS": "it evaluates the loss several times in one update",
    "Muon": "it takes only matrices, and the networks also have biases",
    "SparseAdam": "it needs sparse gradients",
}


Rate = Annotated[Positive | Literal["auto"], auto_or(Positive)]


class GroupSpec(Section):
    """Settings for some of a part's parameters. Each belongs to the first group that matches it."""

    shorthand = "match"

    match: Name = Field(description="A module's or a parameter's name, in which * stands for anything.")
    lr: Positive | None = Field(None, description="Its own peak rate.")
    lr_scale: Positive | None = Field(None, description="Its peak rate, as a multiple of the optimizer's.")
    weight_decay: NonNegative | None = None
    frozen: bool = False

    @model_validator(mode="after")
    def _no_contradiction(self) -> Self:
        if self.lr and self.lr_scale:
            refuse({("lr_scale",): "give this or lr, not both"})
        if self.frozen and (self.lr or self.lr_scale or self.weight_decay):
            refuse({("frozen",): "a frozen group takes no rate and no weight decay"})
        return self


class OptimizerSpec(Section):
    shorthand = "name"

    name: str = Field("AdamW", description="A class of torch.optim.", examples=["AdamW", "SGD"])
    lr: Rate | None = Field(None, description="The peak learning rate, or `auto`. The default suits the optimizer.")
    survey: bool | None = optional("False makes `lr: auto` the default that suits the data, with no survey.")
    args: dict[str, Any] = Field({}, description="The optimizer's other arguments, by torch's names.")
    groups: Annotated[list[GroupSpec], BeforeValidator(listed), Field(max_length=200)] = Field([])

    @property
    def peak(self) -> float:
        """Until a survey has replaced `auto`, the default stands in."""
        return self.lr if isinstance(self.lr, float) else OPTIMIZERS[self.name].default_lr

    @property
    def moments(self) -> int:
        """The numbers that it keeps for each weight."""
        usual = {"SGD": 0, "Adafactor": 0, "ASGD": 1, "Adagrad": 1, "RMSprop": 1}.get(self.name, 2)
        return usual + sum(bool(self.args.get(each)) for each in ("momentum", "centered", "amsgrad"))

    @property
    def awaits_default(self) -> bool:
        """Whether the rate was left out, and the data has yet to decide it."""
        return self.survey is False

    def with_rate(self, lr: float) -> Self:
        return self.replace(lr=lr, survey=None)

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        name = {known.lower(): known for known in [*OPTIMIZERS, *UNSUITABLE]}.get(name.lower(), name)
        if name in UNSUITABLE:
            raise ValueError(f"{name} cannot be used: {UNSUITABLE[name]}")
        if name not in OPTIMIZERS:
            raise ValueError(unknown("optimizer", name, OPTIMIZERS))
        return name

    @model_validator(mode="after")
    def _check_arguments(self) -> Self:
        optimizer = OPTIMIZERS[self.name]
        self.lr = self.lr or optimizer.default_lr
        self.survey = False if self.lr == "auto" and self.awaits_default else None
        wrong = check_arguments(self.name, self.args, optimizer.arguments)
        if "lr" in self.args:
            wrong["args", "lr"] = 'the rate goes beside "args", as "lr"'
        for index, group in enumerate(self.groups):
            if group.weight_decay is not None and "weight_decay" not in optimizer.arguments:
                wrong["groups", str(index), "weight_decay"] = f"{self.name} has no weight decay"
        if self.args.get("nesterov") is True and (not self.args.get("momentum") or self.args.get("dampening")):
            wrong["args", "nesterov"] = "needs a momentum above 0, and no dampening"
        refuse(wrong)
        return self


def as_section(optimizer: Any) -> Any:
    """A document's `optimizer`, not yet validated, written out. A rate that awaits its default is left out."""
    section = {"name": optimizer} if isinstance(optimizer, str) else {} if optimizer is None else optimizer
    if isinstance(section, dict) and is_auto(section.get("lr")) and section.get("survey") is False:
        return {key: value for key, value in section.items() if key not in ("lr", "survey")}
    return section
