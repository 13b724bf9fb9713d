"""torch.optim's optimizers and their arguments, so that a wrong one is refused without importing torch."""

from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, TypeAdapter, ValidationError, field_validator, model_validator

from paceline.spec.fields import NOT_BOOLEAN, Fraction, NonNegative, Positive, Section, refuse, unknown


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

UNSUITABLE = {
    "LBFGS": "it evaluates the loss several times in one update",
    "Muon": "it takes only matrices, and the networks also have biases",
    "SparseAdam": "it needs sparse gradients",
}


class OptimizerSpec(Section):
    shorthand = "name"

    name: str = Field("AdamW", description="A class of torch.optim.", examples=["AdamW", "SGD"])
    lr: Positive | None = Field(None, description="The peak learning rate. The default suits the optimizer.")
    args: dict[str, Any] = Field({}, description="The optimizer's other arguments, by torch's names.")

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
        wrong: dict[tuple[str, ...], str] = {}
        for key, value in self.args.items():
            if key == "lr":
                wrong["args", key] = 'the rate goes beside "args", as "lr"'
            elif key not in optimizer.arguments:
                wrong["args", key] = unknown(f"{self.name} argument", key, optimizer.arguments)
            else:
                adapter = TypeAdapter(optimizer.arguments[key])
                try:
                    self.args[key] = adapter.dump_python(adapter.validate_python(value), mode="json")
                except ValidationError as error:
                    wrong["args", key] = error.errors()[0]["msg"].removeprefix("Value error, ")
        if self.args.get("nesterov") is True and (not self.args.get("momentum") or self.args.get("dampening")):
            wrong["args", "nesterov"] = "needs a momentum above 0, and no dampening"
        refuse(wrong)
        return self
