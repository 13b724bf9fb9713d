"""A GAN: the logistic loss with R1, or the Wasserstein loss with a gradient penalty."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from paceline.formats.checkpoint import CheckpointError
from paceline.spec import BestSpec
from paceline.spec.families.generative import GanSpec
from paceline_trainers.data.description import Description
from paceline_trainers.engine import Batch, Losses, Part, Run
from paceline_trainers.families.generative.family import default_latent, generative_family
from paceline_trainers.families.generative.networks import critic, maker
from paceline_trainers.families.generative.spaces import Space
from paceline_trainers.families.generative.trainer import Generative, by_row, gradient


class Gan(Generative):
    best = BestSpec(metric="val/sample_distance")

    def __init__(self, spec: GanSpec, data: Description) -> None:
        super().__init__(spec, data)
        assert spec.latent
        self.spec, self.latent = spec, spec.latent
        shape, classes = self.space.shape, len(self.classes)
        self.generator = maker(spec.generator or self.layout, shape, spec.latent + classes)
        self.discriminator = critic(spec.discriminator or self.layout, shape, 1 + classes)
        self.updates_per_step = (spec.critic_steps or 1) + spec.generator_steps
        self.parts = {"generator": Part(self.generator), "discriminator": Part(self.discriminator)}

    def step(self, run: Run) -> None:
        for _ in range(self.spec.critic_steps or 1):
            run.update(self.critic_objective, run.draw())
        for _ in range(self.spec.generator_steps):
            run.update(self.generator_objective, run.draw())

    def critic_objective(self, chunk: Batch) -> Losses:
        real = self.space(chunk.inputs)
        with torch.no_grad():
            fake = self.sample(chunk)
        weight, penalty = self.spec.penalty or 0.0, real.new_zeros(())
        if self.spec.method == "non_saturating":
            scores = self._judge(real.requires_grad_(bool(weight)), chunk)
            on_real, on_fake = functional.softplus(-scores), functional.softplus(self._judge(fake, chunk))
            if weight:
                penalty = by_row(gradient(scores, real, trainable=True).square()).mean()
        else:
            on_real, on_fake = -self._judge(real, chunk), self._judge(fake, chunk)
            if weight:
                share = torch.rand(chunk.rows, *[1] * len(self.space.shape), device=real.device)
                between = torch.lerp(real, fake, share).requires_grad_()
                slopes = gradient(self._judge(between, chunk), between, trainable=True)
                penalty = (slopes.flatten(1).norm(dim=1) - 1).square().mean()
        terms = {"real": on_real.mean(), "fake": on_fake.mean(), "penalty": penalty}
        return Losses(discriminator=terms["real"] + terms["fake"] + weight * penalty, metrics=terms)

    def generator_objective(self, chunk: Batch) -> Losses:
        scores = self._judge(self.sample(chunk), chunk)
        return Losses(generator=(-scores if self.spec.method == "wgan_gp" else functional.softplus(-scores)).mean())

    def sample(self, chunk: Batch) -> Tensor:
        codes = self.noise(chunk, self.latent)
        if not self.space.is_image:
            # A smooth map of smooth noise must leave a trail of rows between clusters. Signs let it jump.
            smooth = math.ceil(self.latent / 3)
            codes = torch.cat([codes[:, :smooth] / 2, codes[:, smooth:].sign()], 1)
        return self.space.shaped(self.generator(self.conditioned(codes, chunk)))

    def predict(self, batch: Batch) -> Tensor:
        raise CheckpointError("a GAN has no encoder, and so predicts nothing; use `paceline sample`")

    def _judge(self, points: Tensor, chunk: Batch) -> Tensor:
        """One score that all classes share, plus that of the row's own class."""
        scores: Tensor = self.discriminator(points).float()
        return by_row(scores * self.conditioned(torch.ones_like(scores[:, :1]), chunk))


def _defaults(options: GanSpec, space: Space) -> dict[str, float]:
    latent, wasserstein = default_latent(space), options.method == "wgan_gp"
    if space.is_image:
        return {"latent": 2 * latent, "critic_steps": 2 if wasserstein else 1, "penalty": 10.0 if wasserstein else 0.5}
    return {"latent": 3 * latent, "critic_steps": 2, "penalty": 0.1 if wasserstein else 0.02}


FAMILY = generative_family(Gan, _defaults)
