"""The callbacks by which the engine reports what happens, and asks whether it should stop."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline.formats.checkpoint import Sharding, StoredFile
from paceline.formats.figures import Figure
from paceline.spec import BestSpec
from paceline.spec.decisions import Decisions
from paceline.spec.training.memory import Footprint


@dataclass(frozen=True)
class Progress:
    epoch: int
    step: int
    total_steps: int
    samples_per_second: float | None = None
    eta_seconds: float | None = None
    seconds: dict[str, float] | None = None
    """Where the time has gone, over all attempts."""
    peak_memory_bytes: dict[str, int] | None = None
    tokens_per_second: float | None = None


@dataclass(frozen=True)
class Saved:
    """A checkpoint on the local disk. Of a sharded one, `folder` has the files of the ranks that share it."""

    folder: Path
    epoch: int
    step: int
    steps_per_epoch: int
    seconds: float
    improved: bool
    metrics: dict[str, float | None]
    best: BestSpec | None = None
    """The metric among those by which it was judged, with its mode."""
    files: Mapping[str, StoredFile] = field(default_factory=dict)
    """On rank 0, all of them; on the other ranks, every rank's shards."""
    sharding: Sharding | None = None


class Reporter:
    """This base class ignores everything. Every rank makes the same calls, except `checkpoint`."""

    def stop_requested(self) -> bool:
        """Asked at each update. If it is true on any rank, all ranks save a checkpoint and stop."""
        return False

    def alive(self) -> None:
        """Called often, and only while work gets done."""

    def event(self, kind: str, message: str, step: int | None = None) -> None:
        """Something that the user should know, in plain words."""

    def figure(self, name: str, step: int, figure: Figure) -> None:
        """An artifact's data. It replaces any earlier one of that name."""

    def summary(self, values: dict[str, float]) -> None:
        """The results of a job that has no epochs."""

    def contents(self, role: str, contents: dict[str, Any]) -> None:
        """What was found in the dataset that the spec's `data` names as `role`."""

    def decided(self, decided: Decisions) -> None:
        """Values for fields that the spec left `auto` or unset. They join those of earlier calls."""

    def built(self, footprint: Footprint) -> None:
        """The model is built, and is about to move to its device."""

    def started(self, progress: Progress) -> None:
        """Training is about to take the step after `progress.step`."""

    def compiling(self, is_busy: bool) -> None:
        """This rank begins or ends compiling, within the attempt's first step."""

    def progress(self, progress: Progress) -> None:
        """Called a few times a second at most."""

    def epoch(self, epoch: int, step: int, seconds: float, values: dict[str, float | None]) -> None:
        """An epoch's metrics. A value that is not finite is None."""

    def checkpoint(self, saved: Saved) -> None:
        """Called from another thread, after the metrics of every epoch that the checkpoint covers.

        Only on rank 0, unless it is sharded. Then it is called on every rank, once all have written their shards.
        """


def describe_scores(values: Mapping[str, float | None]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in values.items() if value is not None)


def describe_epoch(epoch: int, step: int, seconds: float, values: dict[str, float | None]) -> str:
    return f"epoch {epoch}, step {step}, {seconds:.2f} s: {describe_scores(values)}"
