"""Double Q-learning, with ε-greedy exploration."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from paceline.spec.families.off_policy import OffPolicySpec
from paceline_trainers.data.description import Description
from paceline_trainers.engine import Batch, Losses, Run
from paceline_trainers.families.off_policy.networks import Critics
from paceline_trainers.families.off_policy.trainer import OffPolicy


class Dqn(OffPolicy):
    def __init__(self, spec: OffPolicySpec, data: Description) -> None:
        super().__init__(spec, data)
        self.begin(Critics(self.network, self.inputs, self.world.choices, count=1))
        self._epsilon = torch.ones(())
        """A tensor, so that a compiled `explore` follows it."""

    def step(self, run: Run) -> None:
        self._epsilon = self._epsilon.to(run.device).fill_(self.epsilon(run))
        super().step(run)

    def epsilon(self, run: Run) -> float:
        falling = (self.spec.exploration_fraction or 0.0) * run.total_steps
        final = self.spec.final_epsilon or 0.0
        return final + (1 - final) * max(0.0, 1 - run.step / falling) if falling else final

    def greedy(self, states: Tensor) -> Tensor:
        return self.critic.forward(states)[0].argmax(1, keepdim=True)

    def explore(self, states: Tensor) -> Tensor:
        curious = torch.rand(len(states), 1, device=states.device) < self._epsilon
        return torch.where(curious, self.at_random(states), self.greedy(states))

    def critic_losses(self, batch: Batch) -> Losses:
        with torch.no_grad():
            ahead = self.target(batch.next)[0].gather(1, self.greedy(batch.next))[:, 0]
        values = self.critic(batch.observation)[0].gather(1, batch.action.long())[:, 0]
        loss = functional.mse_loss(values, torch.addcmul(batch.reward, batch.discount, ahead))
        return Losses(critic=loss, metrics={"value": values.mean()})

    def end_epoch(self, run: Run) -> Mapping[str, float]:
        return {**super().end_epoch(run), "train/epsilon": self.epsilon(run)}
