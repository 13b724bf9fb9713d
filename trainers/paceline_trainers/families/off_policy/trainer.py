"""What off-policy methods share. A step of the engine is a round: collect, train the critic, train the policy."""

import copy
import math
import statistics
from abc import abstractmethod
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from paceline.spec import BestSpec
from paceline.spec.families.off_policy import OffPolicySpec
from paceline.spec.training.networks import AutoNetwork
from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.description import Description
from paceline_trainers.engine import Batch, Losses, Part, Run, Trainer
from paceline_trainers.engine.compile.compiled_steps import Forward
from paceline_trainers.families.off_policy.collectors import Collectors, Stage, play
from paceline_trainers.families.off_policy.networks import Critics, Senses
from paceline_trainers.families.off_policy.replay import Replay
from paceline_trainers.families.off_policy.transitions import RowLayout


class Frame(nn.Module):
    """Between the environment's units and the networks'. It has no weights."""

    def __init__(self, data: Description) -> None:
        super().__init__()
        assert data.world
        self.scale, self.senses = data.inputs.encoder(), Senses(data.world)
        self.middle, self.half_width = (nn.Buffer(torch.tensor(each).float()) for each in data.world.action_scale())

    def forward(self, observations: Tensor) -> Tensor:
        states: Tensor = self.senses.forward(self.scale.forward(observations))
        return states


class OffPolicy(Trainer):
    """A method sets up its networks with `begin`, and says how to act and what its losses are."""

    best = BestSpec(metric="val/return")
    traceable = True

    def __init__(self, spec: OffPolicySpec, data: Description) -> None:
        assert data.world
        assert not isinstance(spec.network, AutoNetwork)
        self.spec, self.world, self.network = spec, data.world, spec.network
        self.updates_per_step = (spec.critic_steps or 0) + (spec.policy_steps or 0)
        self.frame = Frame(data)
        self.inputs = self.frame.senses.width
        self._columns = RowLayout(data.world)
        self.collectors = Collectors(spec, data.world)
        self.replay = Replay(spec.buffer_size, self._columns.width)
        self._stages: list[Stage] = []

    def begin(self, critic: Critics, policy: nn.Module | None = None, **state: nn.Module) -> None:
        self.critic, self.target = critic, copy.deepcopy(critic).requires_grad_(False)
        self._followed: tuple[list[Tensor], list[Tensor]] = list(self.target.parameters()), list(critic.parameters())
        self.parts = ({"policy": Part(policy)} if policy else {}) | {"critic": Part(critic)}
        self.state = {
            "target": self.target,
            "frame": self.frame,
            "collectors": self.collectors,
            "replay": self.replay,
            **state,
        }

    @abstractmethod
    def greedy(self, states: Tensor) -> Tensor:
        """A row for each action, as the buffer holds them."""

    @abstractmethod
    def explore(self, states: Tensor) -> Tensor:
        """It may be traced, so a number that changes with the step must be read from a tensor that changes in place."""

    @abstractmethod
    def critic_losses(self, batch: Batch) -> Losses:
        """A batch has `observation`, `action`, `reward`, `discount` and `next`, ready for the networks."""

    def policy_losses(self, batch: Batch) -> Losses:
        """Only a method that has a policy takes `policy_steps`."""
        raise NotImplementedError

    def train_policy(self, run: Run, batch: Batch) -> None:
        run.update(self.policy_objective, batch)

    def steps_per_epoch(self, run: Run) -> int:
        self._alive = run.alive
        return math.ceil((self.spec.steps_per_epoch or 1) / max(1, self.spec.steps_per_round))

    def step(self, run: Run) -> None:
        spec, collectors = self.spec, self.collectors
        if not run.step:  # a warm start's weights arrive after the trainer is built
            self.target.load_state_dict(self.critic.state_dict())
        if not run.step % self.steps_per_epoch(run):
            collectors.returns.clear()
        if spec.collectors:
            warming = collectors.steps < (spec.warmup_steps or 0)
            choose: Forward = partial(self._choose, self.at_random if warming else self.explore)
            # A second kernel takes seconds to compile, which pays only if the agent acts more often than it updates.
            if run.compiled and not warming and (spec.collect_steps or 1) > self.updates_per_step:
                rows = torch.zeros(spec.collectors, self.world.observed, device=run.device)
                choose = run.compiled.forward("explore", choose, rows)
            act = partial(_act, choose, run.device)
            with run.making_data():
                self.replay.add(torch.from_numpy(collectors.collect(run, act)), run.device)
            if collectors.steps < (spec.warmup_steps or 0) or not (run.source or len(self.replay)):
                return
        for _ in range(spec.critic_steps or 0):
            run.update(self.critic_objective, self.replay.sample(run))
            with torch.no_grad():
                torch._foreach_lerp_(*self._followed, 1 - (spec.target_decay or 0.0))
        for _ in range(spec.policy_steps or 0):
            self.train_policy(run, self.replay.sample(run))

    def critic_objective(self, chunk: Batch) -> Losses:
        return self.critic_losses(self._unpacked(chunk))

    def policy_objective(self, chunk: Batch) -> Losses:
        return self.policy_losses(self._unpacked(chunk))

    def _unpacked(self, chunk: Batch) -> Batch:
        batch = self._columns.split(chunk.transitions)
        batch["observation"], batch["next"] = self.frame(torch.cat([batch.observation, batch.next])).chunk(2)
        return batch

    def at_random(self, states: Tensor) -> Tensor:
        if self.world.choices:
            return torch.randint(self.world.choices, (len(states), 1), device=states.device)
        return 2 * torch.rand(len(states), self.world.acted, device=states.device) - 1

    @torch.no_grad()  # not inference mode, as a user's network may keep a tensor from here for its training
    def _choose(self, policy: Forward, observations: Tensor) -> Tensor:
        return policy(self.frame(observations)).float().nan_to_num()  # it is for the engine to report divergence

    def evaluate(self, batch: Batch) -> Mapping[str, Tensor]:
        self._stages += [Stage(self.spec, self.world) for _ in range(batch.rows - len(self._stages))]
        act = partial(_act, partial(self._choose, self.greedy), self.frame.middle.device)
        returns = play(self._stages[: batch.rows], batch.seeds.tolist(), act, self._alive)
        return {"return": torch.tensor(returns, dtype=torch.float64, device=batch.seeds.device)}

    def end_epoch(self, run: Run) -> Mapping[str, float]:
        if not self.spec.collectors:
            return {}
        returns, steps = self.collectors.returns, self.collectors.steps
        mean = statistics.fmean(returns) if returns else math.nan
        return {"train/return": mean, "train/episodes": float(len(returns)), "train/environment_steps": float(steps)}

    def predict(self, batch: Batch) -> Tensor:
        """Greedy actions, as the environment takes them."""
        actions, world, frame = self.greedy(self.frame.senses(batch.inputs)), self.world, self.frame
        if world.choices:
            return actions[:, 0] + world.first_choice
        return (frame.middle + frame.half_width * actions).reshape(-1, *world.action_shape)


def _act(choose: Forward, device: torch.device, observations: NumpyArray) -> NumpyArray:
    return choose(torch.from_numpy(observations).to(device)).cpu().numpy()
