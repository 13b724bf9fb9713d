"""The options of the trainers that learn an encoder from two views of a row. One that is None is decided later."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from paceline.errors import unknown
from paceline.spec.data import AugmentSpec, DataSpec
from paceline.spec.families.kind import Faults, Labels, adam
from paceline.spec.families.unsupervised import UnsupervisedSpec
from paceline.spec.fields import ANY_CASE, Count, Fraction, NonNegative, Positive, Section, Share
from paceline.spec.training.networks import NetworkSpec, Width


class ViewSpec(AugmentSpec):
    """The random changes that make a view of a row. Each is off unless it is given."""

    gamma: Annotated[float, Field(ge=1, le=10)] = Field(1.0, description="Raise pixels to a power of up to this.")
    noise: NonNegative = Field(0.0, description="Add Gaussian noise of so many standard deviations.")
    swap: Share = Field(0.0, description="The chance that a cell is replaced by another row's.")

    def only_for_images(self) -> list[str]:
        """Those that are on."""
        return [name for name in self.model_dump(exclude_defaults=True) if name not in ("noise", "swap")]


class RepresentationSpec(UnsupervisedSpec):
    min_batch_size: ClassVar[int] = 2

    method: str
    augment: ViewSpec | None = None
    width: Width = Field(64, description="Of a multiview code, and of the embedding that your own network gives.")
    probe_labels: Annotated[Count, Field(le=10_000)] = Field(
        10, description="The rows of a class that the probe learns from."
    )

    @property
    def labels(self) -> Labels:
        return "partial"

    def reported(self) -> list[str]:
        """The metrics of training, without their prefix."""
        raise NotImplementedError

    def metric_names(self, validated: bool = True) -> list[str]:
        scored = [f"{'val' if validated else 'train'}/{name}" for name in ("spread", "probe_accuracy")]
        return [*(f"train/{name}" for name in self.reported()), *scored]

    def misfits(self, data: DataSpec, batch_size: int, parts: Collection[str]) -> Faults:
        wrong = super().misfits(data, batch_size, parts)
        if data.augment:
            wrong["data", "augment"] = f"a {self.kind} trainer makes its own views; move this to trainer.augment"
        if batch_size < self.min_batch_size:
            why = f"as {self.method} compares a batch's rows; to save memory, lower chunk_size"
            wrong["batch_size",] = f"must be at least {self.min_batch_size}, {why}"
        return wrong


class RegulariserSpec(Section):
    """The weights of VICReg's two terms, on the embeddings."""

    variance: NonNegative = Field(0.0, description="Keeps each number's standard deviation from falling under 1.")
    covariance: NonNegative = Field(0.0, description="Keeps the numbers uncorrelated.")


class ContrastiveSpec(RepresentationSpec):
    """An encoder that gives two augmentations of a row the same embedding."""

    family = "paceline_trainers.families.representation.contrastive:FAMILY"
    part_names = ("model",)
    min_batch_size = 4  # over two rows, a standardised number is always 1 or -1, and has no gradient
    only_for: ClassVar = {
        "simclr": ("temperature",),
        "moco": ("temperature", "momentum", "queue_size"),
        "byol": ("momentum",),
        "barlow": ("off_diagonal",),
    }

    kind: Literal["contrastive"]
    method: Annotated[Literal["simclr", "moco", "byol", "simsiam", "barlow"], ANY_CASE] = "simclr"
    projection: Width = Field(128, description="The width in which the loss compares the views.")
    temperature: Positive | None = None
    momentum: Fraction | None = Field(None, description="The share of itself that the target keeps at each step.")
    queue_size: Annotated[Count, Field(le=1_000_000)] | None = Field(None, description="Keys that are kept.")
    off_diagonal: NonNegative | None = Field(None, description="The weight of the correlations between numbers.")
    regulariser: RegulariserSpec | None = None

    def job_defaults(self) -> dict[str, Any]:
        return {"optimizer": adam(3e-3)}

    def reported(self) -> list[str]:
        return ["loss", *(["variance", "covariance"] if self.regulariser else [])]

    def misfits(self, data: DataSpec, batch_size: int, parts: Collection[str]) -> Faults:
        wrong = super().misfits(data, batch_size, parts)
        if self.queue_size and self.queue_size < batch_size:
            wrong["trainer", "queue_size"] = f"must hold at least one batch, which is {batch_size:,} rows"
        return wrong


class MultiviewSpec(RepresentationSpec):
    """Stochastic encoders that keep what two views of a row have in common."""

    family = "paceline_trainers.families.representation.multiview_family:FAMILY"
    part_names = ("encoder", "critic", "decoder")
    only_for: ClassVar = {"mib": ("beta", "beta_start"), "dvib": ("beta", "beta_start", "information_weight")}

    kind: Literal["multiview"]
    method: Annotated[Literal["mib", "infomax", "dvib"], ANY_CASE] = "mib"
    second_network: NetworkSpec | None = Field(None, description="For the second of `data.views`.")
    beta: NonNegative | None = Field(None, description="The weight of the KL terms at the last step.")
    beta_start: Positive | None = Field(None, description="Their weight at the first step.")
    information_weight: NonNegative | None = Field(None, description="That of the mutual information.")

    def job_defaults(self) -> dict[str, Any]:
        return {"optimizer": adam(2e-3)}

    def reported(self) -> list[str]:
        common = ["encoder/loss", "critic/loss", "mutual_information"]
        if self.method != "dvib":
            return [*common, "kl_first", "kl_second"]
        terms = [f"{term}_{view}" for term in ("kl", "nll_shared", "nll_private") for view in ("first", "second")]
        return [*common, "decoder/loss", *terms]

    def misfits(self, data: DataSpec, batch_size: int, parts: Collection[str]) -> Faults:
        wrong = super().misfits(data, batch_size, parts)
        wrong.pop(("data", "views"), None)
        if self.second_network and not data.views:
            wrong["trainer", "second_network"] = "needs data.views; two augmentations share one encoder"
        if "decoder" in parts and self.method != "dvib":
            wrong["parts", "decoder"] = unknown("part", "decoder", self.part_names[:2])
        return wrong
