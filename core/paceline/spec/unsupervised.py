"""What the kinds that learn without a target share: defaults of their own for the job, and a shortest epoch."""

from typing import Any

from pydantic import Field

from paceline.spec.fields import Count
from paceline.spec.kind import KindSpec
from paceline.spec.networks import AutoNetwork, NetworkSpec

SHORTEST_DEFAULT_EPOCH = 300


class UnsupervisedSpec(KindSpec):
    kind: str
    network: NetworkSpec = Field(default_factory=AutoNetwork)
    min_steps_per_epoch: Count = Field(1, description=f"{SHORTEST_DEFAULT_EPOCH} if the job gives no `epochs`.")

    def job_defaults(self) -> dict[str, Any]:
        """Those that differ from every other job's."""
        raise NotImplementedError

    def with_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        defaults = self.job_defaults()
        job = defaults | given | {"optimizer": _over(defaults["optimizer"], given.get("optimizer"))}
        if isinstance(parts := given.get("parts"), dict):
            job["parts"] = {
                name: part | {"optimizer": _over(defaults["optimizer"], part["optimizer"])}
                if isinstance(part, dict) and part.get("optimizer")
                else part
                for name, part in parts.items()
            }
        if "epochs" not in given and "min_steps_per_epoch" not in self.model_fields_set:
            job["trainer"] = self.model_copy(update={"min_steps_per_epoch": SHORTEST_DEFAULT_EPOCH})
        return job


def _over(default: dict[str, Any], given: Any) -> Any:
    """An optimizer section that gives only a rate keeps the kind's betas. Another class of optimizer keeps nothing."""
    given = {"name": given} if isinstance(given, str) else {} if given is None else given
    if not isinstance(given, dict) or str(given.get("name", "adam")).strip().lower() not in ("adam", "adamw"):
        return given
    args = given.get("args", {})
    return default | given | {"args": default.get("args", {}) | args if isinstance(args, dict) else args}


def adam(lr: float, *betas: float) -> dict[str, Any]:
    return {"name": "Adam", "lr": lr, "args": {"betas": list(betas)} if betas else {}}
