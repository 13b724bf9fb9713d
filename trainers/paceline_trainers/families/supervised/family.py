"""Supervised learning: classes or labels by cross-entropy, and standardised numbers by squared error."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from paceline.formats.figures import Figure
from paceline.formats.files.streams import DataError
from paceline.spec import JobSpec
from paceline.spec.families.kind import KindSpec
from paceline.spec.families.supervised import SupervisedSpec
from paceline.spec.training.networks import AutoNetwork, TabularSpec
from paceline.spec.training.pretrained import PretrainedSpec
from paceline_trainers.data.advice import advice_on_target
from paceline_trainers.data.description import Description
from paceline_trainers.data.rows import RowLoader
from paceline_trainers.engine import Batch, Losses, Part, Run, Source, Splits, Trainer, TrainingError
from paceline_trainers.families.family import Family
from paceline_trainers.families.predictor import Predictor
from paceline_trainers.families.supervised.scorer import TaskScorer
from paceline_trainers.families.supervised.table_defaults import choose_tabular, size_job
from paceline_trainers.families.supervised.tabular import tabular
from paceline_trainers.families.supervised.tasks import TASKS, Labelling
from paceline_trainers.families.supervised.thresholds import threshold_of
from paceline_trainers.networks import Chosen, build_network, choose_network


def _choose(spec: SupervisedSpec, data: Description) -> Chosen | TabularSpec:
    network = spec.network
    assert not isinstance(network, PretrainedSpec)
    if isinstance(network, TabularSpec) or (data.tabular and isinstance(network, AutoNetwork)):
        return choose_tabular(network, data)
    return choose_network(network, data.shape, data.train_rows)


class Supervised(Trainer):
    traceable = True

    def __init__(self, spec: SupervisedSpec, data: Description) -> None:
        assert data.target
        self.spec, self.data, self.target = spec, data, data.target
        self.is_ensemble = False
        self.parts = {"model": self.build()}
        self.network: nn.Module = self.parts["model"].module
        self.task = TASKS[self.target.task](spec, data, self.network)
        self.state = {"class_weights": self.task.weights} if self.task.weights else {}

    def build(self) -> Part:
        data = self.data
        if isinstance(network := _choose(self.spec, data), TabularSpec):
            assert data.tabular
            self.is_ensemble = True
            return Part(tabular(network, data.tabular, data.outputs))
        return Part(build_network(network, data.shape, data.outputs))

    def step(self, run: Run) -> None:
        run.update(self.objective, run.draw())

    def predict(self, batch: Batch) -> Tensor:
        outputs: Tensor = self.network(batch.inputs).float()
        if self.is_ensemble:
            return self.task.pool(outputs)
        if outputs.shape != (expected := (batch.inputs.shape[0], self.target.outputs)):
            if outputs.dim() == 1 == self.target.outputs:
                return outputs.unsqueeze(1)
            raise TrainingError(
                "user_code", f"the network gives the shape {tuple(outputs.shape)}, and must give {expected}"
            )
        return outputs

    def objective(self, chunk: Batch) -> Losses:
        if not self.is_ensemble:
            return self.task.losses(self.predict(chunk), chunk.targets)
        members = self.network(chunk.inputs).float()  # each learns by itself, which keeps them apart
        return self.task.losses(members.flatten(0, 1), torch.cat([chunk.targets] * len(members)))

    def evaluate(self, batch: Batch) -> Mapping[str, Tensor]:
        return self.task.evaluate(self.predict(batch), batch.targets)

    def fit_to_validation(self, outputs: Batch) -> None:
        if self.spec.threshold == "auto" and isinstance(self.task, Labelling):
            self.task.choose_threshold(outputs)

    def score(self, outputs: Batch) -> Mapping[str, float]:
        return self.task.score([outputs])

    def figures(self, outputs: Batch, source: Source) -> Mapping[str, Figure]:
        return self.task.figures(outputs, source)

    def closing_notices(self, outputs: Batch, role: str) -> Mapping[str, str]:
        groups = self.data.held_out.groups if self.data.held_out and role == "validation" else None
        return self.task.compare(outputs, groups or outputs.rows).event(f"{outputs.rows:,} {role} rows")


class SupervisedLoader(RowLoader):
    def describe(self, spec: JobSpec, options: KindSpec) -> Description:
        data = super().describe(spec, options)
        assert isinstance(options, SupervisedSpec)
        self._advice = advice_on_target(options, data)
        return data

    def load(self, spec: JobSpec, options: KindSpec) -> Splits:
        splits = super().load(spec, options)
        if getattr(options, "threshold", None) == "auto" and not splits.validation:
            raise DataError("trainer.threshold: `auto` needs validation rows, and there are too few; give a number")
        for message in self._advice:
            self.context.reporter.event("warning", message)
        return splits


class SupervisedPredictor(Predictor):
    trainer: Supervised

    def scorer(self, max_new_tokens: int | None) -> TaskScorer:
        return TaskScorer(self, self.trainer.task)

    @property
    def threshold(self) -> Tensor | None:
        return threshold_of(self.trainer.parts["model"].module)


def _resolve(spec: JobSpec, options: SupervisedSpec, data: Description) -> JobSpec:
    return spec.replace(trainer=options.replace(network=_choose(options, data), task=data.target and data.target.task))


FAMILY = Family(Supervised, _resolve, SupervisedLoader, SupervisedPredictor, backbone="model.", defaults=size_job)
