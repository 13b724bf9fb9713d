"""The options of the supervised trainer, and of the user's own."""

from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, field_validator

from paceline.spec.code import FactorySpec
from paceline.spec.data import DataSpec
from paceline.spec.families.kind import Faults, KindSpec, Labels
from paceline.spec.families.sized import SizedSpec
from paceline.spec.fields import ANY_CASE, Fraction, NonNegative, optional
from paceline.spec.training.networks import AutoNetwork, SupervisedNetworkSpec

Task = Annotated[Literal["auto", "classification", "regression", "multilabel"], ANY_CASE]
Probability = Annotated[Fraction, Field(gt=0)]

_PROBABILITY = TypeAdapter[float](Probability)
_RANKING = ["val/auc", "val/average_precision", "val/f1", "val/balanced_accuracy"]
_METRICS = {
    "classification": ["train/accuracy", "val/accuracy", *_RANKING, "val/brier"],
    "multilabel": ["train/accuracy", "val/accuracy", *_RANKING, "val/brier"],
    "regression": ["val/rmse", "val/mae", "val/r2"],
}


def _auto_or_probability(value: Any) -> Any:
    # By hand, as a union would report one error for each of its members.
    return value if value is None else "auto" if str(value).lower() == "auto" else _PROBABILITY.validate_python(value)


class SupervisedSpec(SizedSpec):
    """Classification by cross-entropy, with one label a row or several, or regression by squared error."""

    family = "paceline_trainers.families.supervised.family:FAMILY"
    part_names = ("model",)

    kind: Literal["supervised"]
    task: Task = "auto"
    network: SupervisedNetworkSpec = Field(default_factory=AutoNetwork)
    balance_classes: bool = Field(False, description="Weigh each class by the inverse of its number of rows.")
    class_weights: dict[str, NonNegative] = Field({}, description="Weights by label. A class left out weighs 1.")
    threshold: Annotated[Probability | Literal["auto"] | None, BeforeValidator(_auto_or_probability)] = optional(
        "The probability from which the rarer of two classes, or a label, is predicted; `auto` for the best F1."
    )

    @field_validator("class_weights", mode="before")
    @classmethod
    def _a_mapping(cls, weights: Any) -> Any:
        if weights == "balanced":
            raise ValueError("must map labels to weights; for balanced classes, set balance_classes: true")
        if not isinstance(weights, dict):
            return weights
        return {str(label) if isinstance(label, bool) else label: weight for label, weight in weights.items()}

    @property
    def labels(self) -> Labels:
        return "needed"

    @property
    def reads_text(self) -> bool:
        return self.network.name in ("auto", "tabular", "pretrained")

    @property
    def chosen_family(self) -> str:
        return "paceline_trainers.pretrained.classifier:FAMILY" if self.pretrained else self.family

    def metric_names(self, validated: bool = True) -> list[str]:
        own = (name for task, names in _METRICS.items() if self.task in ("auto", task) for name in names)
        names = dict.fromkeys(["train/loss", "val/loss", *own])
        return [name for name in names if validated or name.startswith("train/")]

    def misfits(self, data: DataSpec, batch_size: int, parts: Collection[str]) -> Faults:
        wrong = super().misfits(data, batch_size, parts)
        if self.threshold and self.task == "regression":
            wrong["trainer", "threshold"] = "is for two classes or for multi-label, and the task is regression"
        elif self.threshold == "auto" and not self.is_validated(data):
            wrong["trainer", "threshold"] = "`auto` needs validation data; without any, give a number"
        if data.label_separator and self.task not in ("auto", "multilabel"):
            wrong["data", "label_separator"] = f"is for the task multilabel, and trainer.task is {self.task}"
        if self.network.name == "tabular" and data.dataset:
            wrong["trainer", "network"] = "`tabular` needs a table or an array, and cannot read data.dataset"
        return wrong


class CustomSpec(KindSpec, FactorySpec):
    """Your own Trainer: `factory(data, **args)` builds it."""

    family = "paceline_trainers.families.custom:FAMILY"

    kind: Literal["custom"]
    task: Task = "auto"

    def needs_train(self, data: DataSpec) -> bool:
        return bool(data.datasets()) and not data.dataset

    def factories(self) -> list[str]:
        return ["trainer"]
