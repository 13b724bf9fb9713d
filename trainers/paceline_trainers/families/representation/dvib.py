"""The disentangled variational information bottleneck (Bao 2021): a shared and a private code for each view.

A code that had to rebuild its own view alone would hold all of it, and the two would not differ. So a view's shared
decoder reads the other view's shared code, and its private decoder adds what is still missing.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from paceline.spec.families.representation import MultiviewSpec
from paceline_trainers.data.description import Description
from paceline_trainers.engine import Batch, Losses, Part
from paceline_trainers.families.generative.trainer import by_row
from paceline_trainers.families.representation.multiview import VIEWS, Multiview, divergence, drawn
from paceline_trainers.families.representation.networks import decoder

PRIORS = {"first": 1.0, "second": 2.0}
"""The mean of each view's private prior. A private encoder gives its code's distance from there."""


class Dvib(Multiview):
    def __init__(self, spec: MultiviewSpec, data: Description) -> None:
        super().__init__(spec, data)
        self.decoders = nn.ModuleDict()
        for name, view in zip(VIEWS, self.views, strict=True):
            self.encoders[f"private_{name}"] = self.new_encoder(name)
            self.decoders.update({f"{code}_{name}": decoder(view.shape, spec.width) for code in ("shared", "private")})
        self.parts = {**self.parts, "decoder": Part(self.decoders)}

    def embed(self, chunk: Batch) -> Mapping[str, Tensor]:
        seen = dict(zip(VIEWS, self.pair(chunk), strict=True))
        wanted = {"first": chunk.inputs, "second": chunk.second} if self.separate else seen
        outputs = {view: drawn(*self.posterior(self.twins[view], seen[view])) for view in VIEWS}
        for view, other in (VIEWS, VIEWS[::-1]):
            mean, log_spread = self.posterior(f"private_{view}", seen[view])
            missing = wanted[view] - self.decoders[f"shared_{view}"](outputs[other]).float()
            added = self.decoders[f"private_{view}"](PRIORS[view] + drawn(mean, log_spread)).float()
            outputs[f"nll_shared_{view}"] = by_row(missing.square()) / 2
            outputs[f"nll_private_{view}"] = by_row((missing.detach() - added).square()) / 2
            outputs[f"kl_{view}"] = divergence((mean, log_spread), (mean.new_zeros(()), mean.new_zeros(())))
        return outputs

    def objective(self, whole: Batch) -> Losses:
        information = self.information(whole)
        means = {name: values.mean() for name, values in whole.items() if name not in VIEWS}
        reconstruction = torch.stack([mean for name, mean in means.items() if name.startswith("nll")]).sum()
        kl, weight = means["kl_first"] + means["kl_second"], self.spec.information_weight or 0
        return Losses(
            encoder=reconstruction - weight * information + self.beta * kl,
            critic=-information,
            decoder=reconstruction,
            metrics=means | {"mutual_information": information},
        )

    def predict(self, batch: Batch) -> Tensor:
        return torch.cat([self.posterior(name, batch.inputs)[0] for name in ("first", "private_first")], 1)
