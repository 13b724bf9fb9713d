"""The training loop. Every decision in it is made from values that all ranks share."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import Any

import torch

from paceline.formats.checkpoint import CODE
from paceline.formats.figures import CURVES
from paceline.formats.lineage import Lineage
from paceline.spec import TrainingSpec
from paceline.spec.decisions import Decision, decided_between
from paceline_trainers.engine import checkpoints
from paceline_trainers.engine.batches import Splits
from paceline_trainers.engine.checkpoint_writer import CheckpointWriter
from paceline_trainers.engine.compile.compilers import cannot_go_on
from paceline_trainers.engine.compile.kernels import KernelFolders
from paceline_trainers.engine.decisions import EpochController, EpochDecision, assume_modes
from paceline_trainers.engine.distributed.group import Group
from paceline_trainers.engine.errors import TrainingError
from paceline_trainers.engine.evaluator import Evaluator
from paceline_trainers.engine.reporting.metrics import diverged
from paceline_trainers.engine.reporting.progress import ProgressTracker
from paceline_trainers.engine.reporting.reporter import Progress, Reporter, Saved, describe_scores
from paceline_trainers.engine.train_state import TrainState, resolve_precision
from paceline_trainers.engine.trainer import Stateful, Trainer

CURVES_SECONDS = 2.0


class Ending(Enum):
    FINISHED = "finished"
    STOPPED = "stopped"


def use_threads(threads: int) -> None:
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)


@contextmanager
def restoring_threads() -> Iterator[None]:
    """Leave the process with the threads that it had, whichever a job chooses."""
    before = torch.get_num_threads()
    try:
        yield
    finally:
        use_threads(before)


class Loop:
    """Trains the trainer that `build` makes, and writes checkpoints below `folder`.

    Each includes the zip `code`, and the files in `copies` under their keys. Compiled steps are kept in `kernels`.
    """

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
        copies: Mapping[str, Path] | None = None,
        own_code: bool = True,
        kernels: KernelFolders | None = None,
        lineage: Lineage | None = None,
    ) -> None:
        self._folder = folder
        self._group = group = group or Group()
        self._spec = spec = spec.model_copy(update={"precision": resolve_precision(spec, group.device)}, deep=True)
        self._reporter = reporter = reporter or Reporter()
        self.state = state = TrainState(build, spec, splits, group, own_code, reporter, self._flags, kernels)
        self._run, self._accumulator = state.run, state.accumulator
        given, self._warnings = spec.model_copy(deep=True), assume_modes(spec.watches())
        self._decided = decided_between(given, spec, "assumed, as the metric's name does not tell")
        self._asked_to_compile, spec.compile = spec.compile, bool(state.compiling.scope)
        self._controller = EpochController(spec, state, validated=bool(splits.validation))
        self._evaluator = Evaluator(spec, state, splits, group, reporter)
        copies = {**(copies or {}), **({CODE: code} if code else {})}
        self._writer = CheckpointWriter(
            reporter, spec.model_dump(mode="json"), description or {}, copies, group if state.sharded else None, lineage
        )
        self._writes = bool(state.sharded) or group.rank == 0
        self._tracker = ProgressTracker(state.run, group)
        self._saved_at = math.inf
        self._curves_at, self._curves_steps = 0.0, 0
        self._metrics: dict[str, float | None] = {}

    @restoring_threads()
    def train(self, resume: Path | None = None) -> Ending:
        """Train until the end or until asked to stop, from the start or from the checkpoint folder `resume`."""
        self._record_choices(resumes=bool(resume))
        if resume:
            self._restore(resume)
        else:
            if not self._spec.best and (best := self.state.trainer.best) and best.doubt:
                raise TrainingError("user_code", f"best.mode, in the spec or in the trainer's own `best`, {best.doubt}")
            self._reporter.event("model", self.state.describe_parameters())
            for warning in self._warnings:
                self._reporter.event("warning", warning)
        self._tracker.start()
        self._saved_at = self._curves_at = time.monotonic()
        self._reporter.started(Progress(self._epoch, self._run.step, self._run.total_steps))
        try:
            ending = self._train()
            if self.state.sharded:  # each rank writes its own shard
                self._writer.wait()
            if self.state.sharded or self._spec.shard_optimizer:  # the last thing that a rank did was to send to others
                self._group.finish()
            self._writer.wait()
        except Exception:  # the last report may be from many steps before
            step = max(self._run.step, self._accumulator.reached)
            self._reporter.progress(self._tracker.standing(self._epoch_of(step), step))
            raise
        finally:
            self._writer.close()
            self._report_curves()  # also of a job that has diverged, whose user needs them most
        if ending is Ending.STOPPED and "out_of_time" in self._accumulator.flags:
            message = f"Stopped at step {self._run.step}, after its limit of {self._spec.time_limit_seconds:g} s."
            raise TrainingError("time_limit", f"{message} Resume it with a larger time_limit_seconds to go on.")
        return ending

    def _record_choices(self, resumes: bool) -> None:
        choice = self.state.compiling
        if resumes and self._asked_to_compile is True and choice.lacks_compiler:
            raise cannot_go_on(choice.why)
        if self._spec.compile != self._asked_to_compile:
            gain = f"a job of this kind and length {'gains' if choice.scope else 'is not known to gain'} by it"
            self._decided["compile"] = Decision(value=self._spec.compile, reason=choice.why or gain)
        if self._decided:
            self._reporter.decided(self._decided)
        if choice.why and not resumes:
            what = "Only the networks are compiled, and not the whole step" if choice.scope else "The step runs eagerly"
            self._reporter.event("compile", f"{what}, as {choice.why}.")

    def _train(self) -> Ending:
        state, run, timing = self.state, self._run, self._group.stopwatch.timing
        every, first = self._spec.validate_every_steps, run.step + 1
        while run.step < run.total_steps and not self._controller.stopped:
            state.step()
            if run.step == first and self._writes:  # the optimizers have no state before a step
                optimizers = [each.state_dict() for each in state.optimizers.values() if not each.shards]
                self._writer.reserve(state.trainer.parts, optimizers)
            if every and run.step % every == 0:
                with timing("validation"), state.evaluating():
                    self._evaluator.validate_batch(run.step // every - 1)

            last, improved = run.step == run.total_steps, False
            epoch_is_complete = run.step % state.steps_per_epoch == 0
            if epoch_is_complete or last:
                decision = self._end_epoch(epoch_is_complete, last)
                last, improved = last or decision.stop, decision.improved
            if last or improved or self._checkpoint_is_due(epoch_is_complete):
                with timing("checkpoints"):
                    self._checkpoint(improved)
            stopping = self._accumulator.must_stop and not last
            self._report_progress(now=last or stopping)
            if stopping:
                return Ending.STOPPED
        return Ending.FINISHED

    def _checkpoint_is_due(self, epoch_is_complete: bool) -> bool:
        policy, accumulator = self._spec.checkpoint, self._accumulator
        due = bool(policy.every_steps and self._run.step % policy.every_steps == 0) or "checkpoint" in accumulator.flags
        due |= bool(epoch_is_complete and policy.every_epochs and self._epoch % policy.every_epochs == 0)
        # Routine checkpoints of weights that can no longer train would push the last good ones out.
        return (due and not accumulator.is_skipping()) or accumulator.must_stop

    @property
    def _epoch(self) -> int:
        """The epoch of the last step taken, from 1."""
        return self._epoch_of(self._run.step)

    def _epoch_of(self, step: int) -> int:
        return max(1, math.ceil(step / self.state.steps_per_epoch))

    def _flags(self) -> tuple[bool, bool, bool]:
        """This rank's FLAGS, which each update's all-reduce shares. Only rank 0 reads the clock."""
        limit, interval = self._spec.time_limit_seconds, self._spec.checkpoint.every_seconds
        timekeeper = self._group.rank == 0
        return (
            self._reporter.stop_requested(),
            bool(timekeeper and limit and self._tracker.seconds >= limit),
            bool(timekeeper and interval and time.monotonic() - self._saved_at >= interval),
        )

    def _end_epoch(self, is_complete: bool, last: bool) -> EpochDecision:
        """Score the epoch, decide what follows from it, and report it."""
        state, run = self.state, self._run
        values = self._accumulator.epoch_values(state.rates)
        with self._group.stopwatch.timing("validation"), state.evaluating():
            scores = self._evaluator.validate(self._epoch)
            run.enter("end_epoch", run.step)
            values |= {**scores, **state.end_epoch()}
            decision = self._controller.after_epoch(self._epoch, values, is_complete)
            if last or decision.stop:
                self._accumulator.check_last_updates()
            self._metrics = _finite_or_none(values)
            if not math.isfinite(values.get("val/loss", 0.0)):
                self._reporter.epoch(self._epoch, run.step, self._tracker.epoch_seconds, self._metrics)
                raise diverged(f"at step {run.step} the validation loss is {values['val/loss']}")
            self._evaluator.end_epoch(decision.improved)
            tested_step, tested = self._evaluator.test() if last or decision.stop else (None, {})

        self._reporter.epoch(self._epoch, run.step, self._tracker.epoch_seconds, _finite_or_none(values | tested))
        if tested:
            scored = f"On the test set, the best checkpoint, of step {tested_step}, has {describe_scores(tested)}."
            decision.events.append(("tested", scored))
        if tested_step == run.step:
            self._metrics = _finite_or_none(values | tested)
        decision.events += state.trainer.notices(values).items()
        decision.events += self._evaluator.closing_notices.items() if last or decision.stop else ()
        if advice := self._tracker.advice():
            decision.events.append(("advice", advice))
        for kind, message in decision.events:
            self._reporter.event(kind, message, run.step)
        if is_complete:  # a job that ends within an epoch may be resumed for the rest of it
            self._accumulator.begin_epoch()
            self._tracker.begin_epoch()
        return decision

    def _report_progress(self, now: bool) -> None:
        if progress := self._tracker.progress(self._epoch, now):
            self._reporter.progress(progress)
            has_grown = self._accumulator.series.whole_steps > self._curves_steps
            if has_grown and time.monotonic() - self._curves_at > CURVES_SECONDS:
                self._report_curves()

    def _report_curves(self) -> None:
        series = self._accumulator.series
        if self._group.rank == 0 and (curves := series.curves()).steps:
            self._reporter.figure(CURVES, curves.steps[-1], curves)
        self._curves_at, self._curves_steps = time.monotonic(), series.whole_steps

    def _checkpoint(self, improved: bool) -> None:
        state, step = self.state, self._run.step
        self._accumulator.catch_up()
        self._accumulator.flags.discard("checkpoint")
        own: dict[str, Any] = {name: each.state_dict() for name, each in self._stateful().items()}
        checkpoints.check_weights(state.trainer.parts, self._group, step)
        if self._writes:
            folder, seconds = self._folder / f"step-{step}", self._tracker.seconds
            best = self._controller.best_among(self._metrics)
            saved = Saved(folder, self._epoch, step, state.steps_per_epoch, seconds, improved, self._metrics, best)
            own |= {"threads": torch.get_num_threads()} if self._group.device.type == "cpu" else {}
            with state.averaged():
                self._writer.save(saved, state.trainer.parts, state.state_dict() | own | {"metrics": self._metrics})
        else:
            state.send_shards()
        self._saved_at = time.monotonic()

    def _restore(self, folder: Path) -> None:
        stored = checkpoints.load_state(folder, whole=not self.state.sharded)
        if "threads" in stored and self._group.device.type == "cpu":  # else it keeps all that it was given
            use_threads(stored["threads"])
        self.state.restore(folder, stored)
        self._metrics = stored["metrics"]
        for name, each in self._stateful().items():
            each.load_state_dict(stored[name])

    def _stateful(self) -> dict[str, Stateful]:
        """By their keys in state.pt."""
        return {"progress": self._tracker, "decisions": self._controller, "evaluator": self._evaluator}


def _finite_or_none(values: dict[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in sorted(values.items())}
