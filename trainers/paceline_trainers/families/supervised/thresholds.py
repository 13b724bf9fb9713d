"""From probabilities to classes or labels. Training's scores, `predict` and the ONNX graph all decide here."""

import numpy as np
import torch
from torch import Tensor, nn

from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.targets import Target
from paceline_trainers.families.supervised.scores import Ranking

THRESHOLD = "decision_threshold"
"""Among the network's weights, if the job has a threshold. So each checkpoint has the one that was chosen for it."""
FOLDS = 5


def add_threshold(network: nn.Module, target: Target, given: float | str) -> None:
    count = target.outputs if target.task == "multilabel" else 1
    network.register_buffer(THRESHOLD, torch.full([count], given if isinstance(given, float) else 0.5))


def threshold_of(network: nn.Module) -> Tensor | None:
    return getattr(network, THRESHOLD, None)


def thresholds_of_others(probabilities: NumpyArray, actual: NumpyArray) -> NumpyArray:
    """For each row, the threshold with the best F1 on the folds that it is not in. They share out each class."""
    folds, found = np.argsort(np.argsort(actual, kind="stable")) % FOLDS, np.full(len(actual), 0.5)
    for fold in range(FOLDS):
        if (others := folds != fold).any():
            found[~others] = Ranking.of(probabilities[others], actual[others]).best_threshold
    return found


def decide(target: Target, probabilities: Tensor, threshold: Tensor | None) -> Tensor:
    """Class numbers of shape (rows,), or 0 and 1 of shape (rows, labels). Each row may have its own threshold."""
    if target.task == "multilabel":
        return (probabilities >= (0.5 if threshold is None else threshold)).long()
    if threshold is None:
        return probabilities.argmax(1)
    is_positive = (probabilities[:, target.positive] >= threshold[..., 0]).long()
    return is_positive if target.positive else 1 - is_positive
