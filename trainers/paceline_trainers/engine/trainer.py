"""What a family of trainers says: its parts, and what one step computes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor, nn

from paceline.formats.checkpoint import CheckpointError
from paceline.formats.figures import Figure
from paceline.spec import BestSpec
from paceline_trainers.engine.batches import Batch, Source

if TYPE_CHECKING:
    from paceline_trainers.engine.run import Run


class Stateful(Protocol):
    """Saves tensors, numbers and text, in lists and dicts."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any], /) -> object: ...


@dataclass(frozen=True)
class Part:
    """Modules that one optimizer owns. The spec sets its optimizer, schedule and clipping by its name."""

    module: nn.Module


def plain_key(key: str) -> str:
    """A weight's name without the prefix that torch.compile adds."""
    return key.replace("_orig_mod.", "")


class Losses:
    """For one chunk: each part's loss, by the part's name, and metrics. All are means over the chunk's rows.

    If the losses are means over something else, such as tokens, `denominator` is how many the chunk has.
    """

    def __init__(
        self, *, metrics: Mapping[str, Tensor] | None = None, denominator: Tensor | None = None, **parts: Tensor
    ) -> None:
        self.parts = parts
        self.metrics = metrics or {}
        self.denominator = denominator


Objective = Callable[[Batch], Losses | Iterator[Losses]]
"""An objective that yields has each graph freed before it goes on. What it yields is added up."""

Gate = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]
"""From the whole batch's losses and metrics, a boolean for each part that may rest: true lets it train."""


class Trainer(ABC):
    parts: Mapping[str, Part]
    state: Mapping[str, Stateful] = MappingProxyType({})
    """Everything else that must survive a resume: buffers, targets, baselines."""
    best: BestSpec | None = BestSpec(metric="val/loss")

    def steps_per_epoch(self, run: "Run") -> int:
        return run.batches_per_pass

    @abstractmethod
    def step(self, run: "Run") -> None:
        """Take one step: usually `run.update(self.objective, run.draw())`."""

    def evaluate(self, batch: Batch) -> Mapping[str, Tensor]:
        """For a chunk of validation data, tensors with one entry for each row."""
        return {}

    def score(self, outputs: Batch) -> Mapping[str, float]:
        """Validation metrics, from what `evaluate` gave for the whole set."""
        return {name: values.double().mean().item() for name, values in outputs.items()}

    def figures(self, outputs: Batch, source: Source) -> Mapping[str, Figure]:
        """Artifacts, by name, from what `evaluate` gave for each row of `source`. Called on one rank only."""
        return {}

    def review(self, run: "Run", source: Source) -> tuple[Mapping[str, float], Mapping[str, Figure]]:
        """Scores and artifacts that are not made row by row, such as those of samples. Every rank runs it each epoch.

        `source` is the validation set or, without one, the training set. The noise is the same each time.
        """
        return {}, {}

    def predict(self, batch: Batch) -> Tensor:
        """For `paceline predict` and `export`: a score for each class, standardised targets, or any row of numbers."""
        raise CheckpointError(f"{type(self).__name__} has no predict method")

    def end_epoch(self, run: "Run") -> Mapping[str, float] | None:
        """Runs after validation, alike on every rank. What it returns joins the epoch's metrics."""
        return None

    def notices(self, values: Mapping[str, float]) -> Mapping[str, str]:
        """Events for the user, by their kind, given an epoch's metrics."""
        return {}
