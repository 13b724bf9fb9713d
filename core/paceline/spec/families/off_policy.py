"""The options of the off-policy trainer. One that is None is decided once the environment's spaces are known."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from paceline.errors import unknown
from paceline.spec.code import Arguments
from paceline.spec.data import DataSpec
from paceline.spec.families.kind import Faults, adam
from paceline.spec.families.self_fed import SelfFedSpec
from paceline.spec.fields import ANY_CASE, Count, Fraction, Name, Positive, Share
from paceline.spec.training.networks import AutoNetwork, NetworkSpec
from paceline.spec.training.schedules import Whole

WEIGHTED = ("awr", "awac", "crr")
"""The methods that clone actions by their advantage, and so can learn from a file."""

_WEIGHTS = ("policy_steps", "temperature", "max_weight")


class OffPolicySpec(SelfFedSpec):
    """Reinforcement learning from a replay buffer, on a Gymnasium environment or a file of transitions."""

    family = "paceline_trainers.families.off_policy.family:FAMILY"
    reads = "transitions"
    part_names = ("policy", "critic")
    roles = ("train",)
    data_advice = "which reads only transitions, from data.train, and is scored in trainer.environment"
    only_for: ClassVar = {
        "dqn": ("final_epsilon", "exploration_fraction"),
        "sac": ("policy_steps",),
        "awr": _WEIGHTS,
        "awac": _WEIGHTS,
        "crr": (*_WEIGHTS, "weights"),
    }

    kind: Literal["off_policy"]
    method: Annotated[Literal["auto", "dqn", "sac", "awr", "awac", "crr"], ANY_CASE] = Field(
        "auto", description="By default dqn for discrete actions, sac for continuous ones, and crr with a file."
    )
    environment: Name | None = Field(None, description="A Gymnasium id, or module:name for your own.")
    environment_args: Arguments = Field({}, description="Any that is not a number or a boolean counts as own code.")
    max_episode_steps: Annotated[Count, Field(le=1_000_000)] | None = Field(
        None, description="By default the environment's own limit, or else 1,000."
    )
    network: NetworkSpec = Field(default_factory=AutoNetwork)
    steps_per_epoch: Count | None = Field(None, description="Environment steps or, with no collectors, rounds.")
    collectors: Annotated[Whole, Field(le=1024)] | None = Field(None, description="Environments that run side by side.")
    collect_steps: Annotated[Count, Field(le=10_000)] | None = Field(None, description="Each collector's, a round.")
    critic_steps: Annotated[Count, Field(le=100_000)] | None = Field(None, description="Updates after each round.")
    policy_steps: Annotated[Count, Field(le=100_000)] | None = Field(None, description="Updates after the critic's.")
    warmup_steps: Whole | None = Field(None, description="Environment steps at random, before the first update.")
    buffer_size: Count = Field(100_000, description="The latest transitions that are kept.")
    discount: Share = 0.99
    return_steps: Annotated[Count, Field(le=1_000_000)] | None = Field(
        None, description="Rewards that are summed before the critic's own estimate takes over."
    )
    target_decay: Fraction | None = Field(None, description="The share of itself that the target keeps at an update.")
    validation_episodes: Annotated[Count, Field(le=10_000)] = 10
    final_epsilon: Share | None = Field(None, description="The chance of a random action, which falls from 1 to this.")
    exploration_fraction: Share | None = Field(None, description="The share of the job over which it falls.")
    temperature: Positive | None = Field(None, description="As a multiple of the advantages' root mean square.")
    max_weight: Annotated[Positive, Field(ge=1)] | None = None
    weights: Annotated[Literal["binary", "exponential"], ANY_CASE] | None = None

    @property
    def steps_per_round(self) -> int:
        return (self.collectors or 0) * (self.collect_steps or 1)

    def job_defaults(self) -> dict[str, Any]:
        return {"optimizer": adam(1e-3), "precision": "fp32", "schedule": {"kind": "cosine", "floor": 0.1}}

    def is_validated(self, data: DataSpec) -> bool:
        return bool(self.environment)

    def metric_names(self, validated: bool = True) -> list[str]:
        one, two = ["train/loss"], ["train/policy/loss", "train/critic/loss"]
        losses = {"auto": one + two, "dqn": one}.get(self.method, two)
        collected = ["train/return"] if self.collectors != 0 else []
        return [*losses, "train/value", *collected, *(["val/return"] if validated else [])]

    def misfits(self, data: DataSpec, batch_size: int, parts: Collection[str]) -> Faults:
        wrong = super().misfits(data, batch_size, parts)
        if data.train and self.method not in ("auto", *WEIGHTED):
            wrong["trainer", "method"] = f"{self.method} cannot learn from a file of transitions; awr, awac and crr can"
        if not self.environment and (self.collectors or self.environment_args or not data.train):
            wrong["trainer", "environment"] = "is required: a Gymnasium id, such as CartPole-v1"
        if self.collectors == 0 and not data.train:
            wrong["trainer", "collectors"] = "may be 0 only with a file of transitions in data.train"
        if self.network.name in ("cnn", "resnet"):
            wrong["trainer", "network", "name"] = "observations are rows of numbers; use mlp, or your own network"
        if "policy" in parts and self.method == "dqn":
            wrong["parts", "policy"] = unknown("part", "policy", ["critic"])
        return wrong

    def factories(self) -> list[str]:
        # Gymnasium imports what stands before a colon, and some environments take a path or a module as an argument.
        imports = ["trainer.environment"] if ":" in (self.environment or "") else []
        texts = not all(isinstance(value, int | float) for value in self.environment_args.values())
        return [*super().factories(), *imports, *(["trainer.environment_args"] if texts else [])]
