"""The training loop. Every decision in it is made from values that all ranks share."""

import math
import time
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import Any

from paceline.formats.figures import CURVES
from paceline.spec import TrainingSpec
from paceline_trainers.engine import checkpoints
from paceline_trainers.engine.batches import Splits
from paceline_trainers.engine.decisions import Decisions, Verdict
from paceline_trainers.engine.errors import TrainingError
from paceline_trainers.engine.group import Group
from paceline_trainers.engine.pace import Pace
from paceline_trainers.engine.reporter import Progress, Reporter, Saved, describe_scores
from paceline_trainers.engine.rig import Rig
from paceline_trainers.engine.scoring import Scoring
from paceline_trainers.engine.tally import diverged
from paceline_trainers.engine.trainer import Stateful, Trainer

CURVES_SECONDS = 2.0


class Ending(Enum):
    FINISHED = "finished"
    STOPPED = "stopped"


class Loop:
    """Trains what `build` makes, and writes checkpoints below `folder`. Each carries `code`, a zip."""

    def __init__(
        self,
        build: Callable[[], Trainer],
        spec: TrainingSpec,
        splits: Splits,
        folder: Path,
        *,
        group: Group | None = None,
        reporter: Reporter | None = None,
        description: dict[str, Any] | None = None,
        code: Path | None = None,
        own_code: bool = True,
    ) -> None:
        self._spec = spec = spec.model_copy(deep=True)
        self._folder = folder
        self._group = group = group or Group()
        self._reporter = reporter = reporter or Reporter()
        self.rig = rig = Rig(build, spec, splits, group, own_code, reporter, self._flags)
        self._run, self._tally = rig.run, rig.tally
        self._decisions = Decisions(spec, rig, validated=bool(splits.validation))
        self._scoring = Scoring(spec, rig, splits, group, reporter)
        self._writer = checkpoints.Writer(reporter, spec.model_dump(mode="json"), description or {}, code)
        self._pace = Pace(rig.run, group)
        self._saved_at = math.inf
        self._curves_at, self._curves_steps = 0.0, 0
        self._metrics: dict[str, float | None] = {}

    def train(self, resume: Path | None = None) -> Ending:
        if resume:
            self._restore(resume)
        else:
            self._count_parameters()
        try:
            ending = self._train()
            self._writer.wait()
        finally:
            self._writer.close()
            self._report_curves()  # also of a job that has diverged, whose user needs them most
        if ending is Ending.STOPPED and "out_of_time" in self._tally.flags:
            message = f"Stopped at step {self._run.step}, after its limit of {self._spec.time_limit_seconds:g} s."
            raise TrainingError("time_limit", f"{message} Resume it with a larger time_limit_seconds to go on.")
        return ending

    def _count_parameters(self) -> None:
        rig = self.rig
        trained = sum(each.numel() for optimizer in rig.optimizers.values() for each in optimizer.parameters)
        frozen = sum(each.numel() for part in rig.trainer.parts.values() for each in part.module.parameters()) - trained
        self._reporter.event(
            "model", f"{trained:,} parameters train" + (f", and {frozen:,} are frozen." if frozen else ".")
        )

    def _train(self) -> Ending:
        rig, run, tally = self.rig, self._run, self._tally
        policy, every = self._spec.checkpoint, self._spec.validate_every_steps
        self._pace.start()
        timing = self._group.stopwatch.timing
        self._saved_at = self._curves_at = time.monotonic()
        self._reporter.started(Progress(self._epoch, run.step, run.total_steps))
        first = run.step + 1
        while run.step < run.total_steps and not self._decisions.stopped:
            rig.step()
            if run.step == first and self._group.rank == 0:  # a step makes the optimizers' state
                self._writer.reserve(
                    rig.trainer.parts, [each.optimizer.state_dict() for each in rig.optimizers.values()]
                )
            if every and run.step % every == 0:
                with timing("validation"), rig.evaluating():
                    self._scoring.add_to_series(self._scoring.one_batch(run.step // every - 1))

            last, improved = run.step == run.total_steps, False
            epoch_is_whole = run.step % rig.steps_per_epoch == 0
            if epoch_is_whole or last:
                verdict = self._end_epoch(epoch_is_whole, last)
                last, improved = last or verdict.stop, verdict.improved
            due = bool(policy.every_steps and run.step % policy.every_steps == 0) or "checkpoint" in tally.flags
            due |= bool(epoch_is_whole and policy.every_epochs and self._epoch % policy.every_epochs == 0)
            # Routine checkpoints of weights that can no longer train would push the last good ones out.
            if last or improved or (due and not tally.is_skipping()) or tally.must_stop:
                with timing("checkpoints"):
                    self._checkpoint(improved)
            stopping = tally.must_stop and not last
            if progress := self._pace.progress(self._epoch, now=last or stopping):
                self._reporter.progress(progress)
                if (
                    time.monotonic() - self._curves_at > CURVES_SECONDS
                    and tally.series.whole_steps > self._curves_steps
                ):
                    self._report_curves()
            if stopping:
                return Ending.STOPPED
        return Ending.FINISHED

    @property
    def _epoch(self) -> int:
        """The epoch of the last step taken, from 1."""
        return max(1, math.ceil(self._run.step / self.rig.steps_per_epoch))

    def _flags(self) -> tuple[bool, bool, bool]:
        """This rank's wishes, in the order of FLAGS. They ride on the all-reduce. Rank 0 keeps the time."""
        limit, interval = self._spec.time_limit_seconds, self._spec.checkpoint.every_seconds
        timekeeper = self._group.rank == 0
        return (
            self._reporter.stop_requested(),
            bool(timekeeper and limit and self._pace.seconds >= limit),
            bool(timekeeper and interval and time.monotonic() - self._saved_at >= interval),
        )

    def _end_epoch(self, whole: bool, last: bool) -> Verdict:
        """Score the epoch, decide what follows from it, and report it."""
        rig, run = self.rig, self._run
        values = self._tally.epoch_values(rig.rates)
        with self._group.stopwatch.timing("validation"), rig.evaluating():
            self._scoring.add_to_series(scores := self._scoring.validate(self._epoch))
            run.enter("end_epoch", run.step)
            values |= {**scores, **(rig.trainer.end_epoch(run) or {})}
            verdict = self._decisions.after_epoch(self._epoch, values, whole)
            if last or verdict.stop:
                self._tally.check_last_updates()
            self._metrics = _plain(values)
            if not math.isfinite(values.get("val/loss", 0.0)):
                self._reporter.epoch(self._epoch, run.step, self._pace.epoch_seconds, self._metrics)
                raise diverged(f"at step {run.step} the validation loss is {values['val/loss']}")
            self._scoring.end_epoch(verdict.improved)
            tested_step, tested = self._scoring.test() if last or verdict.stop else (None, {})

        self._reporter.epoch(self._epoch, run.step, self._pace.epoch_seconds, _plain(values | tested))
        if tested:
            scored = f"On the test set, the best checkpoint, of step {tested_step}, has {describe_scores(tested)}."
            verdict.events.append(("tested", scored))
        if tested_step == run.step:
            self._metrics = _plain(values | tested)
        verdict.events += rig.trainer.notices(values).items()
        if advice := self._pace.advice():
            verdict.events.append(("advice", advice))
        for kind, message in verdict.events:
            self._reporter.event(kind, message, run.step)
        if whole:  # a job that ends within an epoch may be resumed for the rest of it
            self._tally.begin_epoch()
            self._pace.begin_epoch()
        return verdict

    def _report_curves(self) -> None:
        series = self._tally.series
        if self._group.rank == 0 and (curves := series.curves()).steps:
            self._reporter.figure(CURVES, curves.steps[-1], curves)
        self._curves_at, self._curves_steps = time.monotonic(), series.whole_steps

    def _checkpoint(self, improved: bool) -> None:
        rig, step = self.rig, self._run.step
        self._tally.catch_up()
        self._tally.flags.discard("checkpoint")
        own = {name: each.state_dict() for name, each in self._stateful().items()}
        checkpoints.check_weights(rig.trainer.parts, self._group, step)
        if self._group.rank == 0:
            folder = self._folder / f"step-{step}"
            saved = Saved(folder, self._epoch, step, rig.steps_per_epoch, self._pace.seconds, improved, self._metrics)
            with rig.averaged():
                self._writer.save(saved, rig.trainer.parts, rig.state_dict() | own | {"metrics": self._metrics})
        self._saved_at = time.monotonic()

    def _restore(self, folder: Path) -> None:
        state = checkpoints.load_state(folder)
        self.rig.restore(folder, state)
        self._metrics = state["metrics"]
        for name, each in self._stateful().items():
            each.load_state_dict(state[name])

    def _stateful(self) -> dict[str, Stateful]:
        return {"pace": self._pace, "decisions": self._decisions, "scoring": self._scoring}


def _plain(values: dict[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in sorted(values.items())}
