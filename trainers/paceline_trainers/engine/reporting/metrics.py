"""Averages training metrics over an epoch, and detects divergence. It sees only values that all ranks share."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.spec import PartSpec
from paceline_trainers.engine.errors import TrainingError
from paceline_trainers.engine.reporting.series import Series

FLAGS = ("stop", "out_of_time", "checkpoint")


@dataclass
class UpdateResult:
    """One update's results, on their way from the device.

    `values` holds the flags, the denominator, each part's loss, each metric, and then for each part its
    gradient's norm, whether its step was safe to take, and whether its gate was open. It is a tensor if it is on a GPU.
    """

    step: int
    rows: int
    parts: Sequence[str]
    rates: Sequence[Mapping[str, float]]
    metrics: Sequence[str]
    gated: bool
    values: Tensor | list[float]
    arrived: torch.cuda.Event | None = None

    def __post_init__(self) -> None:
        if isinstance(self.values, Tensor):
            self.values = self.values.to("cpu", non_blocking=True)
            self.arrived = torch.cuda.Event()
            self.arrived.record()


class MetricAccumulator:
    def __init__(self, rules: Mapping[str, PartSpec], max_skips: int) -> None:
        """`rules` has each part's settings, by its name."""
        self.flags: set[str] = set()
        self.series = Series()
        self.reached = 0
        """The last step, from 1, whose results this attempt has seen."""
        self.prefixes = {part: "train/" if len(rules) == 1 else f"train/{part}/" for part in rules}
        self._rules = rules
        self._max_skips = max_skips
        self._pending: deque[UpdateResult] = deque()
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._skipped: dict[str, int] = {}
        self._skips_in_a_row = dict.fromkeys(rules, 0)
        self._last_skip = ""

    def add(self, update: UpdateResult) -> None:
        self._pending.append(update)

    def catch_up(self, before_step: float = math.inf) -> None:
        """Count the updates of earlier steps. Staying a step behind spares the host a wait for the GPU."""
        while self._pending and self._pending[0].step < before_step:
            self._count(self._pending.popleft())

    def _count(self, update: UpdateResult) -> None:
        if update.arrived:
            update.arrived.synchronize()
        values = iter(update.values.tolist() if isinstance(update.values, Tensor) else update.values)
        self.flags.update(flag for flag in FLAGS if next(values))
        denominator = next(values)
        losses = [next(values) for _ in update.parts]
        metrics = [next(values) for _ in update.metrics]
        step, self.reached = update.step, update.step + 1
        for part, loss, rates in zip(update.parts, losses, update.rates, strict=True):
            norm, sound, wanted = next(values), next(values), next(values)
            prefix = self.prefixes[part]
            if math.isfinite(loss + norm):
                self._add(step, f"{prefix}loss", loss, denominator * update.rows)
                self._add(step, f"{prefix}grad_norm", norm, 1)
                if clip_norm := self._rules[part].clip_norm:
                    self._add(step, f"{prefix}clipped_grad_norm", min(norm, clip_norm), 1)
            if update.gated:
                self._add(step, f"{prefix}rested", 1 - wanted, 1)
            for name, rate in rates.items():
                self.series.add(step, prefix + name, rate)
            self.series.add(step, f"{prefix}skipped", not sound)
            self._skipped[part] = self._skipped.get(part, 0) + (not sound)
            self._skips_in_a_row[part] = 0 if sound else self._skips_in_a_row[part] + 1
            if not sound:
                self._last_skip = f'at step {step + 1}, "{part}" had loss {loss:g} and gradient norm {norm:g}'
                if math.isfinite(loss + norm):
                    self._last_skip += ", which is above skip_norm"
                if self._skips_in_a_row[part] >= self._max_skips:
                    raise diverged(f"{self._max_skips} updates in a row were skipped; {self._last_skip}")
        if math.isfinite(sum(losses)):
            for name, value in zip(update.metrics, metrics, strict=True):
                self._add(step, f"train/{name}", value, update.rows)

    def _add(self, step: int, name: str, value: float, weight: float) -> None:
        total = self._sums[name]
        total[0] += value * weight
        total[1] += weight
        self.series.add(step, name, value, weight)

    def epoch_values(self, rates: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
        """The means so far. Raises if a part has not had one finite update in this epoch."""
        self.catch_up()
        values = {name: total / weight if weight else math.nan for name, (total, weight) in self._sums.items()}
        for part, skipped in self._skipped.items():
            prefix = self.prefixes[part]
            if f"{prefix}loss" not in values:
                raise diverged(f"no update of this epoch was finite; {self._last_skip}")
            values |= {prefix + name: value for name, value in {**rates[part], "skipped": float(skipped)}.items()}
        return values

    @property
    def must_stop(self) -> bool:
        return "stop" in self.flags or "out_of_time" in self.flags

    def is_skipping(self) -> bool:
        """Whether a part's latest update was skipped."""
        self.catch_up()
        return any(self._skips_in_a_row.values())

    def check_last_updates(self) -> None:
        """Raise if the job ends on several skipped updates in a row, even if they are fewer than `max_skips`."""
        if max(self._skips_in_a_row.values()) > 1:
            raise diverged(f"the job's last updates were skipped; {self._last_skip}")

    def begin_epoch(self) -> None:
        self._sums.clear()
        self._skipped.clear()

    def state_dict(self) -> dict[str, Any]:
        self.catch_up()
        return {
            "sums": dict(self._sums),
            "skipped": self._skipped,
            "skips_in_a_row": self._skips_in_a_row,
            "last_skip": self._last_skip,
            "series": self.series.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sums.update(state["sums"])
        self._skipped, self._skips_in_a_row = state["skipped"], state["skips_in_a_row"]
        self._last_skip = state["last_skip"]
        self.series.load_state_dict(state["series"])


def diverged(evidence: str) -> TrainingError:
    return TrainingError("diverged", f"Training diverged: {evidence}. Try a lower optimizer.lr, or set clip_norm.")
