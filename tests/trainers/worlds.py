"""Small environments whose best policies and values can be worked out by hand. Jobs take this file as own code."""

import os

import gymnasium
import numpy as np
from gymnasium import spaces


class Homing(gymnasium.Env):
    """A point on a line moves by up to 0.5 a step, and loses its distance from 0. In seven steps, standing still
    loses about 5, running off about 12, and the best policy 0.25."""

    observation_space = spaces.Box(-2, 2, (1,))

    def __init__(self, discrete=False, replays=True):
        self.action_space = spaces.Discrete(5, start=-2) if discrete else spaces.Box(0, 4, (1,))
        self._middle, self._replays = 0 if discrete else 2, replays

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed if self._replays else int.from_bytes(os.urandom(4)))
        self._place = self.np_random.uniform(0.5, 1, 1) * self.np_random.choice([-1, 1])
        return self._place.astype(np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self._place = np.clip(self._place + (action - self._middle) / 4, -2, 2)
        return self._place.astype(np.float32), -abs(self._place[0]), False, False, {}


class Treadmill(gymnasium.Env):
    """Pays 1 a step. Every episode begins in state 0, and is then in state 1, where it may end."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(2)

    def __init__(self, ends=False):
        self._ends = ends

    def reset(self, *, seed=None, options=None):
        self._state = 0
        return 0, {}

    def step(self, action):
        ended, self._state = self._ends and self._state == 1, 1
        return 1, 1.0, ended, False, {}


class Broken(Homing):
    def __init__(self, observation_space=None, action_space=None, reward=0.0):
        super().__init__()
        self.observation_space = observation_space or self.observation_space
        self.action_space, self._reward = action_space or self.action_space, reward

    def step(self, action):
        return super().step(action)[0], self._reward, False, False, {}


def with_a_dict():
    return Broken(observation_space=spaces.Dict({"place": Homing.observation_space}))


def with_pictures():
    return Broken(observation_space=spaces.Box(0, 255, (84, 84, 3), np.uint8))


def with_another_shape():
    return Broken(observation_space=spaces.Box(-2, 2, (3,)))


def with_buttons():
    return Broken(action_space=spaces.MultiBinary(3))


def with_no_reward():
    return Broken(reward=float("nan"))


if "Homing-v0" not in gymnasium.registry:
    gymnasium.register("Homing-v0", Homing, max_episode_steps=7)
