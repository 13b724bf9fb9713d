"""What the multi-view methods share: Gaussian codes, a critic for their mutual information, and the ramp of beta."""

from torch import Tensor, nn, randn_like

from paceline.spec.families.representation import MultiviewSpec
from paceline_trainers.data.description import Description
from paceline_trainers.engine import Batch, Part, Run
from paceline_trainers.families.representation.networks import coder, head
from paceline_trainers.families.representation.pair_losses import jensen_shannon
from paceline_trainers.families.representation.trainer import Representation

VIEWS = ("first", "second")
FIRST_LOG_SPREAD = -2.0
"""A new encoder's means are small. Noise of spread 1 would hide them from the critic."""


class Multiview(Representation):
    remedy = "a lower trainer.beta"

    def __init__(self, spec: MultiviewSpec, data: Description) -> None:
        super().__init__(spec, data)
        self.spec, self.beta = spec, 0.0
        self.separate = data.second is not None
        self.encoders = nn.ModuleDict({view: self.new_encoder(view) for view in VIEWS[: 1 + self.separate]})
        self.critic = nn.ModuleDict({view: head(spec.width, spec.width, normed=False) for view in self.encoders})
        self.parts = {"encoder": Part(self.encoders), "critic": Part(self.critic)}
        self.twins = dict(zip(VIEWS, VIEWS if self.separate else ("first", "first"), strict=True))
        """For each view, the one whose encoder and critic it uses."""

    def new_encoder(self, view: str) -> nn.Module:
        layout = self.spec.second_network if view == "second" else None
        return coder(layout or self.spec.network, self.views[VIEWS.index(view)].shape, 2 * self.spec.width)

    def step(self, run: Run) -> None:
        if last := self.spec.beta:
            first = self.spec.beta_start or last
            self.beta = first * (last / first) ** (run.step / max(1, run.total_steps - 1))
        super().step(run)

    def posterior(self, encoder: str, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The means, and the logarithms of the standard deviations."""
        mean, log_spread = self.encoded(self.encoders[encoder], rows, 2 * self.spec.width).chunk(2, 1)
        return mean, (log_spread + FIRST_LOG_SPREAD).clamp(-7, 3)

    def information(self, whole: Batch) -> Tensor:
        first, second = (self.critic[self.twins[view]](whole[view]) for view in VIEWS)
        return jensen_shannon(first, second)


def drawn(mean: Tensor, log_spread: Tensor) -> Tensor:
    return mean + log_spread.exp() * randn_like(mean)


def divergence(one: tuple[Tensor, Tensor], other: tuple[Tensor, Tensor]) -> Tensor:
    """KL(one ‖ other) for each row, between diagonal Gaussians."""
    log_ratio, distance = one[1] - other[1], (one[0] - other[0]) * (-other[1]).exp()
    return (((2 * log_ratio).exp() + distance.square() - 1) / 2 - log_ratio).sum(1)
