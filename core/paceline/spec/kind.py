"""What the rest of a spec needs to know about any kind of trainer."""

from typing import Any, ClassVar, Literal

from paceline.spec.code import FactorySpec
from paceline.spec.fields import Section

Labels = Literal["needed", "optional", "unused"]
"""Whether a trainer reads a target. Where it is `unused`, no column of a table is set apart as one."""


class KindSpec(Section):
    part_names: ClassVar[tuple[str, ...]] = ()

    @property
    def labels(self) -> Labels:
        return "optional"

    @property
    def loss_guides_rate(self) -> bool:
        """Whether a survey can learn anything from the loss."""
        return True

    def metric_names(self, validated: bool = True) -> list[str]:
        """The metrics that a job may report, and so choose its best checkpoint by."""
        return []

    def with_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        """A job's document, not yet validated, with this kind's own defaults for what it leaves out."""
        return given

    def factories(self) -> list[str]:
        """Its fields that name the user's own code."""
        return [name for name, value in self if isinstance(value, FactorySpec)]
