"""An energy-based model trained by denoising at many noise levels (Song and Ermon 2019)."""

import math
from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from paceline.spec.families.generative import EnergySpec
from paceline_trainers.data.description import Description
from paceline_trainers.engine import Batch, Losses, Part, Run
from paceline_trainers.families.generative.energy_networks import energy
from paceline_trainers.families.generative.trainer import Generative, by_row, gradient

STEP = 0.3
"""A Langevin step goes this share of the way to the denoised point."""


class ScoreMatching(Generative):
    reviewed = {"images": 200, "rows": 1000}  # noqa: RUF012

    def __init__(self, spec: EnergySpec, data: Description) -> None:
        super().__init__(spec, data)
        assert spec.langevin_steps and spec.levels and spec.max_sigma and spec.min_sigma  # noqa: PT018
        self.steps = spec.langevin_steps
        self.sigmas: list[float] = np.geomspace(spec.max_sigma, spec.min_sigma, spec.levels).tolist()
        first, *others = self.space.shape
        self.network = energy(self.layout, (first + 1, *others))
        self.parts = {"model": Part(self.network)}

    def step(self, run: Run) -> None:
        run.update(self.objective, run.draw())

    def objective(self, chunk: Batch) -> Losses:
        return Losses(model=self._losses(chunk, trainable=True).mean())

    def evaluate(self, batch: Batch) -> Mapping[str, Tensor]:
        return {"loss": self._losses(batch, trainable=False)}

    def predict(self, batch: Batch) -> Tensor:
        points = self.space(batch.inputs)
        return self.energy(points, self._level(points, self.sigmas[-1])).unsqueeze(1)

    def sample(self, chunk: Batch) -> Tensor:
        """Annealed Langevin dynamics, and at last one step of denoising."""
        points = self.noise(chunk, *self.space.shape) * math.hypot(1, self.sigmas[0])
        for sigma, following in pairwise(np.repeat(self.sigmas, self.steps).tolist()):
            # The noise that a point still holds shrinks with the level, or the network would meet more than it knows.
            downhill = self._denoised(points, sigma).lerp(points, (1 - STEP) * following / sigma)
            points = downhill + following * math.sqrt(STEP * (2 - STEP)) * torch.randn_like(points)
        return self._denoised(points, self.sigmas[-1])

    def energy(self, points: Tensor, sigma: Tensor) -> Tensor:
        """That of standard normal data under this noise, plus the network's, which is of one size at every level."""
        scaled = points * (1 + sigma.square()).rsqrt()
        level = (sigma.log() / 2).expand(-1, 1, *points.shape[2:])
        learned: Tensor = self.network(torch.cat([scaled, level], 1))
        return by_row(scaled.square()) / 2 + learned.float()[:, 0] / sigma.flatten()

    def _level(self, points: Tensor, sigma: float) -> Tensor:
        return points.new_full((points.shape[0], *[1] * len(self.space.shape)), sigma)

    def _denoised(self, points: Tensor, sigma: float) -> Tensor:
        """Far from the data an image's energy may fall for ever. The pixels' range keeps a chain from following it."""
        clean = points - sigma**2 * self._slopes(points, self._level(points, sigma))
        return clean.clamp(-1, 1) if self.space.is_image else clean

    def _slopes(self, points: Tensor, sigma: Tensor, trainable: bool = False) -> Tensor:
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            return gradient(self.energy(points, sigma), points, trainable)

    def _losses(self, chunk: Batch, trainable: bool) -> Tensor:
        """Half of sigma² ‖score + noise / sigma‖² for each row, at a random level."""
        points = self.space(chunk.inputs)
        levels = torch.randint(len(self.sigmas), (chunk.rows, *[1] * len(self.space.shape)), device=points.device)
        sigma, noise = points.new_tensor(self.sigmas)[levels], torch.randn_like(points)
        return by_row((sigma * self._slopes(points + sigma * noise, sigma, trainable) - noise).square()) / 2
