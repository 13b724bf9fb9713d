"""The user's own Trainer."""

from torch import nn

from paceline.spec import JobSpec
from paceline.spec.families.supervised import CustomSpec, SupervisedSpec
from paceline_trainers.data.description import Description
from paceline_trainers.engine import Trainer
from paceline_trainers.families.family import Family
from paceline_trainers.families.predictor import Predictor
from paceline_trainers.families.supervised.scorer import TaskScorer
from paceline_trainers.families.supervised.tasks import TASKS
from paceline_trainers.own_code import call_factory


class _CustomPredictor(Predictor):
    needs_state = True  # it may predict with a moving average

    def scorer(self, max_new_tokens: int | None) -> TaskScorer | None:
        if not self.target:
            return None
        return TaskScorer(self, TASKS[self.target.task](SupervisedSpec(kind="supervised"), self.data, nn.Module()))


def _build(options: CustomSpec, data: Description) -> Trainer:
    return call_factory(options, Trainer, data)  # type: ignore[type-abstract]


def _resolve(spec: JobSpec, options: CustomSpec, data: Description) -> JobSpec:
    return spec.replace(trainer=options.fill(task=data.target.task)) if data.target else spec


FAMILY = Family(_build, _resolve, predictor=_CustomPredictor)
