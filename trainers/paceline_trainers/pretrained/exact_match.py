"""Scores a language model's completions by the share of them that are the rows' own answers."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch

from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.inference import Fetched
from paceline_trainers.data.truths import Truths
from paceline_trainers.engine import Batch, Source
from paceline_trainers.families.scorer import RowScorer
from paceline_trainers.families.supervised.scores import mean_over


def _bare(answer: str) -> str:
    return answer.rpartition("</think>")[2].strip()


class ExactMatch(RowScorer):
    def __init__(
        self, complete: Callable[[Source, range], NumpyArray], answers: Callable[[Fetched], Iterable[str]]
    ) -> None:
        self._complete, self._answers = complete, answers

    def truths(self, dataset: Fetched, source: Source | None) -> Truths | None:
        answers = np.fromiter(map(_bare, self._answers(dataset)), object)
        return Truths(answers, known) if (known := answers != "").any() else None

    def evaluate(self, source: Source, rows: range, truths: Truths) -> tuple[NumpyArray, Batch]:
        completions = self._complete(source, rows)
        same = np.fromiter(map(_bare, completions.tolist()), object) == truths.values
        return completions, Batch(exact_match=torch.from_numpy(same[truths.known]))

    def score(self, parts: Sequence[Batch]) -> Mapping[str, float]:
        return {"exact_match": mean_over(parts, lambda each: each.exact_match).item()}
