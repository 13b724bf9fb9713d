"""Tells which reported value of a script's `best` metric belongs to the model that a checkpoint holds."""

import time
from collections import deque
from typing import Any, NamedTuple

from paceline.spec import ScriptSpec
from paceline.spec.script import is_as_good
from paceline_worker.messages import MetricsReport
from paceline_worker.workload import Resumed

TOGETHER_SECONDS = 1.0
"""Lines and reports that come so close together may have been sent in any order."""


class _Validation(NamedTuple):
    time: float
    report: MetricsReport
    has_own_step: bool


class Scorer:
    def __init__(self, spec: ScriptSpec, resumed: Resumed) -> None:
        self._metric, self._mode = spec.watched
        self._validations = deque[_Validation](maxlen=100_000)
        self._began = self._reported_at = self._saved_at = time.monotonic()
        earlier = resumed.details.get("watch", {})
        self._restored: dict[str, Any] = earlier.get("values", {})
        self._best: float | None = earlier.get("best")
        self._training: int = earlier.get("training", 0)

    def note(self, report: MetricsReport, has_own_step: bool) -> None:
        self._reported_at = time.monotonic()
        if self._metric in report.values:
            self._validations.append(_Validation(self._reported_at, report, has_own_step))

    def note_logged(self, report: MetricsReport, ages: dict[str, float]) -> None:
        """For TensorBoard events, which may be read minutes after they were logged."""
        if self._metric in report.values:
            self._validations.append(_Validation(time.monotonic() - ages[self._metric], report, True))

    def note_training(self, number: object) -> None:
        """The callbacks say which of the script's calls of `fit` or `train` a save belongs to."""
        if isinstance(number, int) and number != self._training:
            self._training, self._best = number, None

    def at_save(self, step: int) -> dict[str, Any]:
        """For a script that has just said that its folder is whole."""
        since, self._saved_at = self._saved_at, time.monotonic()
        for at, report, has_own_step in list(self._validations)[-1:]:
            # With no steps of its own, each report is a step, and the other scores of one validation come after it.
            is_latest = not has_own_step and at > max(since, self._reported_at - TOGETHER_SECONDS)
            if report.step == step or is_latest:
                return report.values
        return {}

    def at_write(self, age: float, is_final: bool) -> dict[str, Any]:
        """For a script that never says so, and last wrote a file `age` seconds ago.

        Many write only when they improve, so the model is that of the validation that was nearest in time.
        """
        if (written := time.monotonic() - age) < self._began:
            return self._restored
        before = next((each for each in reversed(self._validations) if each.time <= written + TOGETHER_SECONDS), None)
        after = next((each for each in self._validations if each.time > written + TOGETHER_SECONDS), None)
        if before and written - before.time <= (after.time - written if after else float("inf") if is_final else age):
            return before.report.values
        # What was written long before the first validation is a config, and no model.
        return after.report.values if after and (before or is_final) else {}

    def start(self) -> None:
        """The command starts. What is older than this was put back from the checkpoint."""
        self._began = time.monotonic()

    def fields(self, latest: dict[str, Any], values: dict[str, Any]) -> tuple[dict[str, Any], bool, dict[str, Any]]:
        """A checkpoint's metrics, whether it is the best as far as is known here, and what later attempts need."""
        metrics = {name: value for name, value in latest.items() if name != self._metric} | values
        if improved := is_as_good(values.get(self._metric), self._best, self._mode):
            self._best = values[self._metric]
        watch = {"metric": self._metric, "mode": self._mode, "best": self._best, "training": self._training}
        return metrics, improved, watch | {"values": values}
