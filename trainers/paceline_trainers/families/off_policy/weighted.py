"""AWR, AWAC and CRR: the policy clones the buffer's actions, each weighted by its advantage."""

import math
from abc import abstractmethod

import torch
from torch import Tensor, nn

from paceline.spec.families.off_policy import OffPolicySpec
from paceline_trainers.data.description import Description
from paceline_trainers.engine import Batch, Losses, Run
from paceline_trainers.families.off_policy.networks import CategoricalPolicy, Critics, GaussianPolicy
from paceline_trainers.families.off_policy.trainer import OffPolicy

CRR_SAMPLES = 4
SCALE_DECAY = 0.9


class Scale(nn.Module):
    """The mean square of recent advantages, by which the temperature suits rewards of any size."""

    def __init__(self) -> None:
        super().__init__()
        self.square = nn.Buffer(torch.zeros(()))


class Weighted(OffPolicy):
    def __init__(self, spec: OffPolicySpec, data: Description) -> None:
        super().__init__(spec, data)
        policy = CategoricalPolicy if self.world.choices else GaussianPolicy
        self.policy: CategoricalPolicy | GaussianPolicy = policy(self.network, self.inputs, self.world)
        self.scale = Scale()
        self.begin(self.critics(), self.policy, scale=self.scale)

    @abstractmethod
    def critics(self) -> Critics: ...

    @abstractmethod
    def advantages(self, batch: Batch) -> Tensor: ...

    def greedy(self, states: Tensor) -> Tensor:
        return self.policy.greedy(states)

    def explore(self, states: Tensor) -> Tensor:
        return self.policy.sample(states)

    def weights(self, advantages: Tensor) -> Tensor:
        if self.spec.weights == "binary":
            return (advantages > 0).float()
        scale = torch.where(self.scale.square > 0, self.scale.square.sqrt(), math.inf)  # at first, all weigh 1
        return (advantages / (scale * (self.spec.temperature or 1.0))).exp().clamp(max=self.spec.max_weight)

    def train_policy(self, run: Run, batch: Batch) -> None:
        square, mean = run.update(self.policy_objective, batch)["advantage_square"], self.scale.square
        updated = torch.where(mean > 0, mean.lerp(square, 1 - SCALE_DECAY), square)
        mean.copy_(torch.where(updated.isfinite(), updated, mean))

    def policy_losses(self, batch: Batch) -> Losses:
        with torch.no_grad():
            weights = self.weights(advantages := self.advantages(batch))
        loss = -(weights * self.policy.log_probability(batch.observation, batch.action)).mean()
        return Losses(policy=loss, metrics={"weight": weights.mean(), "advantage_square": advantages.square().mean()})


class Awr(Weighted):
    """A network of states' values fits the returns, and an advantage is a return less that value."""

    def critics(self) -> Critics:
        return Critics(self.network, self.inputs, 1, count=1)

    def _returns(self, batch: Batch) -> Tensor:
        return torch.addcmul(batch.reward, batch.discount, self.target(batch.next)[0, :, 0])

    def critic_losses(self, batch: Batch) -> Losses:
        values = self.critic(batch.observation)[0, :, 0]
        return Losses(critic=(values - self._returns(batch)).square().mean(), metrics={"value": values.mean()})

    def advantages(self, batch: Batch) -> Tensor:
        values: Tensor = self.critic(batch.observation)[0, :, 0]
        return self._returns(batch) - values


class Awac(Weighted):
    """Twin critics rate actions. CRR differs in its weights, and in taking more samples for a state's value."""

    def critics(self) -> Critics:
        world = self.world
        return Critics(self.network, self.inputs + (0 if world.choices else world.acted), world.choices or 1, count=2)

    def _rated(self, critics: Critics, states: Tensor, actions: Tensor) -> Tensor:
        """(critics, rows)"""
        if self.world.choices:
            return critics.forward(states).gather(2, actions.long().expand(len(critics), -1, -1))[..., 0]
        return critics.forward(torch.cat([states, actions], 1))[..., 0]

    def _value(self, critics: Critics, states: Tensor, samples: int) -> Tensor:
        """What the policy can expect."""
        if isinstance(self.policy, CategoricalPolicy):
            return (self.policy.forward(states).exp() * critics.forward(states).amin(0)).sum(1)
        states = states.repeat(samples, 1)
        return self._rated(critics, states, self.policy.sample(states)).amin(0).view(samples, -1).mean(0)

    def critic_losses(self, batch: Batch) -> Losses:
        with torch.no_grad():
            wanted = torch.addcmul(batch.reward, batch.discount, self._value(self.target, batch.next, 1))
        values = self._rated(self.critic, batch.observation, batch.action)
        return Losses(critic=(values - wanted).square().mean(), metrics={"value": values.mean()})

    def advantages(self, batch: Batch) -> Tensor:
        value = self._value(self.critic, batch.observation, CRR_SAMPLES if self.spec.method == "crr" else 1)
        return self._rated(self.critic, batch.observation, batch.action).amin(0) - value
