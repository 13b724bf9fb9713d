"""Scores predictions of classes, labels or numbers with the task that scores a training job's test set."""

from collections.abc import Mapping, Sequence

import torch

from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.inference import Fetched
from paceline_trainers.data.truths import Truths, read_truths
from paceline_trainers.engine import Batch, Source
from paceline_trainers.families.predictor import Predictor
from paceline_trainers.families.scorer import RowScorer
from paceline_trainers.families.supervised.tasks import SupervisedTask


class TaskScorer(RowScorer):
    def __init__(self, predictor: Predictor, task: SupervisedTask) -> None:
        self._predictor, self._task, self._target = predictor, task, task.target
        if task.target.task == "classification" or task.target.separator:
            self.verbatim = predictor.spec.data.targets

    def truths(self, dataset: Fetched, source: Source | None) -> Truths | None:
        predictor, own = self._predictor, self._predictor.preprocessor
        resize = own.resize if own else None
        return read_truths(dataset, source, predictor.spec.data, predictor.data.inputs, self._target, resize)

    @torch.no_grad()
    def evaluate(self, source: Source, rows: range, truths: Truths) -> tuple[NumpyArray, Batch]:
        with self._predictor.seat.computing():
            logits = self._predictor.logits(source, torch.arange(rows.start, rows.stop))
            outputs = self._target.finish(logits).cpu().numpy()
        known, targets = torch.from_numpy(truths.known), torch.from_numpy(truths.values)
        return outputs, self._task.evaluate(logits.float().cpu()[known], targets[known])

    def score(self, parts: Sequence[Batch]) -> Mapping[str, float]:
        if self._target.separator and not any(each.target.any() for each in parts):
            return {}  # an empty cell is a row without labels, but a column of them is one that was not filled in
        return self._task.score(parts)
