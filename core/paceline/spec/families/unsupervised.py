"""What the kinds that learn from rows without a target share: a network, and a shortest epoch."""

from typing import Any

from pydantic import Field

from paceline.spec.families.kind import KindSpec
from paceline.spec.fields import Count
from paceline.spec.training.networks import AutoNetwork, NetworkSpec

SHORTEST_DEFAULT_EPOCH = 300


class UnsupervisedSpec(KindSpec):
    unsupervised = True

    network: NetworkSpec = Field(default_factory=AutoNetwork)
    min_steps_per_epoch: Count = Field(1, description=f"{SHORTEST_DEFAULT_EPOCH} if the job gives no `epochs`.")

    def with_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        job = super().with_defaults(given)
        if "epochs" not in given and "min_steps_per_epoch" not in self.model_fields_set:
            job["trainer"] = self.replace(min_steps_per_epoch=SHORTEST_DEFAULT_EPOCH)
        return job
