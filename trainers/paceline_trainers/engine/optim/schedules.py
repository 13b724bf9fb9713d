"""Learning-rate schedules. All but `plateau` are functions of the step alone, and so have nothing to save."""

import bisect
import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch

from paceline.spec.training import schedules as kinds
from paceline.spec.training.schedules import ScheduleSpec
from paceline_trainers.engine.errors import TrainingError

EPOCHS_TO_REHEARSE = 10_000

Settings = list[dict[str, Any]]
"""What a schedule sets in each parameter group."""


class Schedule:
    """Warm-up comes once, and the cycles share the steps after it. `blank` makes an optimizer with no real weights."""

    def __init__(
        self, spec: ScheduleSpec, steps_per_epoch: int, total_steps: int, blank: Callable[[], torch.optim.Optimizer]
    ) -> None:
        self.drops = 0
        """How many times a plateau has reduced the rate."""
        self._spec = spec
        self._steps_per_epoch = steps_per_epoch
        self._warmup = spec.warmup_steps or round(
            spec.warmup_fraction * total_steps + spec.warmup_epochs * steps_per_epoch
        )
        lengths = [spec.cycle_multiplier**n for n in range(spec.cycles)] if isinstance(spec, kinds.Cyclic) else [1]
        ends, rest = list(itertools.accumulate(lengths)), max(0, total_steps - self._warmup)
        self._ends = [self._warmup + round(rest * end / ends[-1]) for end in ends]
        self._peaks = [group["lr"] for group in blank().param_groups]
        self._torch = _TorchScheduler(spec, blank) if isinstance(spec, kinds.TorchSchedule) else None
        if self._torch:  # try it now, so that bad arguments fail before the first step
            longest = max(end - begin for begin, end in itertools.pairwise([0, *self._ends]))
            self._torch.at(min((min(longest, total_steps) - 1) // steps_per_epoch, EPOCHS_TO_REHEARSE))

    def at(self, step: int) -> Settings:
        """For step number `step`, from 0."""
        cycle = bisect.bisect_right(self._ends, step)
        restart = self._ends[cycle - 1] if cycle else 0
        epochs = (step - restart) / self._steps_per_epoch
        warmth = (step + 1) / self._warmup if step < self._warmup else 1.0
        if self._torch:
            return [each | {"lr": each["lr"] * warmth} for each in self._torch.at(math.floor(epochs))]
        begin = max(restart, self._warmup)
        done = (step - begin) / (self._ends[cycle] - begin) if step >= begin else 0.0
        factor = warmth * self._shape(done, epochs)
        return [{"lr": peak * factor} for peak in self._peaks]

    def _shape(self, done: float, epochs: float) -> float:
        """The share of the peak, after the share `done` of a cycle, and `epochs` after its start."""
        match spec := self._spec:
            case kinds.CosineSchedule():
                height = (1 + math.cos(math.pi * done)) / 2
            case kinds.LinearSchedule():
                height = 1 - done
            case kinds.TriangleSchedule():
                height = min(done / spec.peak_fraction, (1 - done) / (1 - spec.peak_fraction))
            case kinds.ExponentialSchedule():
                return float(spec.floor**done)
            case kinds.StepSchedule() if spec.at_epochs:
                return spec.factor ** sum(epochs >= at for at in spec.at_epochs)
            case kinds.StepSchedule():
                # Rounding first keeps the third drop of every 0.1 epochs at 0.3.
                return spec.factor ** math.floor(
                    round(epochs / spec.every_epochs if spec.every_epochs else 3 * done, 9)
                )
            case kinds.PlateauSchedule():
                return spec.factor**self.drops
            case _:
                return 1.0
        return spec.floor + (1 - spec.floor) * height


class _TorchScheduler:
    """A torch scheduler as a function of the epoch. It drives a blank optimizer, and is rebuilt to go back."""

    def __init__(self, spec: kinds.TorchSchedule, blank: Callable[[], torch.optim.Optimizer]) -> None:
        self._spec = spec
        self._blank = blank
        self._scheduler: Any = None

    def at(self, epoch: int) -> Settings:
        if self._scheduler is None or epoch != self._scheduler.last_epoch:
            self._go_to(epoch)
        groups = self._scheduler.optimizer.param_groups
        return [{key: group[key] for key in ("lr", "momentum", "betas") if key in group} for group in groups]

    def _go_to(self, epoch: int) -> None:
        name = self._spec.name
        try:
            with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
                if self._scheduler is None or epoch < self._scheduler.last_epoch:
                    self._scheduler = getattr(torch.optim.lr_scheduler, name)(self._blank(), **self._spec.args)
                while self._scheduler.last_epoch < epoch:
                    self._scheduler.step()
        except (ValueError, ArithmeticError) as error:
            raise TrainingError("user_code", f"schedule: {name}, stepped once an epoch, fails: {error}") from error
