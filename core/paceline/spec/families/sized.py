"""Kinds of trainer whose defaults depend on the data or on a pretrained model, which only the first attempt sees."""

from collections.abc import Collection
from typing import Any

from paceline.spec.data import DataSpec
from paceline.spec.families.kind import Faults, KindSpec
from paceline.spec.fields import is_auto
from paceline.spec.training.optimizers import as_section

SIZED = ("epochs", "batch_size", "chunk_size", "early_stopping", "ema_decay", "best")
"""With the rate, these are the job's fields whose defaults may follow the data."""


class SizedSpec(KindSpec):
    @property
    def follows_data(self) -> bool:
        """Only the data can tell whether an `auto` network is `tabular`, so its job's defaults wait too."""
        return self.network_name in ("auto", "tabular", "pretrained")

    def with_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        if not self.follows_data:
            return dict(given)
        job: dict[str, Any] = dict.fromkeys(SIZED, "auto")
        if self.pretrained:
            job = {"epochs": "auto", "batch_size": "auto", "clip_norm": 1.0}
        job |= given
        if given.get("chunk_size") is None:
            job["chunk_size"] = "auto" if self.pretrained or is_auto(job["batch_size"]) else None
        if isinstance(optimizer := as_section(given.get("optimizer")), dict) and optimizer.get("lr") is None:
            job["optimizer"] = optimizer | {"lr": "auto", "survey": False}
        return job

    def misfits(self, data: DataSpec, batch_size: int, parts: Collection[str]) -> Faults:
        return super().misfits(data, batch_size, parts) | (self.pretrained.misfits(data) if self.pretrained else {})

    @property
    def compile_obstacle(self) -> str | None:
        return "a pretrained model's chunks vary in length" if self.pretrained else None
