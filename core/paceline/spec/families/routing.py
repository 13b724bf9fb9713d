"""The options of the trainer for capacitated vehicle routing."""

from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from paceline.spec.data import DataSpec
from paceline.spec.families.kind import adam
from paceline.spec.families.self_fed import SelfFedSpec
from paceline.spec.fields import ANY_CASE, Count, Fraction, Section, refuse
from paceline.spec.training.networks import Width
from paceline.spec.training.schedules import Whole

LARGEST_DEMAND = 9
CAPACITIES = {10: 20, 20: 30, 50: 40, 100: 50, 200: 70, 500: 100, 1000: 150}
"""By the number of customers. Those in between are interpolated."""
LAYERS = {"dynamic_attention": 2, "pomo": 3}
MAX_CUSTOMERS_IN_A_SET = 20_000_000

SetSize = Annotated[Count, Field(le=1_000_000)]


def _usual_capacity(customers: int) -> int:
    for (fewer, low), (more, high) in pairwise(CAPACITIES.items()):
        if customers <= more:
            return round(low + (high - low) * max(0, customers - fewer) / (more - fewer))
    return max(CAPACITIES.values())


class AttentionSpec(Section):
    width: Width = 128
    layers: Annotated[Count, Field(le=64)] | None = Field(None, description="2 for dynamic_attention, and 3 for pomo.")
    heads: Count = 8
    feed_forward: Width = 512

    @model_validator(mode="after")
    def _heads_share_the_width(self) -> Self:
        refuse({("heads",): f"must divide the width, {self.width}"} if self.width % self.heads else {})
        return self


class RoutingSpec(SelfFedSpec):
    """A policy that serves customers from one depot, trained by REINFORCE on random instances."""

    family = "paceline_trainers.families.routing.family:FAMILY"
    reads = "instances"
    part_names = ("policy",)
    roles = ("validation", "test")
    data_advice = "which draws its training instances; VRPLIB files go in data.validation or data.test"
    only_for: ClassVar = {
        "dynamic_attention": ("memory_efficient", "baseline_instances", "significance", "warmup_epochs", "warmup_decay")
    }

    kind: Literal["routing"]
    method: Annotated[Literal["dynamic_attention", "pomo"], ANY_CASE] = "dynamic_attention"
    customers: Annotated[Count, Field(ge=2, le=2000)] = 20
    capacity: Annotated[Count, Field(ge=LARGEST_DEMAND)] | None = Field(None, description="Demands are from 1 to 9.")
    instances_per_epoch: Count | None = Field(None, description="10,240 for dynamic_attention, and 4,000 for pomo.")
    validation_instances: SetSize | None = Field(None, description="A tenth of an epoch, from 64 to 10,000.")
    network: AttentionSpec = Field(default_factory=AttentionSpec)
    memory_efficient: bool | None = Field(None, description="Hold the graph of only one route at a time.")
    baseline_instances: Annotated[SetSize, Field(ge=2)] | None = Field(
        None, description="Those of the t-test. A tenth of an epoch, from 64 to 10,000."
    )
    significance: Annotated[Fraction, Field(gt=0)] | None = Field(None, description="Of the baseline's t-test.")
    warmup_epochs: Whole | None = Field(None, description="Over so many, a moving average gives way to the rollout.")
    warmup_decay: Fraction | None = Field(None, description="The share of itself that the average keeps at each step.")

    @model_validator(mode="after")
    def _fill_in(self) -> Self:
        pomo = self.method == "pomo"
        self.instances_per_epoch = self.instances_per_epoch or (4000 if pomo else 10_240)
        self.network.layers = self.network.layers or LAYERS[self.method]
        tenth = min(max(self.instances_per_epoch // 10, 64), 10_000)
        defaults: dict[str, object] = {"capacity": _usual_capacity(self.customers), "validation_instances": tenth}
        if not pomo:
            defaults |= {"memory_efficient": False, "baseline_instances": tenth, "significance": 0.05}
            defaults |= {"warmup_epochs": 1, "warmup_decay": 0.8}
        for name, value in defaults.items():
            if getattr(self, name) is None:
                setattr(self, name, value)
        most = MAX_CUSTOMERS_IN_A_SET // self.customers
        sets = ("validation_instances", "baseline_instances")
        why = f"may be at most {most:,} with {self.customers} customers"
        refuse({(name,): why for name in sets if (getattr(self, name) or 0) > most})
        return self

    def inherit(self, earlier: Any) -> Self:
        is_default = self.network == AttentionSpec(layers=LAYERS[self.method])
        return self.replace(network=earlier.network) if is_default else self

    @property
    def compile_obstacle(self) -> str:
        return "a rollout's shapes change with every batch"

    def job_defaults(self) -> dict[str, Any]:
        batch_size = 32 if self.method == "pomo" else 128
        return {"optimizer": adam(1e-3), "batch_size": batch_size, "clip_norm": 1.0, "precision": "fp32"}

    def is_validated(self, data: DataSpec) -> bool:
        return True

    def metric_names(self, validated: bool = True) -> list[str]:
        baseline = [] if self.method == "pomo" else ["train/baseline", "train/baseline_weight"]
        return ["train/loss", "train/cost", *baseline, "val/cost"]
