"""What an epoch's metrics decide: which checkpoint is the best, when a rate drops, and when to stop early."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from paceline.errors import unknown
from paceline.spec import TrainingSpec
from paceline.spec.training.schedules import PlateauSchedule
from paceline.spec.training.watches import BestSpec, WatchSpec, assumed_mode, stand_in
from paceline_trainers.engine.batches import Rows, Splits
from paceline_trainers.engine.errors import TrainingError
from paceline_trainers.engine.train_state import TrainState


def assume_modes(watches: Mapping[tuple[str, ...], WatchSpec | None]) -> list[str]:
    """Fill in each `mode` that its metric's name left in doubt, and return a warning for each."""
    warnings = []
    for path, watch in watches.items():
        if watch and watch.metric and not watch.mode:
            watch.mode = assumed_mode(watch.metric)
            warnings.append(
                f'The name "{watch.metric}" does not say whether higher or lower is better, so '
                f"{'higher' if watch.mode == 'max' else 'lower'} counts as better. "
                f"Set {'.'.join(path)}.mode to max or min."
            )
    return warnings


class MetricMonitor:
    """A metric's best value so far, and the epochs since. An improvement is more than `delta` + `share` of the best."""

    def __init__(
        self, path: str, spec: WatchSpec, default: BestSpec | None, delta: float = 0, share: float = 0
    ) -> None:
        if not (source := spec if spec.metric else default) or not source.metric:
            raise TrainingError("user_code", f"{path}.metric: is required, as the trainer has no best metric")
        self.path = path
        self.metric = source.metric
        self.best: float | None = None
        self.stalled = 0
        self.mode = spec.mode or source.mode or assumed_mode(self.metric)
        self._sign = -1 if self.mode == "max" else 1
        self._delta = delta
        self._share = share

    def name_among(self, names: Collection[str], validated: bool) -> str | None:
        name = self.metric if validated or self.metric in names else stand_in(self.metric)
        return name if name in names else None

    def observe(self, value: float) -> bool:
        margin = self._delta + self._share * abs(self.best or 0)
        improved = math.isfinite(value) and (self.best is None or self._sign * (self.best - value) > margin)
        self.best, self.stalled = (value, 0) if improved else (self.best, self.stalled + 1)
        return improved


@dataclass
class EpochDecision:
    improved: bool = False
    stop: bool = False
    events: list[tuple[str, str]] = field(default_factory=list)


