"""The options of the supervised trainer, and of the user's own."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from paceline.spec.code import FactorySpec
from paceline.spec.data import DataSpec
from paceline.spec.fields import ANY_CASE, NonNegative
from paceline.spec.kind import KindSpec, Labels
from paceline.spec.networks import AutoNetwork, NetworkSpec

Task = Annotated[Literal["auto", "classification", "regression"], ANY_CASE]


class SupervisedSpec(KindSpec):
    """Classification by cross-entropy, or regression by squared error."""

    family = "paceline_trainers.families.supervised:FAMILY"
    part_names = ("model",)

    kind: Literal["supervised"]
    task: Task = "auto"
    network: NetworkSpec = Field(default_factory=AutoNetwork)
    balance_classes: bool = Field(False, description="Weigh each class by the inverse of its number of rows.")
    class_weights: dict[str, NonNegative] = Field({}, description="Weights by label. A class left out weighs 1.")

    @field_validator("class_weights", mode="before")
    @classmethod
    def _a_mapping(cls, weights: Any) -> Any:
        if weights == "balanced":
            raise ValueError("must map labels to weights; for balanced classes, set balance_classes: true")
        return weights

    @property
    def labels(self) -> Labels:
        return "needed"

    def metric_names(self, validated: bool = True) -> list[str]:
        classification = [] if self.task == "regression" else ["train/accuracy", "val/accuracy"]
        regression = [] if self.task == "classification" else ["val/rmse", "val/r2"]
        names = ["train/loss", "val/loss", *classification, *regression]
        return [name for name in names if validated or name.startswith("train/")]


class CustomSpec(KindSpec, FactorySpec):
    """Your own Trainer: `factory(data, **args)` builds it."""

    family = "paceline_trainers.families.custom:FAMILY"

    kind: Literal["custom"]
    task: Task = "auto"

    def needs_train(self, data: DataSpec) -> bool:
        return bool(data.datasets()) and not data.dataset

    def factories(self) -> list[str]:
        return ["trainer"]
