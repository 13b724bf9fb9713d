"""A VAE-GAN (Larsen et al. 2016). One forward pass feeds three optimizers, and a gate keeps the game even."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from paceline.errors import unknown
from paceline.spec import BestSpec
from paceline.spec.families.generative import VaeGanSpec
from paceline.spec.training.networks import CnnSpec, MlpSpec
from paceline_trainers.data.description import Description
from paceline_trainers.engine import Batch, Losses, Part, Run, TrainingError
from paceline_trainers.families.generative.family import default_latent, generative_family
from paceline_trainers.families.generative.networks import maker, reader
from paceline_trainers.families.generative.spaces import Space
from paceline_trainers.families.generative.trainer import Generative, by_row, posterior


class VaeGan(Generative):
    best = BestSpec(metric="val/reconstruction_mse")

    def __init__(self, spec: VaeGanSpec, data: Description) -> None:
        super().__init__(spec, data)
        assert spec.latent
        self.spec, self.latent = spec, spec.latent
        shape = self.space.shape
        self.encoder = reader(spec.encoder or self.layout, shape, 2 * spec.latent)
        self.decoder = maker(spec.decoder or self.layout, shape, spec.latent)
        self.discriminator = reader(spec.discriminator or self.layout, shape, 1)
        self.parts = {name: Part(getattr(self, name)) for name in spec.part_names}
        layers = {name: module for name, module in self.discriminator.named_modules() if name}
        if spec.feature_layer not in layers:
            fault = (
                unknown("module", spec.feature_layer, layers)
                if spec.feature_layer
                else f"Choose from: {', '.join(layers)}"
            )
            raise TrainingError("user_code", f"trainer.feature_layer must name a module of the discriminator; {fault}")
        self._features: list[Tensor] = []
        layers[spec.feature_layer].register_forward_hook(self._keep)

    def step(self, run: Run) -> None:
        run.update(self.objective, run.draw(), gate=self.gate)

    def objective(self, chunk: Batch) -> Losses:
        terms, real_scores = self._terms(chunk)
        fake_scores, _ = self._judge(self.sample(chunk))
        terms |= {"real": functional.softplus(-real_scores), "fake": functional.softplus(fake_scores)}
        means = {name: values.mean() for name, values in terms.items()}
        contest, alpha = means["real"] + means["fake"], self.spec.alpha or 0.0
        return Losses(
            encoder=means["kl"] + means["reconstruction"],
            decoder=(1 - alpha) * means["reconstruction"] - alpha * contest,
            discriminator=contest,
            metrics=means,
        )

    def gate(self, means: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """The side that is far ahead rests, unless both would."""
        entropies = torch.stack([means["real"], means["fake"]])
        winning = (entropies < self.spec.equilibrium - self.spec.margin).any()
        losing = (entropies > self.spec.equilibrium + self.spec.margin).any()
        return {"discriminator": ~winning | losing, "decoder": ~losing | winning}

    def evaluate(self, batch: Batch) -> Mapping[str, Tensor]:
        return self._terms(batch)[0]

    def predict(self, batch: Batch) -> Tensor:
        return self.encoder(self.space(batch.inputs))[:, : self.latent].float()  # type: ignore[no-any-return]

    def sample(self, chunk: Batch) -> Tensor:
        return self.space.shaped(self.decoder(self.noise(chunk, self.latent)))

    def reconstruct(self, chunk: Batch) -> Tensor:
        return self.space.shaped(self.decoder(self.predict(chunk)), draw=False)

    def _terms(self, chunk: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """By row: the autoencoder's terms, and the discriminator's score."""
        real = self.space(chunk.inputs)
        _, codes, kl = posterior(self.encoder, real)
        again = self.space.shaped(self.decoder(codes))
        (scores, features), (_, features_again) = self._judge(real), self._judge(again)
        reconstruction = by_row((features.detach() - features_again).square()) / 2
        error = (real - again).detach().square().flatten(1).mean(1)
        return {"kl": kl, "reconstruction": reconstruction, "reconstruction_mse": error}, scores

    def _judge(self, points: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.discriminator(points).float()
        features, self._features = self._features, []
        if not features:
            raise TrainingError("user_code", f'the discriminator never calls "{self.spec.feature_layer}"')
        return scores, features[-1]

    def _keep(self, _: nn.Module, __: object, outputs: Tensor) -> None:
        self._features.append(outputs.to(torch.float32, copy=True))  # the next layer may work in place


def _defaults(options: VaeGanSpec, space: Space) -> dict[str, Any]:
    # The features' distance grows with a row's size. At an even share, it drowns out the adversarial loss.
    size = math.prod(space.shape)
    defaults = {"latent": default_latent(space), "alpha": max(0.9, round(size / (size + 16), 5))}
    # The first activation is compared. Later features tell real from fake, and forget which row they saw.
    match None if options.discriminator else options.network:
        case CnnSpec():
            return defaults | {"feature_layer": "body.1"}
        case MlpSpec(hidden=hidden):
            return defaults | {"feature_layer": "body.2" if hidden else "body"}
    return defaults


FAMILY = generative_family(VaeGan, _defaults)
