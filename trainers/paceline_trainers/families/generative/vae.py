"""A variational autoencoder. Both terms of its loss are summed over features and averaged over rows."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from paceline.formats.files.streams import DataError
from paceline.spec.families.generative import VaeSpec
from paceline_trainers.data.description import Description
from paceline_trainers.engine import Batch, Losses, Part, Run
from paceline_trainers.families.generative.family import default_latent, generative_family
from paceline_trainers.families.generative.networks import maker, reader
from paceline_trainers.families.generative.spaces import Space
from paceline_trainers.families.generative.trainer import Generative, by_row, posterior

MIN_SPREAD = 0.01
"""Of the Gaussian likelihood, which a constant column would otherwise drive to zero."""
SPREAD_GAIN = 10.0
"""Adam moves a parameter by about its rate a step, which is too slow for a logarithm."""


class Vae(Generative):
    def __init__(self, spec: VaeSpec, data: Description) -> None:
        super().__init__(spec, data)
        assert spec.latent
        self.spec, self.latent, self.beta = spec, spec.latent, torch.tensor(float(spec.beta))
        shape = self.space.shape
        self.encoder = reader(spec.encoder or self.layout, shape, 2 * spec.latent)
        self.decoder = maker(spec.decoder or self.layout, shape, spec.latent + len(self.classes))
        self.likelihood = (_Bernoulli if spec.likelihood == "bernoulli" else _Gaussian)(self.space)
        modules = {"encoder": self.encoder, "decoder": self.decoder, "likelihood": self.likelihood}
        self.parts = {"model": Part(nn.ModuleDict(modules))}

    def step(self, run: Run) -> None:
        ramp = self.spec.beta_ramp_epochs * self.steps_per_epoch(run)
        self.beta = self.beta.to(run.device).fill_(self.spec.beta * (min(1.0, run.step / ramp) if ramp else 1))
        run.update(self.objective, run.draw())

    def objective(self, chunk: Batch) -> Losses:
        reconstruction, kl = (each.mean() for each in self._terms(chunk))
        metrics = {"reconstruction": reconstruction, "kl": kl, "beta": self.beta}
        return Losses(model=reconstruction + self.beta * kl, metrics=metrics)

    def evaluate(self, batch: Batch) -> Mapping[str, Tensor]:
        reconstruction, kl = self._terms(batch)
        return {"loss": reconstruction + kl, "reconstruction": reconstruction, "kl": kl}

    def predict(self, batch: Batch) -> Tensor:
        return self.encoder(self.space(batch.inputs))[:, : self.latent].float()  # type: ignore[no-any-return]

    def sample(self, chunk: Batch) -> Tensor:
        outputs, logits = self._decode(self.noise(chunk, self.latent), chunk)
        # The noise of each pixel would only hide the picture.
        numbers = self.likelihood.mean(outputs) if self.space.is_image else self.likelihood.draw(outputs)
        return self.space.join(numbers, [functional.gumbel_softmax(each) for each in logits])

    def reconstruct(self, chunk: Batch) -> Tensor:
        outputs, logits = self._decode(self.predict(chunk), chunk)
        return self.space.join(self.likelihood.mean(outputs), [each.softmax(1) for each in logits])

    def _decode(self, codes: Tensor, chunk: Batch) -> tuple[Tensor, list[Tensor]]:
        return self.space.split(self.decoder(self.conditioned(codes, chunk)).float())

    def _terms(self, chunk: Batch) -> tuple[Tensor, Tensor]:
        points = self.space(chunk.inputs)
        _, codes, kl = posterior(self.encoder, points)
        (numbers, choices), (outputs, logits) = self.space.split(points), self._decode(codes, chunk)
        reconstruction = by_row(self.likelihood(outputs, numbers))
        for chosen, scores in zip(choices, logits, strict=True):
            reconstruction = reconstruction - by_row(chosen * scores.log_softmax(1))
        return reconstruction, kl


class _Bernoulli(nn.Module):
    def __init__(self, space: Space) -> None:
        super().__init__()
        self._to_shares, self._from_shares = space.to_shares, space.from_shares

    def forward(self, outputs: Tensor, numbers: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs, self._to_shares(numbers), reduction="none")

    def mean(self, outputs: Tensor) -> Tensor:
        return self._from_shares(outputs.sigmoid())

    def draw(self, outputs: Tensor) -> Tensor:
        return self._from_shares((torch.rand_like(outputs) < outputs.sigmoid()).float())


class _Gaussian(nn.Module):
    """It learns a spread for each column, or for each channel of an image."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        numbers, _ = space.split(torch.zeros(1, *space.shape))
        self.spread = nn.Parameter(torch.zeros((space.shape[0], 1, 1) if space.is_image else numbers.shape[1:]))

    def _std(self) -> Tensor:
        return MIN_SPREAD + (SPREAD_GAIN * self.spread - 2).exp()

    def forward(self, outputs: Tensor, numbers: Tensor) -> Tensor:
        std = self._std()
        return ((numbers - outputs) / std).square() / 2 + std.log() + math.log(2 * math.pi) / 2

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs

    def draw(self, outputs: Tensor) -> Tensor:
        return outputs + self._std() * torch.randn_like(outputs)


def _defaults(options: VaeSpec, space: Space) -> dict[str, Any]:
    if options.likelihood == "bernoulli" and not space.has_shares:
        found = f"the data runs from {space.span[0]:g} to {space.span[1]:g}"
        raise DataError(f"trainer.likelihood: bernoulli needs values in [0, 1], and {found}; use gaussian")
    likelihood = "bernoulli" if space.is_image and space.has_shares else "gaussian"
    return {"latent": default_latent(space), "likelihood": likelihood}


FAMILY = generative_family(Vae, _defaults)
