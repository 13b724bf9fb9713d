"""Scores a job on the rows that it does not train on, and reports the trainer's figures for them."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from paceline.spec import TrainingSpec
from paceline_trainers.engine.batches import Batch, Rows, Source, Splits, at_random
from paceline_trainers.engine.distributed.group import Group
from paceline_trainers.engine.distributed.slices import cut_like, local, own_part
from paceline_trainers.engine.randomness import BatchSampler
from paceline_trainers.engine.reporting.reporter import Reporter
from paceline_trainers.engine.train_state import TrainState


class Evaluator:
    """Its methods are called while the train state is `evaluating`."""

    def __init__(self, spec: TrainingSpec, state: TrainState, splits: Splits, group: Group, reporter: Reporter) -> None:
        self._state = state
        self._splits = splits
        self._draws_figures = group.rank == 0
        self._reporter = reporter
        self._sampler = BatchSampler(spec.seed, len(splits.validation or ()), spec.batch_size)
        self._outputs = Batch()
        # Kept only for a test set. Each checkpoint holds them, as the best may come from an earlier attempt.
        self._best_weights: dict[str, Tensor] = {}
        self._best_step = 0
        self.closing_notices: dict[str, str] = {}
        """What the trainer has to say of the best checkpoint, by the kind of event."""

    def validate_batch(self, number: int) -> None:
        """Add the scores of the n-th validation batch to the curves. Batches come in shuffled passes."""
        if validation := self._splits.validation:
            with self._state.averaged():
                self._add_to_curves(self._state.score("val_batch", Rows(validation, self._sampler.batch(number)))[0])

    def validate(self, epoch: int) -> dict[str, float]:
        state, validation, scores = self._state, self._splits.validation, dict[str, float]()
        if not (source := validation or self._splits.train):
            return {}
        with state.averaged():
            if validation:
                scores, self._outputs = state.score("val", Rows.of(validation))
            more, figures = state.review("val" if validation else "train", at_random(source))
        # Figures are kept for every epoch up to 100, for every tenth up to 1,000, and so on.
        kept = [f"-epoch-{epoch:03}"] if epoch % 10 ** max(0, len(str(epoch)) - 2) == 0 else []
        for name, figure in figures.items() if self._draws_figures else ():
            for suffix in ("", *kept):
                self._reporter.figure(name + suffix, state.run.step, figure)
        self._add_to_curves(scores := scores | more)
        return scores

    def end_epoch(self, improved: bool) -> None:
        """Update the best checkpoint's weights and figures. Until an epoch has improved, the latest is the best."""
        outputs, self._outputs = self._outputs, Batch()
        if self._best_step and not improved:
            return
        with self._state.averaged():
            if improved:
                self._best_step = self._state.run.step
                self._best_weights = self._copy_of_weights() if self._splits.test else {}
            if self._splits.validation:
                self._report_figures("val", outputs, self._splits.validation, self._state.run.step)
                self.closing_notices = dict(self._state.trainer.closing_notices(outputs, "validation"))

    def test(self) -> tuple[int, dict[str, float]]:
        """The step of the best checkpoint, and its scores."""
        state, step = self._state, self._best_step or self._state.run.step
        if not self._splits.test:
            return step, {}
        with state.averaged():
            latest = self._copy_of_weights()
            self._load_weights(self._best_weights or latest)
            scores, outputs = state.score("test", Rows.of(self._splits.test))
            self._report_figures("test", outputs, self._splits.test, step)
            self.closing_notices = dict(state.trainer.closing_notices(outputs, "test"))
            scores |= state.review("test", self._splits.test)[0]
            self._load_weights(latest)
        return step, scores

    def _add_to_curves(self, scores: Mapping[str, float]) -> None:
        for name, value in scores.items():
            if math.isfinite(value):
                self._state.accumulator.series.add(self._state.run.step - 1, name, value)

    def _copy_of_weights(self) -> dict[str, Tensor]:
        weights = self._state.modules.state_dict().items()
        omitted = {f"{at}.{key}" for at, part in enumerate(self._state.trainer.parts.values()) for key in part.omitted}
        return {key: cut_like(local(each).to("cpu", copy=True), each) for key, each in weights if key not in omitted}

    def _load_weights(self, weights: Mapping[str, Tensor]) -> None:
        for key, live in self._state.modules.state_dict().items():
            if key in weights:
                local(live).copy_(local(weights[key]))

    def _report_figures(self, prefix: str, outputs: Batch, source: Source, step: int) -> None:
        with self._state.gathered():
            figures = self._state.trainer.figures(outputs, source) if self._draws_figures else {}
        for name, figure in figures.items():
            self._reporter.figure(f"{prefix}-{name}", step, figure)

    def state_dict(self) -> dict[str, Any]:
        return {"best_step": self._best_step, "best_weights": self._best_weights, "notices": self.closing_notices}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best_step, self._best_weights = state["best_step"], state["best_weights"]
        for key, live in self._state.modules.state_dict().items() if self._state.sharded else ():
            if key in self._best_weights:
                self._best_weights[key] = cut_like(own_part(self._best_weights[key], live).clone(), live)
        self.closing_notices = state["notices"]
