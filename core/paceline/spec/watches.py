"""The sections that watch a metric from epoch to epoch."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from paceline.spec.fields import ANY_CASE, Count, Name, NonNegative, Section

HIGHER_IS_BETTER = ("accuracy", "r2", "spread", "mutual_information", "return")

Mode = Annotated[Literal["min", "max"], ANY_CASE]


def stand_in(metric: str) -> str:
    """The metric that is watched in its place when there is no validation data."""
    return metric.replace("val/", "train/", 1)


class WatchSpec(Section):
    metric: Name | None = Field(None, description="By default the one that picks the best checkpoint.")
    mode: Mode | None = Field(None, description="By default max for accuracy, r2 and the like, else min.")

    @model_validator(mode="after")
    def _mode_from_metric(self) -> Self:
        if self.metric and not self.mode:
            self.mode = "max" if self.metric.endswith(HIGHER_IS_BETTER) else "min"
        return self


class BestSpec(WatchSpec):
    shorthand = "metric"

    metric: Name


class EarlyStoppingSpec(WatchSpec):
    patience: Count = Field(5, description="Stop after this many epochs in a row with no improvement.")
    min_delta: NonNegative = Field(0.0, description="An improvement is a change of more than this.")

    @model_validator(mode="before")
    @classmethod
    def _bare_patience(cls, value: Any) -> Any:
        return {} if value is True else {"patience": value} if isinstance(value, int | float | str) else value