class EpochController:
    """Does the work of Lightning's ModelCheckpoint and EarlyStopping, and of torch's ReduceLROnPlateau."""

    def __init__(self, spec: TrainingSpec, state: TrainState, validated: bool) -> None:
        self._spec = spec
        self._state = state
        self._validated = validated
        self._stopped_short_of: int | None = None
        """If the job has stopped early, the steps that it was to take."""
        best = spec.best or state.trainer.best
        self._best = MetricMonitor("best", best, None) if best else None
        early = spec.early_stopping
        self._early = MetricMonitor("early_stopping", early, best, delta=early.min_delta) if early else None
        self._plateaus: dict[str, tuple[PlateauSchedule, MetricMonitor]] = {}
        for name, optimizer in state.optimizers.items():
            if isinstance(schedule := optimizer.spec.schedule, PlateauSchedule):
                own_loss = BestSpec(metric=f"{state.accumulator.prefixes[name]}loss")
                default = best if best and len(state.optimizers) == 1 else own_loss
                path = "schedule" if schedule is spec.schedule else f"parts.{name}.schedule"
                self._plateaus[name] = schedule, MetricMonitor(path, schedule, default, share=schedule.threshold)

    @property
    def stopped(self) -> bool:
        return self._stopped_short_of is not None

    def best_among(self, names: Collection[str]) -> BestSpec | None:
        name = self._best and self._best.name_among(names, self._validated)
        return BestSpec(metric=name, mode=self._best.mode) if self._best and name else None

    def _monitors(self) -> list[MetricMonitor]:
        return [*filter(None, (self._best, self._early)), *(monitor for _, monitor in self._plateaus.values())]

    def _required(self) -> list[MetricMonitor]:
        """The monitors whose metric must exist. If an optional best metric is missing, the latest epoch is the best."""
        return [each for each in self._monitors() if each is not self._best or (self._spec.best and self._validated)]

    def _missing(self, names: Collection[str]) -> list[MetricMonitor]:
        return [monitor for monitor in self._required() if not monitor.name_among(names, self._validated)]

    def rehearse(self, splits: Splits) -> None:
        """Refuse a metric that the trainer does not report. Only training can tell, so use a throwaway state."""
        state, values = self._state, dict[str, float]()
        while state.run.step < min(state.steps_per_epoch, state.run.total_steps):
            state.step()
            values = {} if state.accumulator.is_skipping() else state.accumulator.epoch_values(state.rates)
            if values and not any(monitor.metric.startswith("train/") for monitor in self._missing(values)):
                break
        if values and self._missing(values):
            with state.evaluating():
                values |= state.score("val", Rows.of(splits.validation))[0] if splits.validation else {}
                if source := splits.validation or splits.train:
                    values |= state.review("val" if splits.validation else "train", source)[0]
                self._check([*values, *state.end_epoch()])

    def _check(self, names: Collection[str]) -> None:
        for monitor in self._missing(names):
            fault = unknown("metric", monitor.metric, sorted(names))
            raise TrainingError("user_code", f"{monitor.path}.metric: the trainer reports {fault}")

    def after_epoch(self, epoch: int, values: Mapping[str, float], is_complete: bool) -> EpochDecision:
        """Patience counts only complete epochs, as a job that ends within one may be resumed for the rest of it."""
        self._check(values)

        def observe(monitor: MetricMonitor) -> bool:
            return monitor.observe(values.get(monitor.name_among(values, self._validated) or "", math.nan))

        def stall(monitor: MetricMonitor) -> str:
            since = f"{monitor.stalled} epoch{'s' * (monitor.stalled > 1)}"
            return f"{monitor.name_among(values, self._validated)} has not improved for {since}"

        decision = EpochDecision(improved=bool(self._best and observe(self._best)))
        causes = []
        for name, (plateau, monitor) in self._plateaus.items() if is_complete else ():
            schedule = self._state.schedules[name]
            if observe(monitor) or monitor.stalled <= plateau.patience:
                continue
            if schedule.drops < plateau.drops:
                schedule.drops += 1
                drop = f'the rate of "{name}" drops to {plateau.factor**schedule.drops:.3g} of its peak'
                decision.events.append(("rate_dropped", f"After epoch {epoch} {drop}: {stall(monitor)}."))
                monitor.stalled = 0
            elif plateau.stop:
                causes.append(f'{stall(monitor)}, and the rate of "{name}" has had its last drop')
        early = self._spec.early_stopping
        if is_complete and early and self._early and not observe(self._early) and self._early.stalled >= early.patience:
            causes.append(stall(self._early))
        run = self._state.run
        if causes and run.step < run.total_steps:
            decision.stop, self._stopped_short_of = True, run.total_steps
            decision.events.append(("stopped_early", f"Stopping early, after epoch {epoch}: {causes[0]}."))
        return decision

    def state_dict(self) -> dict[str, Any]:
        return {
            "watches": [[monitor.best, monitor.stalled] for monitor in self._monitors()],
            "drops": {name: schedule.drops for name, schedule in self._state.schedules.items()},
            "stopped_short_of": self._stopped_short_of,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # A job that stopped early goes on, with new patience, only if its user has given it another length.
        extended = state["stopped_short_of"] not in (None, self._state.run.total_steps)
        self._stopped_short_of = None if extended else state["stopped_short_of"]
        for monitor, (best, stalled) in zip(self._monitors(), state["watches"], strict=True):
            monitor.best, monitor.stalled = best, 0 if extended else stalled
        for name, schedule in self._state.schedules.items():
            schedule.drops = state["drops"][name]
