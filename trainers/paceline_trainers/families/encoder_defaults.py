"""The options of the contrastive and multi-view trainers that the method or the data decides."""

import math
from typing import Any

from paceline.spec.networks import AutoNetwork
from paceline.spec.representation import ContrastiveSpec, MultiviewSpec, RepresentationSpec, ViewSpec
from paceline_trainers.datasets.description import Description
from paceline_trainers.engine import TrainingError
from paceline_trainers.networks.encoders import choose

TINY_SIDE = 16
"""A smaller image is most likely a glyph, which a flip or a deep crop would turn into another."""


def resolve(spec: RepresentationSpec, data: Description, batch_size: int) -> None:
    """Fill in what `spec` leaves open, and refuse what does not suit the data."""
    if not data.shape:
        raise TrainingError("data", "each row of data.dataset must be a tensor, or a pair of a tensor and a target")
    if data.train_rows < 2:
        raise TrainingError("data", f"{spec.method} compares rows, and there is only one to train on")
    spec.network = choose(spec.network, data.shape)
    shapes = [data.shape]
    if isinstance(spec, MultiviewSpec) and data.second:
        shapes.append(shape := data.second.network_shape)
        spec.second_network = choose(spec.second_network or AutoNetwork(), shape)
        if spec.second_network.name in ("cnn", "resnet") and len(shape) != 3:
            fault = f"{spec.second_network.name} needs images, but the second view has rows of shape {shape}"
            raise TrainingError("data", f"trainer.second_network: {fault}; use mlp")
    spec.augment = spec.augment or _views(data)
    if (changes := spec.augment.only_for_images()) and all(len(shape) != 3 for shape in shapes):
        raise TrainingError(
            "data", f"trainer.augment: {', '.join(changes)} need images; other rows take noise and swap"
        )
    for name, value in _suited(spec, data, batch_size).items():
        if name in spec.only_for.get(spec.method, ()) and getattr(spec, name) is None:
            setattr(spec, name, value)


def _views(data: Description) -> ViewSpec:
    if data.second:
        return ViewSpec(noise=0.3, swap=0.1)
    if not data.has_images:
        return ViewSpec(noise=0.2, swap=0.3)
    if min(data.shape[1:]) < TINY_SIDE:
        return ViewSpec(crop=0.7, color=0.3, noise=0.3, swap=0.2)
    return ViewSpec(crop=0.5, flip=True, color=0.5, gamma=2.5, erase=0.5)


def _suited(spec: RepresentationSpec, data: Description, batch_size: int) -> dict[str, Any]:
    if isinstance(spec, ContrastiveSpec):
        # A queue as long as the data would hold each row's own earlier key as a negative.
        queue = max(batch_size, min(4096, data.train_rows // 4))
        return {"temperature": 0.2, "momentum": 0.99, "queue_size": queue, "off_diagonal": 5e-3}
    if spec.method == "dvib":
        return {"beta": 1.0, "beta_start": 0.1, "information_weight": float(math.prod(data.shape))}
    return {"beta": 0.01, "beta_start": 1e-4}
