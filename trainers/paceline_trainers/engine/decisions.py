"""What an epoch's metrics decide: which checkpoint is the best, when a rate drops, and when to stop early."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from paceline.spec import TrainingSpec
from paceline.spec.fields import unknown
from paceline.spec.schedules import PlateauSchedule
from paceline.spec.watches import BestSpec, WatchSpec, stand_in
from paceline_trainers.engine.batches import Rows, Splits
from paceline_trainers.engine.errors import TrainingError
from paceline_trainers.engine.rig import Rig


class Watch:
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
        self._sign = -1 if (spec.mode or source.mode) == "max" else 1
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
class Verdict:
    improved: bool = False
    stop: bool = False
    events: list[tuple[str, str]] = field(default_factory=list)


class Decisions:
    def __init__(self, spec: TrainingSpec, rig: Rig, validated: bool) -> None:
        self._spec = spec
        self._rig = rig
        self._validated = validated
        self._stopped_short_of: int | None = None
        """If the job has stopped early, the steps that it was to take."""
        best = spec.best or rig.trainer.best
        self._best = Watch("best", best, None) if best else None
        early = spec.early_stopping
        self._early = Watch("early_stopping", early, best, delta=early.min_delta) if early else None
        self._plateaus: dict[str, tuple[PlateauSchedule, Watch]] = {}
        for name, optimizer in rig.optimizers.items():
            if isinstance(schedule := optimizer.spec.schedule, PlateauSchedule):
                own_loss = BestSpec(metric=f"{rig.tally.prefixes[name]}loss")
                default = best if best and len(rig.optimizers) == 1 else own_loss
                path = "schedule" if schedule is spec.schedule else f"parts.{name}.schedule"
                self._plateaus[name] = schedule, Watch(path, schedule, default, share=schedule.threshold)

    @property
    def stopped(self) -> bool:
        return self._stopped_short_of is not None

    def _watches(self) -> list[Watch]:
        return [*filter(None, (self._best, self._early)), *(watch for _, watch in self._plateaus.values())]

    def _required(self) -> list[Watch]:
        """Those whose metric must exist. Where that of the best checkpoint may be missing, the latest is the best."""
        return [each for each in self._watches() if each is not self._best or (self._spec.best and self._validated)]

    def _missing(self, names: Collection[str]) -> list[Watch]:
        return [watch for watch in self._required() if not watch.name_among(names, self._validated)]

    def rehearse(self, splits: Splits) -> None:
        """Refuse a metric that the trainer does not report. Only running it can tell, so this uses up the rig."""
        rig, values = self._rig, dict[str, float]()
        while rig.run.step < min(rig.steps_per_epoch, rig.run.total_steps):
            rig.step()
            values = {} if rig.tally.is_skipping() else rig.tally.epoch_values(rig.rates)
            if values and not any(watch.metric.startswith("train/") for watch in self._missing(values)):
                break
        if values and self._missing(values):
            with rig.evaluating():
                values |= rig.score("val", Rows.of(splits.validation))[0] if splits.validation else {}
                if source := splits.validation or splits.train:
                    values |= rig.review("val" if splits.validation else "train", source)[0]
                self._check([*values, *(rig.trainer.end_epoch(rig.run) or {})])

    def _check(self, names: Collection[str]) -> None:
        for watch in self._missing(names):
            fault = unknown("metric", watch.metric, sorted(names))
            raise TrainingError("user_code", f"{watch.path}.metric: the trainer reports {fault}")

    def after_epoch(self, epoch: int, values: Mapping[str, float], whole: bool) -> Verdict:
        """Only whole epochs try the patience, as a job that ends within one may be resumed for the rest of it."""
        self._check(values)

        def observe(watch: Watch) -> bool:
            return watch.observe(values.get(watch.name_among(values, self._validated) or "", math.nan))

        def stall(watch: Watch) -> str:
            since = f"{watch.stalled} epoch{'s' * (watch.stalled > 1)}"
            return f"{watch.name_among(values, self._validated)} has not improved for {since}"

        verdict = Verdict(improved=bool(self._best and observe(self._best)))
        causes = []
        for name, (plateau, watch) in self._plateaus.items() if whole else ():
            schedule = self._rig.schedules[name]
            if observe(watch) or watch.stalled <= plateau.patience:
                continue
            if schedule.drops < plateau.drops:
                schedule.drops += 1
                drop = f'the rate of "{name}" drops to {plateau.factor**schedule.drops:.3g} of its peak'
                verdict.events.append(("rate_dropped", f"After epoch {epoch} {drop}: {stall(watch)}."))
                watch.stalled = 0
            elif plateau.stop:
                causes.append(f'{stall(watch)}, and the rate of "{name}" has had its last drop')
        early = self._spec.early_stopping
        if whole and early and self._early and not observe(self._early) and self._early.stalled >= early.patience:
            causes.append(stall(self._early))
        run = self._rig.run
        if causes and run.step < run.total_steps:
            verdict.stop, self._stopped_short_of = True, run.total_steps
            verdict.events.append(("stopped_early", f"Stopping early, after epoch {epoch}: {causes[0]}."))
        return verdict

    def state_dict(self) -> dict[str, Any]:
        return {
            "watches": [[watch.best, watch.stalled] for watch in self._watches()],
            "drops": {name: schedule.drops for name, schedule in self._rig.schedules.items()},
            "stopped_short_of": self._stopped_short_of,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # A job that stopped early goes on, with new patience, only if its user has given it another length.
        extended = state["stopped_short_of"] not in (None, self._rig.run.total_steps)
        self._stopped_short_of = None if extended else state["stopped_short_of"]
        for watch, (best, stalled) in zip(self._watches(), state["watches"], strict=True):
            watch.best, watch.stalled = best, 0 if extended else stalled
        for name, schedule in self._rig.schedules.items():
            schedule.drops = state["drops"][name]
