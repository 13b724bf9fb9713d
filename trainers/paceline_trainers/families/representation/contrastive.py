"""SimCLR, MoCo, BYOL, SimSiam and Barlow Twins: one encoder, and five ways to compare its two embeddings of a row.

The heads work on the whole batch, so their batch statistics do not depend on chunks or ranks.
"""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from paceline.spec import JobSpec
from paceline.spec.families.representation import ContrastiveSpec
from paceline_trainers.data.description import Description
from paceline_trainers.engine import Batch, Losses, Part, Run
from paceline_trainers.families.family import Family
from paceline_trainers.families.representation import pair_losses
from paceline_trainers.families.representation.networks import embedder, head
from paceline_trainers.families.representation.trainer import (
    EncoderPredictor,
    Representation,
    resolve_encoder,
)
from paceline_trainers.families.ring_buffer import RingBuffer


class Contrastive(Representation):
    remedy = "method: simclr or a trainer.regulariser"

    def __init__(self, spec: ContrastiveSpec, data: Description) -> None:
        super().__init__(spec, data)
        self.spec = spec
        encoder, self.width = embedder(spec.network, data.shape, spec.width)
        # With batch statistics, a query could tell this batch's key from the queue's by those alone.
        projector = head(self.width, spec.projection, normed=spec.method != "moco")
        self.model = nn.ModuleDict({"encoder": encoder, "projector": projector})
        self.parts = {"model": Part(self.model)}
        if spec.method in ("moco", "byol"):
            self.state["target"] = self.target = copy.deepcopy(self.model).requires_grad_(False)
        if spec.method in ("byol", "simsiam"):
            self.model["predictor"] = head(spec.projection, spec.projection, normed=True)
        if spec.queue_size:
            self.state["queue"] = self.queue = RingBuffer(spec.queue_size, (spec.projection,))
            self.queue.points.copy_(functional.normalize(torch.randn_like(self.queue.points)))

    def step(self, run: Run) -> None:
        if self.spec.momentum is not None:
            # At first the target is a copy, also of weights that a warm start has loaded.
            following, followed = list(self.target.parameters()), list(self.model.parameters())
            with torch.no_grad():
                torch._foreach_lerp_(following, followed[: len(following)], 1 - self.spec.momentum if run.step else 1)  # type: ignore[arg-type]
        super().step(run)
        if self.spec.queue_size:
            self.queue.add(self._keys.nan_to_num(0, 0, 0))

    def embed(self, chunk: Batch) -> Mapping[str, Tensor]:
        views = torch.cat(self.pair(chunk))
        outputs = {"embeddings": self.encoded(self.model["encoder"], views, self.width)}
        if self.spec.momentum is not None:
            outputs["followed"] = self.encoded(self.target["encoder"], views, self.width)
        return {name: torch.stack(each.chunk(2), 1) for name, each in outputs.items()}

    def objective(self, whole: Batch) -> Losses:
        loss = self._compare([self.model["projector"](each) for each in whole.embeddings.unbind(1)], whole)
        if not (weights := self.spec.regulariser):
            return Losses(model=loss)
        terms = [pair_losses.variance_and_covariance(each) for each in whole.embeddings.unbind(1)]
        variance, covariance = (torch.stack(each).mean() for each in zip(*terms, strict=True))
        loss = loss + weights.variance * variance + weights.covariance * covariance
        return Losses(model=loss, metrics={"variance": variance, "covariance": covariance})

    def predict(self, batch: Batch) -> Tensor:
        return self.encoded(self.model["encoder"], batch.inputs, self.width)

    def _compare(self, projected: list[Tensor], whole: Batch) -> Tensor:
        spec, (first, second) = self.spec, projected
        if spec.method == "simclr":
            return pair_losses.nt_xent(first, second, spec.temperature or 1)
        if spec.method == "barlow":
            return pair_losses.barlow(first, second, spec.off_diagonal or 0)
        if spec.method != "simsiam":
            projected = [self.target["projector"](each) for each in whole.followed.detach().unbind(1)]
        partners = torch.cat(projected[::-1])
        if spec.method == "moco":
            keys = functional.normalize(partners)
            self._keys = keys[: whole.rows]
            return pair_losses.info_nce(torch.cat([first, second]), keys, self.queue.points, spec.temperature or 1)
        predictions = torch.cat([self.model["predictor"](each) for each in (first, second)])
        return pair_losses.cosine_distance(predictions, partners)


def _resolve(spec: JobSpec, options: ContrastiveSpec, data: Description) -> JobSpec:
    # A queue as long as the data would hold each row's own earlier key as a negative.
    queue = max(spec.decided_batch_size, min(4096, data.train_rows // 4))
    resolved = resolve_encoder(options, data, temperature=0.2, momentum=0.99, queue_size=queue, off_diagonal=5e-3)
    return spec.replace(trainer=resolved)


FAMILY = Family(Contrastive, _resolve, predictor=EncoderPredictor, backbone="model.encoder.")
