"""What the generative families share beyond their trainers: how they resolve their options, and how they sample."""

import math
from collections.abc import Callable
from typing import Any

from paceline.spec import JobSpec
from paceline.spec.families.generative import GenerativeSpec
from paceline_trainers.data.description import Description
from paceline_trainers.families.family import Family
from paceline_trainers.families.generative.networks import choose
from paceline_trainers.families.generative.sampling import Sampler
from paceline_trainers.families.generative.spaces import Space, space_of
from paceline_trainers.families.generative.trainer import Generative
from paceline_trainers.families.predictor import Predictor


class GenerativePredictor(Predictor):
    trainer: Generative
    buffers = ("space",)

    def sampler(self) -> Sampler:
        return Sampler(self.trainer, self.data)


def generative_family(
    build: Callable[[Any, Description], Generative], defaults: Callable[[Any, Space], dict[str, Any]]
) -> Family:
    """`defaults(options, space)` gives values for the options that the data decides."""

    def resolve(spec: JobSpec, options: GenerativeSpec, data: Description) -> JobSpec:
        data.check_has_inputs()
        space = space_of(data)
        options = options.replace(network=choose(options.network, space.shape))
        return spec.replace(trainer=options.fill(**defaults(options, space)))

    return Family(build, resolve, predictor=GenerativePredictor)


def default_latent(space: Space) -> int:
    return 32 if space.is_image else min(32, max(4, math.prod(space.shape)))
