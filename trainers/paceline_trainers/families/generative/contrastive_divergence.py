"""An energy-based model trained against its own Langevin samples (Du and Mordatch 2019)."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from paceline.spec import BestSpec
from paceline.spec.families.generative import EnergySpec
from paceline_trainers.data.description import Description
from paceline_trainers.engine import Batch, Losses, Part, Run, diverged
from paceline_trainers.families.generative.energy_networks import energy
from paceline_trainers.families.generative.networks import reader
from paceline_trainers.families.generative.trainer import Generative, gradient
from paceline_trainers.families.ring_buffer import RingBuffer

MAX_GAP = 1000
REACH = 2.0
"""Outside images, a chain starts within so many standard deviations of the mean."""


class ContrastiveDivergence(Generative):
    best = BestSpec(metric="val/sample_distance")
    reviewed = {"images": 200, "rows": 1000}  # noqa: RUF012

    def __init__(self, spec: EnergySpec, data: Description) -> None:
        super().__init__(spec, data)
        assert spec.langevin_steps and spec.step_size and spec.buffer_size and spec.fresh_share  # noqa: PT018
        self.steps, self.step_size, self.fresh_share = spec.langevin_steps, spec.step_size, spec.fresh_share
        self.spread, self.alpha = spec.noise or 0.0, spec.alpha or 0.0
        self.network = (
            reader(self.layout, self.space.shape, 1, nn.SiLU)
            if self.space.is_image
            else energy(self.layout, self.space.shape)
        )
        self.parts = {"model": Part(self.network)}
        self.chains = _Chains(spec.buffer_size, self.space.shape)
        self.state["chains"] = self.chains

    def step(self, run: Run) -> None:
        data = run.map(self._blurred, run.draw())
        starts = self.chains.draw(self._fresh(data.rows), self.fresh_share)
        pairs = Batch(data, **run.map(self._negatives, Batch(starts=starts)))
        if not abs(gap := float(pairs.energy.mean() - pairs.negative_energy.mean())) <= MAX_GAP:
            raise diverged(f"at step {run.step + 1} the data's energy is {gap:g} above that of the negatives")
        self.chains.add(pairs.negatives)
        run.update(self.objective, pairs)

    def objective(self, chunk: Batch) -> Losses:
        data, negatives = self.energy(torch.cat([chunk.points, chunk.negatives])).chunk(2)
        squares = (data.square() + negatives.square()).mean()
        terms = {"data_energy": data.mean(), "negative_energy": negatives.mean(), "regulariser": squares}
        return Losses(model=terms["data_energy"] - terms["negative_energy"] + self.alpha * squares, metrics=terms)

    def evaluate(self, batch: Batch) -> Mapping[str, Tensor]:
        return {"energy": self.predict(batch)[:, 0]}

    def predict(self, batch: Batch) -> Tensor:
        return self.energy(self.space(batch.inputs)).unsqueeze(1)

    def sample(self, chunk: Batch) -> Tensor:
        """From noise, for as long as a chain of the buffer lives on average."""
        return self.langevin(self._fresh(chunk.rows), math.ceil(self.steps / self.fresh_share))

    def energy(self, points: Tensor) -> Tensor:
        energies: Tensor = self.network(points)
        return energies.float()[:, 0]

    def langevin(self, points: Tensor, steps: int) -> Tensor:
        for _ in range(steps):
            with torch.enable_grad():
                points = points.detach().requires_grad_()
                slopes = gradient(self.energy(points), points, trainable=False)
            points = (
                points.detach().add(slopes, alpha=-self.step_size).add_(torch.randn_like(slopes), alpha=self.spread)
            )
            if self.space.is_image:
                points.clamp_(-1, 1)
        return points

    def _fresh(self, rows: int) -> Tensor:
        uniform = torch.rand(rows, *self.space.shape, device=self.space.scale.device) * 2 - 1
        return uniform if self.space.is_image else REACH * uniform

    def _blurred(self, chunk: Batch) -> Batch:
        """Data with none of a chain's noise would be told from it by that alone."""
        points = self.space(chunk.inputs)
        points = points + self.spread * torch.randn_like(points)
        points = points.clamp(-1, 1) if self.space.is_image else points
        return Batch(points=points, energy=self.energy(points))

    def _negatives(self, chunk: Batch) -> Batch:
        negatives = self.langevin(chunk.starts, self.steps)
        return Batch(negatives=negatives, negative_energy=self.energy(negatives))


class _Chains(RingBuffer):
    """The replay buffer: the latest negatives, alike on every rank."""

    def draw(self, fresh: Tensor, share: float) -> Tensor:
        """As many starts as `fresh` has rows, about `share` of them those rows."""
        if not self.added:
            return fresh
        old = self.points[torch.randint(min(self.added, len(self.points)), [len(fresh)], device=fresh.device)]
        return torch.where(torch.rand(len(fresh), *[1] * (fresh.dim() - 1), device=fresh.device) < share, fresh, old)
