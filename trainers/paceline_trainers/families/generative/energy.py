"""The family of energy-based models."""

import math

from paceline.spec.families.generative import EnergySpec
from paceline_trainers.families.generative.contrastive_divergence import ContrastiveDivergence
from paceline_trainers.families.generative.family import generative_family
from paceline_trainers.families.generative.score_matching import ScoreMatching
from paceline_trainers.families.generative.spaces import Space

METHODS = {"contrastive_divergence": ContrastiveDivergence, "score_matching": ScoreMatching}
BUFFER_VALUES = 50_000_000
"""By default the chains of large images are fewer, so that a checkpoint holds at most 200 MB of them."""


def _defaults(options: EnergySpec, space: Space) -> dict[str, float]:
    image, size = space.is_image, math.prod(space.shape)
    if options.method == "score_matching":
        largest = round(max(math.sqrt(size) / 3, 2.0, 2 * (options.min_sigma or 0)), 2)
        sigmas = {"max_sigma": largest, "min_sigma": min(0.1 if image else 0.01, (options.max_sigma or 1) / 2)}
        return sigmas | {"langevin_steps": 4 if image else 10, "levels": 24 if image else 12}
    chains = {"buffer_size": min(10_000, max(256, BUFFER_VALUES // size)), "fresh_share": 0.05, "alpha": 0.1}
    return chains | {"langevin_steps": 20 if image else 10, "step_size": 1.0 if image else 0.01, "noise": 0.02}


FAMILY = generative_family(lambda options, data: METHODS[options.method](options, data), _defaults)
