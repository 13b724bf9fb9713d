"""What the kinds that make their own data share."""

from collections.abc import Collection
from typing import Any, ClassVar

from paceline.spec.data import DataSpec
from paceline.spec.families.kind import Faults, KindSpec


class SelfFedSpec(KindSpec):
    misleading_loss = "a loss on data that the policy itself makes"
    roles: ClassVar[tuple[str, ...]]
    """The only fields of `data` that it reads."""
    data_advice: ClassVar[str]

    @property
    def loss_guides_rate(self) -> bool:
        return False

    def needs_train(self, data: DataSpec) -> bool:
        return False

    def with_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        job = super().with_defaults(given)
        data = {"train": data} if isinstance(data := job.get("data") or {}, str) else data
        return job | {"data": {"validation_fraction": 0} | data} if isinstance(data, dict) else job

    def misfits(self, data: DataSpec, batch_size: int, parts: Collection[str]) -> Faults:
        why = f"does not apply to {self.kind}, {self.data_advice}"
        return {("data", name): why for name, value in data if value and name not in (*self.roles, "stream")}
