"""Kinds of trainer whose defaults depend on the data or on a pretrained model, which only the first attempt sees."""

from collections.abc import Collection
from typing import Any, Literal

from paceline.spec.data import DataSpec
from paceline.spec.families.kind import Faults, KindSpec
from paceline.spec.fields import optional

Sized = Literal["epochs", "batch_size", "chunk_size", "lr", "early_stopping", "ema_decay", "best"]


class SizedSpec(KindSpec):
    left_open: list[Sized] | None = optional(
        "The job's fields that its spec left out. With a `tabular` or pretrained network, the first attempt sets them."
    )

    def with_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        """Only the data can tell whether the network is `tabular`, so this notes what would then be left to choose."""
        if self.network_name not in ("auto", "tabular", "pretrained") or self.left_open is not None:
            return dict(given)
        left_out = [name for name in ("epochs", "batch_size") if name not in given]
        if self.pretrained:
            given = {"clip_norm": 1.0} | given
            left_out += [] if given.get("chunk_size") else ["chunk_size"]
        else:
            left_out += [] if "best" in given else ["best"]
            left_out += ["chunk_size"] if "batch_size" in left_out and not given.get("chunk_size") else []
            left_out += [name for name in ("early_stopping", "ema_decay") if "epochs" in left_out and name not in given]
        left_out += [] if isinstance(optimizer := given.get("optimizer"), dict) and optimizer.get("lr") else ["lr"]
        return given | {"trainer": self.replace(left_open=left_out or None)}

    def misfits(self, data: DataSpec, batch_size: int, parts: Collection[str]) -> Faults:
        return super().misfits(data, batch_size, parts) | (self.pretrained.misfits(data) if self.pretrained else {})

    @property
    def compile_obstacle(self) -> str | None:
        return "a pretrained model's chunks vary in length" if self.pretrained else None
