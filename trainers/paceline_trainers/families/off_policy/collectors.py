"""Steps environments. Each runs on one rank, and every rank learns all that happened in it.

An environment is never saved. An episode is its seed and its actions so far, and is played again after a resume.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from paceline.spec.families.off_policy import OffPolicySpec
from paceline_trainers.data.cache import Alive, NumpyArray
from paceline_trainers.data.world import World
from paceline_trainers.engine import Run, TrainingError
from paceline_trainers.engine.randomness import derive_seed
from paceline_trainers.families.off_policy.environments import Environment, make_environment
from paceline_trainers.families.off_policy.transitions import RowLayout, look_ahead

Act = Callable[[NumpyArray], NumpyArray]
"""From rows of observations to rows of actions, as the trainer counts them."""


class Stage:
    """An environment that takes and gives flat rows."""

    def __init__(self, spec: OffPolicySpec, world: World) -> None:
        self._environment: Environment = make_environment(spec)
        self._name = spec.environment
        self._world = world
        self._middle, self._half = world.action_scale()

    def reset(self, seed: int) -> NumpyArray:
        return self._flat(self._environment.reset(seed=seed)[0])

    def step(self, action: NumpyArray) -> tuple[NumpyArray, float, bool, bool]:
        world, space = self._world, self._environment.action_space
        if world.choices:
            taken: Any = int(action[0]) + world.first_choice
        else:
            scaled = (self._middle + self._half * action).clip(world.action_low, world.action_high)
            taken = scaled.astype(space.dtype).reshape(world.action_shape)
        observation, reward, terminated, truncated, _ = self._environment.step(taken)
        return self._flat(observation), float(np.asarray(reward).item()), bool(terminated), bool(truncated)

    def _flat(self, observation: Any) -> NumpyArray:
        row = np.array(observation, np.float32).ravel()
        if len(row) != self._world.observed:
            space = f"its observation space has the shape {self._world.observation_shape}"
            raise TrainingError(
                "user_code", f"{self._name} gave an observation of shape {np.shape(observation)}; {space}"
            )
        return row


def play(stages: list[Stage], seeds: list[int], act: Act, alive: Alive) -> list[float]:
    """The returns of one episode on each stage, all played side by side."""
    observations = np.stack([stage.reset(seed) for stage, seed in zip(stages, seeds, strict=True)])
    returns, running = [0.0] * len(seeds), set(range(len(seeds)))
    while running:
        actions = act(observations)
        for index in sorted(running):
            observations[index], reward, *ends = stages[index].step(actions[index])
            returns[index] += reward
            if any(ends):
                running.remove(index)
        alive()
    return returns


@dataclass
class Episode:
    number: int = 0
    actions: list[list[float]] = field(default_factory=list)
    reward: float = 0.0
    waiting: list[NumpyArray] = field(default_factory=list)
    """Transitions that cannot yet look ahead as far as they should."""


class Collectors:
    """A step's record is a transition whose `discount` column says if it terminated, then whether its episode has
    ended, and then the observation from which its collector goes on."""

    def __init__(self, spec: OffPolicySpec, world: World) -> None:
        self._spec = spec
        self._world = world
        self._columns = RowLayout(world)
        self._stages: dict[int, Stage] | None = None
        self._episodes = [Episode() for _ in range(spec.collectors or 0)]
        self._observations = np.zeros((len(self._episodes), world.observed), np.float32)
        self.steps = 0
        self.returns: list[float] = []
        """Of the episodes that have ended since the trainer last cleared it."""

    def collect(self, run: Run, act: Act) -> NumpyArray:
        """Take a round of steps, and return the transitions that are ready for the buffer."""
        ready = self._take_the_stage(run) if self._stages is None else []
        run.enter("round", run.step)  # only an attempt's first round takes the stage, which must not move the noise
        columns, observations, stages = self._columns, self._observations, self._stages or {}
        records = np.zeros(
            (self._spec.collect_steps or 1, len(observations), columns.width + 1 + self._world.observed), np.float32
        )
        numbers = [episode.number for episode in self._episodes]
        for step in records:
            actions = act(observations)  # for all collectors, so that the noise does not depend on the ranks
            for index, stage in stages.items():
                record = step[index]
                record[columns.observation], record[columns.action] = observations[index], actions[index]
                after, record[columns.reward], terminated, truncated = stage.step(record[columns.action])
                record[columns.next], record[columns.discount] = after, terminated
                if terminated or truncated:
                    numbers[index] += 1
                    record[columns.width], after = 1, stage.reset(_seed(run, index, numbers[index]))
                record[columns.width + 1 :] = observations[index] = after
            run.alive()
        records = run.pool(torch.from_numpy(records)).numpy()
        if not np.isfinite(records).all():
            what = f"an observation or a reward that is not finite, after {self.steps:,} steps"
            raise TrainingError("data", f"{self._spec.environment} gave {what}")
        observations[:] = records[-1, :, columns.width + 1 :]
        self.steps += records.shape[0] * records.shape[1]
        return np.concatenate([*ready, *(self._take_in(index, records[:, index]) for index in range(len(numbers)))])

    def _take_in(self, index: int, records: NumpyArray) -> NumpyArray:
        columns, episode = self._columns, self._episodes[index]
        for record in records:
            episode.actions.append(record[columns.action].tolist())
            episode.reward += float(record[columns.reward])
            episode.waiting.append(record[: columns.width + 1])
            if record[columns.width]:
                self.returns.append(episode.reward)
                episode.number, episode.actions, episode.reward = episode.number + 1, [], 0.0
        return self._release(episode)

    def _release(self, episode: Episode) -> NumpyArray:
        columns, steps = self._columns, self._spec.return_steps or 1
        if (count := len(episode.waiting) - min(steps - 1, len(episode.actions))) <= 0:
            return np.zeros((0, columns.width), np.float32)
        rows, episode.waiting = np.stack(episode.waiting), episode.waiting[count:]
        last, rows[:, columns.reward], rows[:, columns.discount] = look_ahead(
            rows[:, columns.reward], rows[:, columns.discount], rows[:, -1], steps, self._spec.discount
        )
        rows[:, columns.next] = rows[last, columns.next]
        return rows[:count, :-1]

    def _take_the_stage(self, run: Run) -> list[NumpyArray]:
        """Bring this rank's environments to where the episodes are. Returns what is left of those that it could not."""
        self._stages = {index: Stage(self._spec, self._world) for index in run.deal(len(self._episodes))}
        found = np.zeros((len(self._episodes), 1 + self._world.observed), np.float32)
        for index, stage in self._stages.items():
            episode = self._episodes[index]
            observation = self._replay(run, stage, index)
            if observation is None or (self.steps and not np.array_equal(observation, self._observations[index])):
                found[index, 0], observation = 1, stage.reset(_seed(run, index, episode.number + 1))
            found[index, 1:] = observation
        found = run.pool(torch.from_numpy(found)).numpy()
        self._observations[:] = found[:, 1:]
        lost = [self._episodes[index] for index in np.flatnonzero(found[:, 0])]
        for episode in lost:
            episode.number, episode.actions, episode.reward = episode.number + 1, [], 0.0
        if lost:
            cause = f"{self._spec.environment} does not replay the same way from its seed"
            anew = f"a new episode starts for {len(lost)} of {len(found)} collectors"
            run.event("episode_restarted", f"{cause}, so {anew}. The model will differ from an unbroken run's.")
        return [self._release(episode) for episode in lost]

    def _replay(self, run: Run, stage: Stage, index: int) -> NumpyArray | None:
        episode, total = self._episodes[index], 0.0
        observation = stage.reset(_seed(run, index, episode.number))
        for action in episode.actions:
            observation, reward, *ends = stage.step(np.array(action, np.float32))
            total += float(np.float32(reward))
            if any(ends):
                return None
            run.alive()
        return observation if total == episode.reward else None

    def state_dict(self) -> dict[str, Any]:
        episodes = [
            [each.number, torch.tensor(each.actions), each.reward, torch.from_numpy(np.array(each.waiting))]
            for each in self._episodes
        ]
        observations, returns = torch.from_numpy(self._observations), torch.tensor(self.returns, dtype=torch.float64)
        return {"steps": self.steps, "returns": returns, "observations": observations, "episodes": episodes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps, self.returns = state["steps"], state["returns"].tolist()
        self._observations = state["observations"].numpy()
        self._episodes = [
            Episode(number, actions.tolist(), reward, list(waiting.numpy()))
            for number, actions, reward, waiting in state["episodes"]
        ]


def _seed(run: Run, collector: int, episode: int) -> int:
    return derive_seed(run.seed, "episode", collector, episode) % 2**31  # as some simulators take no more
