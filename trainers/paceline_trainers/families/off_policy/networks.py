"""Policies and critics. They take scaled observations, and continuous actions that run from -1 to 1."""

import math

import torch
from torch import Tensor, nn

from paceline_trainers.data.world import World
from paceline_trainers.networks import Chosen, build_network

LOG_STD = (-5.0, 1.0)


class Senses(nn.Module):
    """Gives each category of an observation an input of its own."""

    def __init__(self, world: World) -> None:
        super().__init__()
        counts = torch.tensor(world.categories, dtype=torch.int64)
        self.width = sum(world.categories) or world.observed
        self.columns = nn.Buffer(torch.arange(len(counts)).repeat_interleave(counts), persistent=False)
        self.values = nn.Buffer(
            torch.tensor([value for count in world.categories for value in range(count)]), persistent=False
        )

    def forward(self, observations: Tensor) -> Tensor:
        return (observations[:, self.columns] == self.values).float() if len(self.columns) else observations


class Critics(nn.ModuleList):
    """Several estimates of a value, as (critics, rows, outputs)."""

    def __init__(self, network: Chosen, inputs: int, outputs: int, count: int) -> None:
        super().__init__(build_network(network, (inputs,), outputs) for _ in range(count))

    def forward(self, inputs: Tensor) -> Tensor:
        values: list[Tensor] = [critic(inputs) for critic in self]
        return (torch.stack(values) if len(values) > 1 else values[0].unsqueeze(0)).float()


class CategoricalPolicy(nn.Module):
    def __init__(self, network: Chosen, inputs: int, world: World) -> None:
        super().__init__()
        self.network = build_network(network, (inputs,), world.choices)

    def forward(self, states: Tensor) -> Tensor:
        """The log-probability of each action."""
        logits: Tensor = self.network(states)
        return logits.float().log_softmax(1)

    def greedy(self, states: Tensor) -> Tensor:
        return self.forward(states).argmax(1, keepdim=True)

    def sample(self, states: Tensor) -> Tensor:
        scores = self.forward(states)
        return (scores - torch.empty_like(scores).exponential_().log()).argmax(1, keepdim=True)

    def log_probability(self, states: Tensor, actions: Tensor) -> Tensor:
        return self.forward(states).gather(1, actions.long())[:, 0]


class GaussianPolicy(nn.Module):
    """About a mean within the bounds. Actions on a bound, which files are full of, have a finite log-probability."""

    def __init__(self, network: Chosen, inputs: int, world: World) -> None:
        super().__init__()
        self.network = build_network(network, (inputs,), 2 * world.acted)

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """The mean before its tanh, and the log of the standard deviation."""
        mean, log_std = self.network(states).float().chunk(2, 1)
        return mean, log_std.clamp(*LOG_STD)

    def greedy(self, states: Tensor) -> Tensor:
        return self.forward(states)[0].tanh()

    def sample(self, states: Tensor) -> Tensor:
        mean, log_std = self.forward(states)
        return torch.addcmul(mean.tanh(), log_std.exp(), torch.randn_like(mean)).clamp(-1, 1)

    def log_probability(self, states: Tensor, actions: Tensor) -> Tensor:
        mean, log_std = self.forward(states)
        return _log_density((actions - mean.tanh()) / log_std.exp(), log_std).sum(1)


class SquashedPolicy(GaussianPolicy):
    """The tanh of a Gaussian, with the temperature that SAC learns beside it."""

    def __init__(self, network: Chosen, inputs: int, world: World) -> None:
        super().__init__(network, inputs, world)
        self.log_temperature = nn.Parameter(torch.zeros(()))

    def sample(self, states: Tensor) -> Tensor:
        mean, log_std = self.forward(states)
        return torch.addcmul(mean, log_std.exp(), torch.randn_like(mean)).tanh()

    def draw(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Actions that gradients pass through, and their log-probabilities."""
        mean, log_std = self.forward(states)
        noise = torch.randn_like(mean)
        raw = torch.addcmul(mean, log_std.exp(), noise)
        log_slope = 2 * (math.log(2) - raw - nn.functional.softplus(-2 * raw))  # log(1 - tanh²), without overflow
        return raw.tanh(), (_log_density(noise, log_std) - log_slope).sum(1)


def _log_density(noise: Tensor, log_std: Tensor) -> Tensor:
    return -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
