"""The base class of every trainer: its parts, and what one step computes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Protocol

from torch import Tensor

from paceline.formats.checkpoint import CheckpointError
from paceline.formats.figures import Figure
from paceline.spec import BestSpec
from paceline_trainers.engine.batches import Batch, Source
from paceline_trainers.engine.parts import Part
from paceline_trainers.engine.run import Run


class Stateful(Protocol):
    """Anything that a checkpoint saves. Its state is tensors, numbers and text, in lists and dicts."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any], /) -> object: ...


class Trainer(ABC):
    """What is trained, and how. Like a LightningModule, it knows nothing of devices, ranks or checkpoints."""

    parts: Mapping[str, Part]
    """The modules that are trained, by name. Each part has its own optimizer."""
    state: Mapping[str, Stateful] = MappingProxyType({})
    """Everything else that must survive a resume: buffers, targets, baselines."""
    best: BestSpec | None = BestSpec(metric="val/loss")
    """The metric that picks the best checkpoint, unless the spec names one. With None, the latest is the best."""
    traceable = False
    """Whether the whole step may be compiled: all that changes for its objectives is in tensors, in place."""
    updates_per_step = 1
    """About how many times a step calls `run.update`. `compile: auto` counts the job's length by it."""

    def steps_per_epoch(self, run: Run) -> int:
        """The length of an epoch. By default, it is one pass over the training data."""
        return run.batches_per_pass

    @abstractmethod
    def step(self, run: Run) -> None:
        """Take one step: usually `run.update(self.objective, run.draw())`."""

    def evaluate(self, batch: Batch) -> Mapping[str, Tensor]:
        """Return tensors with one entry for each row of a chunk of validation or test data."""
        return {}

    def fit_to_validation(self, outputs: Batch) -> None:
        """Choose what the validation rows decide, such as a threshold. It runs before `score`, alike on every rank."""
        return None

    def score(self, outputs: Batch) -> Mapping[str, float]:
        """Turn what `evaluate` gave for the whole set into metrics. By default, each is a mean over the rows."""
        return {name: values.double().mean().item() for name, values in outputs.items()}

    def figures(self, outputs: Batch, source: Source) -> Mapping[str, Figure]:
        """Make artifacts, by name, from what `evaluate` gave for each row of `source`. Only rank 0 calls this."""
        return {}

    def review(self, run: Run, source: Source) -> tuple[Mapping[str, float], Mapping[str, Figure]]:
        """Make the metrics and artifacts that are not computed row by row, such as those of generated samples.

        Every rank calls this each epoch, with the same seed. `source` is the validation set, or else the training set.
        """
        return {}, {}

    def predict(self, batch: Batch) -> Tensor:
        """For `paceline predict` and `export`: a score for each class, standardised targets, or any row of numbers."""
        raise CheckpointError(f"{type(self).__name__} has no predict method")

    def end_epoch(self, run: Run) -> Mapping[str, float] | None:
        """Runs after validation, alike on every rank. What it returns joins the epoch's metrics."""
        return None

    def notices(self, values: Mapping[str, float]) -> Mapping[str, str]:
        """Return messages for the user, by the kind of their event, given an epoch's metrics."""
        return {}

    def closing_notices(self, outputs: Batch, role: str) -> Mapping[str, str]:
        """The same for the end of the job, given what `evaluate` gave for the best checkpoint.

        `role` is "validation" or, if the job has a test set, "test".
        """
        return {}
