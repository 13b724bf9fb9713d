"""What the rest of a spec needs to know about any kind of trainer."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal

from paceline.spec.code import FactorySpec
from paceline.spec.data import DataSpec
from paceline.spec.fields import Section

Labels = Literal["needed", "optional", "partial", "unused"]
"""Whether a trainer reads a target. Where it is `partial`, any row may lack its class. Where it is `unused`, no column
of a table is set apart as one."""

Faults = dict[tuple[str, ...], str]


class KindSpec(Section):
    part_names: ClassVar[tuple[str, ...]] = ()
    only_for: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """For each method, its options that not all methods have. They are None unless they are given."""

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

    def misfits(self, data: DataSpec, batch_size: int, parts: Collection[str]) -> Faults:
        """What in the rest of the job does not suit this trainer, by its path."""
        return {("data", "views"): "applies only to a multiview trainer"} if data.views else {}

    def foreign_options(self, method: str) -> Faults:
        wrong: Faults = {}
        for name, value in self:
            methods = [each for each, names in self.only_for.items() if name in names]
            if methods and method not in methods and value is not None:
                wrong[name,] = f"applies only to {' and '.join(methods)}"
        return wrong

    def factories(self) -> list[str]:
        """Its fields that name the user's own code."""
        return [name for name, value in self if isinstance(value, FactorySpec)]
