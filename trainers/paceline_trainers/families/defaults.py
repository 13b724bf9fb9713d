"""The options of the generative trainers that the data decides. Images and other rows need different ones."""

import math
from typing import Any

from paceline.spec.generative import EnergySpec, GanSpec, GenerativeSpec, VaeGanSpec, VaeSpec
from paceline.spec.networks import CnnSpec, MlpSpec
from paceline_trainers.datasets.description import Description
from paceline_trainers.datasets.spaces import Space, space_of
from paceline_trainers.engine import TrainingError
from paceline_trainers.networks.generative import choose

BUFFER_VALUES = 50_000_000
"""By default the chains of large images are fewer, so that a checkpoint holds at most 200 MB of them."""


def resolve(spec: GenerativeSpec, data: Description) -> None:
    """Fill in what `spec` leaves open, and refuse what does not suit the data."""
    if not data.shape:
        raise TrainingError("data", "each row of data.dataset must be a tensor, or a pair of a tensor and a target")
    space = space_of(data)
    spec.network = choose(spec.network, space.shape)
    for name, value in _suited(spec, space).items():
        if getattr(spec, name) in (None, "auto"):
            setattr(spec, name, value)
    if isinstance(spec, VaeSpec) and spec.likelihood == "bernoulli" and not space.has_shares:
        found = f"the data runs from {space.span[0]:g} to {space.span[1]:g}"
        raise TrainingError("data", f"trainer.likelihood: bernoulli needs values in [0, 1], and {found}; use gaussian")


def _suited(spec: GenerativeSpec, space: Space) -> dict[str, Any]:
    image, size = space.is_image, math.prod(space.shape)
    code = 32 if image else min(32, max(4, size))
    match spec:
        case VaeSpec():
            return {"latent": code, "likelihood": "bernoulli" if image and space.has_shares else "gaussian"}
        case GanSpec(method="non_saturating") if image:
            return {"latent": 2 * code, "critic_steps": 1, "penalty": 0.5}
        case GanSpec() if image:
            return {"latent": 2 * code, "critic_steps": 2, "penalty": 10.0}
        case GanSpec():
            return {"latent": 3 * code, "critic_steps": 2, "penalty": 0.1 if spec.method == "wgan_gp" else 0.02}
        case VaeGanSpec():
            # The features' distance grows with a row's size. At an even share, it drowns out the contest.
            alpha = max(0.9, round(size / (size + 16), 5))
            return {"latent": code, "alpha": alpha, "feature_layer": _first_activation(spec)}
        case EnergySpec(method="score_matching"):
            largest = max(math.sqrt(size) / 3, 2.0, 2 * (spec.min_sigma or 0))
            smallest = min(0.1 if image else 0.01, (spec.max_sigma or 1) / 2)
            return {"langevin_steps": 4 if image else 10, "levels": 24 if image else 12} | {
                "max_sigma": round(largest, 2),
                "min_sigma": smallest,
            }
        case _:
            chains = {"buffer_size": min(10_000, max(256, BUFFER_VALUES // size)), "fresh_share": 0.05}
            if image:
                return chains | {"langevin_steps": 20, "step_size": 1.0, "noise": 0.02, "alpha": 0.1}
            return chains | {"langevin_steps": 10, "step_size": 0.01, "noise": 0.02, "alpha": 0.1}


def _first_activation(spec: VaeGanSpec) -> str | None:
    """Of a built-in discriminator. Later features tell real from fake, and forget which row they saw."""
    match None if spec.discriminator else spec.network:
        case CnnSpec():
            return "body.1"
        case MlpSpec(hidden=hidden):
            return "body.2" if hidden else "body"
    return None
