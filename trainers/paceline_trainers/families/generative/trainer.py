"""What the trainers that draw new rows share: their space, their classes, and the review of their samples."""

from abc import abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from paceline.formats.figures import Figure
from paceline.spec.families.generative import GenerativeSpec
from paceline_trainers.data.description import Description
from paceline_trainers.engine import Batch, Rows, Run, Source, Stateful, Trainer, diverged
from paceline_trainers.families import pictures
from paceline_trainers.families.generative.networks import choose
from paceline_trainers.families.generative.spaces import space_of

DIRECTIONS = 128


class Generative(Trainer):
    traceable = True
    reviewed = {"images": 1000, "rows": 4000}  # noqa: RUF012
    """How many samples are compared with the data after each epoch."""

    def __init__(self, spec: GenerativeSpec, data: Description) -> None:
        self.space = space_of(data)
        self.layout = choose(spec.network, self.space.shape)
        self.classes = [str(label) for label in data.target.classes] if data.target else []
        self.state: dict[str, Stateful] = {"space": self.space}
        self._min_steps = spec.min_steps_per_epoch

    @abstractmethod
    def sample(self, chunk: Batch) -> Tensor:
        """A new point for each row of `chunk`. A conditional model reads its `targets`."""

    def reconstruct(self, chunk: Batch) -> Tensor | None:
        """For a model with an encoder, each row after its way through the code."""
        return None

    def steps_per_epoch(self, run: Run) -> int:
        return max(run.batches_per_pass, self._min_steps)

    def conditioned(self, codes: Tensor, chunk: Batch) -> Tensor:
        if not self.classes:
            return codes
        # `one_hot` reads its input's range in Python, and so could not be traced.
        return torch.cat([codes, chunk.targets[:, None] == torch.arange(len(self.classes), device=codes.device)], 1)

    def noise(self, chunk: Batch, *shape: int) -> Tensor:
        return torch.randn(chunk.rows, *shape, device=self.space.scale.device)

    def review(self, run: Run, source: Source) -> tuple[Mapping[str, float], Mapping[str, Figure]]:
        count = self.reviewed["images" if self.space.is_image else "rows"]
        order = torch.randperm(len(source))
        data = run.map(self._seen, Rows(source, order[:count]))
        # However few rows there are, the samples are many, and have those rows' mix of classes.
        wanted = data.targets[torch.arange(count) % data.rows] if self.classes else data.points.new_zeros(count)
        samples = self._draw(run, wanted)
        if not samples.isfinite().all():
            raise diverged(f"at step {run.step} the samples are not finite")
        figures: dict[str, Figure] = {}
        if not self.space.is_image:
            figures["samples"] = pictures.dots(self.space, {"data": data.points, "samples": samples})
        elif shown := self.classes[: pictures.COLUMNS]:
            by_row = torch.arange(len(shown), device=run.device).repeat_interleave(pictures.COLUMNS)
            figures["samples"] = pictures.grid(self._draw(run, by_row), shown)
        else:
            figures["samples"] = pictures.grid(samples[: 8 * pictures.COLUMNS], [])
        if "reconstructions" in data:
            figures["reconstructions"] = pictures.pairs(self.space, data.points, data.reconstructions)
        return {"sample_distance": sliced_distance(data.points, samples)}, figures

    def _seen(self, chunk: Batch) -> Batch:
        seen = Batch(points=self.space(chunk.inputs), **({"targets": chunk.targets} if self.classes else {}))
        again = self.reconstruct(chunk)
        return seen if again is None else Batch(seen, reconstructions=again)

    def _draw(self, run: Run, targets: Tensor) -> Tensor:
        return run.map(lambda chunk: {"x": self.space.hardened(self.sample(chunk))}, Batch(targets=targets)).x


def sliced_distance(first: Tensor, second: Tensor) -> float:
    """The Wasserstein-1 distance along a random direction, averaged over directions. The sets may differ in size."""
    directions = functional.normalize(torch.randn(first[0].numel(), DIRECTIONS, device=first.device), dim=0)
    count = max(len(first), len(second))
    middles = (torch.arange(count, device=first.device) + 0.5) / count
    one, other = (
        (each.flatten(1) @ directions).sort(0).values[(middles * len(each)).long()] for each in (first, second)
    )
    return float((one - other).abs().mean())


def by_row(values: Tensor) -> Tensor:
    """Summed over all but the rows."""
    return values.flatten(1).sum(1)


def gradient(outputs: Tensor, points: Tensor, trainable: bool) -> Tensor:
    """Of each row's output by its own point."""
    return torch.autograd.grad(outputs.sum(), points, create_graph=trainable)[0]


def posterior(encoder: nn.Module, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: the mean of q(z|x), a draw from it, and its KL divergence from N(0, I)."""
    mean, log_variance = encoder(points).float().chunk(2, 1)
    drawn = mean + (log_variance / 2).exp() * torch.randn_like(mean)
    return mean, drawn, by_row(mean.square() + log_variance.exp() - 1 - log_variance) / 2
