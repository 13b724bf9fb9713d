"""Each kind of trainer's own options, and what the rest of a spec may say about it."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from paceline.spec.fields import ANY_CASE, Section, tagged
from paceline.spec.networks import AutoNetwork, NetworkSpec


class KindSpec(Section):
    part_names: ClassVar[tuple[str, ...]]

    def metric_names(self) -> list[str]:
        """The metrics that a job of this kind may report, and so choose its best checkpoint by."""
        raise NotImplementedError


class SupervisedSpec(KindSpec):
    """Classification by cross-entropy, or regression by squared error."""

    part_names = ("model",)

    kind: Literal["supervised"]
    task: Annotated[Literal["auto", "classification", "regression"], ANY_CASE] = "auto"
    network: NetworkSpec = Field(default_factory=AutoNetwork)

    def metric_names(self) -> list[str]:
        classification = [] if self.task == "regression" else ["train/accuracy", "val/accuracy"]
        regression = [] if self.task == "classification" else ["val/rmse", "val/r2"]
        return ["train/loss", "val/loss", *classification, *regression]


KINDS: dict[str, type[KindSpec]] = {"supervised": SupervisedSpec}

TrainerSpec = Annotated[SupervisedSpec, Field(discriminator="kind"), tagged("kind")]
