"""From probabilities to classes or labels. Training's scores, `predict` and the ONNX graph all decide here."""

import torch
from torch import Tensor, nn

from paceline_trainers.datasets.targets import Target

THRESHOLD = "decision_threshold"
"""Among the network's weights, if the job has a threshold. So each checkpoint has the one that was chosen for it."""


def add_threshold(network: nn.Module, target: Target, given: float | str) -> None:
    count = target.outputs if target.task == "multilabel" else 1
    network.register_buffer(THRESHOLD, torch.full([count], given if isinstance(given, float) else 0.5))


def threshold_of(network: nn.Module) -> Tensor | None:
    return getattr(network, THRESHOLD, None)


def decide(target: Target, probabilities: Tensor, threshold: Tensor | None) -> Tensor:
    """Class numbers of shape (rows,), or 0 and 1 of shape (rows, labels)."""
    if target.task == "multilabel":
        return (probabilities >= (0.5 if threshold is None else threshold)).long()
    if threshold is None:
        return probabilities.argmax(1)
    is_positive = (probabilities[:, target.positive] >= threshold).long()
    return is_positive if target.positive else 1 - is_positive
