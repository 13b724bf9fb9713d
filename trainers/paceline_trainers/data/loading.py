"""How a family reads a job's data: it describes the data first, and loads it once the spec is resolved."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from paceline.formats.rules import RULES, Since
from paceline.spec import JobSpec
from paceline_trainers.data.cache import Alive, Location
from paceline_trainers.data.description import Description
from paceline_trainers.data.images.decoding import Window
from paceline_trainers.engine import Reporter, Splits


@dataclass(frozen=True)
class DataContext:
    locations: Mapping[str, Location]
    """Keyed like the spec's `uploads()`."""
    reporter: Reporter
    alive: Alive
    resumed: Description | None = None
    """From the checkpoint of a job that resumes. Nothing is fitted again."""
    warm: Description | None = None
    """From the checkpoint of a warm start. Its scaling is kept where it suits the data."""
    asked_rules: int | None = None
    """The spec's `data.rules`."""

    @property
    def rules(self) -> int:
        """The version of the rules for reading files. Weights that exist already keep those that they began with."""
        return getattr(getattr(self.resumed or self.warm, "inputs", None), "rules", self.asked_rules or RULES)

    @property
    def window(self) -> Window | Literal["auto"] | None:
        """The values of deep images that are black and white. These too are kept."""
        earlier: Window | None = getattr(getattr(self.resumed or self.warm, "inputs", None), "window", None)
        return earlier or (None if self.resumed or self.rules < Since.DEEP_IMAGES else "auto")

    def event(self, message: str) -> None:
        self.reporter.event("data", message)


class Loader:
    """As it stands, this serves a trainer that reads no data. `options` is always the spec's `trainer`."""

    def __init__(self, context: DataContext) -> None:
        self.context = context

    def describe(self, spec: JobSpec, options: Any) -> Description:
        """Read and fit what it takes to resolve the spec."""
        return self.context.resumed or Description()

    def load(self, spec: JobSpec, options: Any) -> Splits:
        """The sources, for the resolved spec."""
        return Splits(None)
