"""What a built-in trainer adds to the engine's Trainer."""

from abc import abstractmethod

from torch import Tensor

from paceline.spec import JobSpec
from paceline_trainers.datasets.decoding import NumpyArray
from paceline_trainers.datasets.loading import Description
from paceline_trainers.engine import Trainer


class Family(Trainer):
    """A trainer that a spec and the data's description are enough to build, for training or for use."""

    @abstractmethod
    def __init__(self, spec: JobSpec, data: Description) -> None: ...

    @classmethod
    @abstractmethod
    def resolve(cls, spec: JobSpec, data: Description) -> None:
        """Decide, in `spec`, each of this kind's options that is `auto`."""

    @abstractmethod
    def predict(self, inputs: Tensor) -> NumpyArray:
        """For scaled inputs, an answer for each row, in the user's own terms."""
