"""The multi-view information bottleneck (Federici et al. 2020). With no beta, it is InfoMax."""

from collections.abc import Mapping

from torch import Tensor

from paceline_trainers.engine import Batch, Losses
from paceline_trainers.families.representation.multiview import VIEWS, Multiview, divergence, drawn


class Mib(Multiview):
    def embed(self, chunk: Batch) -> Mapping[str, Tensor]:
        one, other = (
            self.posterior(self.twins[view], rows) for view, rows in zip(VIEWS, self.pair(chunk), strict=True)
        )
        codes = {"first": drawn(*one), "second": drawn(*other)}
        return codes | {"kl_first": divergence(one, other), "kl_second": divergence(other, one)}

    def objective(self, whole: Batch) -> Losses:
        information, first, second = self.information(whole), whole.kl_first.mean(), whole.kl_second.mean()
        return Losses(
            encoder=self.beta * (first + second) / 2 - information,
            critic=-information,
            metrics={"mutual_information": information, "kl_first": first, "kl_second": second},
        )

    def predict(self, batch: Batch) -> Tensor:
        return self.posterior("first", batch.inputs)[0]
