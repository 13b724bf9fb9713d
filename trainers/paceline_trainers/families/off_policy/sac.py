"""Soft actor-critic."""

import torch
from torch import Tensor

from paceline.spec.families.off_policy import OffPolicySpec
from paceline_trainers.data.description import Description
from paceline_trainers.engine import Batch, Losses
from paceline_trainers.families.off_policy.networks import Critics, SquashedPolicy
from paceline_trainers.families.off_policy.trainer import OffPolicy


class Sac(OffPolicy):
    def __init__(self, spec: OffPolicySpec, data: Description) -> None:
        super().__init__(spec, data)
        self.policy = SquashedPolicy(self.network, self.inputs, self.world)
        self.begin(Critics(self.network, self.inputs + self.world.acted, 1, count=2), self.policy)

    def greedy(self, states: Tensor) -> Tensor:
        return self.policy.greedy(states)

    def explore(self, states: Tensor) -> Tensor:
        return self.policy.sample(states)

    def _soft_value(self, critics: Critics, states: Tensor) -> tuple[Tensor, Tensor]:
        actions, log_probability = self.policy.draw(states)
        value = critics(torch.cat([states, actions], 1)).amin(0)[:, 0]
        return value - self.policy.log_temperature.detach().exp() * log_probability, log_probability

    def critic_losses(self, batch: Batch) -> Losses:
        with torch.no_grad():
            wanted = torch.addcmul(batch.reward, batch.discount, self._soft_value(self.target, batch.next)[0])
        values = self.critic(torch.cat([batch.observation, batch.action], 1))[..., 0]
        return Losses(critic=(values - wanted).square().mean(), metrics={"value": values.mean()})

    def policy_losses(self, batch: Batch) -> Losses:
        value, log_probability = self._soft_value(self.critic, batch.observation)
        entropy, log_temperature = -log_probability.detach().mean(), self.policy.log_temperature
        # The temperature falls while the entropy is above its aim, which is -1 for each number of an action.
        loss = log_temperature * (entropy + self.world.acted) - value.mean()
        return Losses(policy=loss, metrics={"entropy": entropy, "temperature": log_temperature.exp()})
