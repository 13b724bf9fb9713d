"""How a prediction job scores its rows, where they have their target."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.inference import Fetched
from paceline_trainers.data.truths import Truths
from paceline_trainers.engine import Batch, Source


class RowScorer(ABC):
    verbatim: Sequence[str] = ()
    """The columns of a table that it needs as they were written."""

    @abstractmethod
    def truths(self, dataset: Fetched, source: Source | None) -> Truths | None:
        """What each row's prediction should be. None if the dataset has no target. `source` has its rows, if read."""

    @abstractmethod
    def evaluate(self, source: Source, rows: range, truths: Truths) -> tuple[NumpyArray, Batch]:
        """The predictor's outputs for one block, and tensors with an entry for each of its rows that is `known`."""

    @abstractmethod
    def score(self, parts: Sequence[Batch]) -> Mapping[str, float]:
        """From those tensors for all the rows. Only one of the parts need be in memory."""
