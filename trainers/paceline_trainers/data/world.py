"""What a policy observes and how it may act. A checkpoint keeps this, so predicting needs no environment."""

import math

import numpy as np
from pydantic import BaseModel, Field

from paceline_trainers.data.cache import NumpyArray

MAX_WIDTH = 65_536
"""Of an observation as a network gets it, and of the actions."""


class World(BaseModel):
    observation_shape: tuple[int, ...]
    observation_low: list[float] = []
    observation_high: list[float] = []
    """For each number of an observation. Where the two are equal, it has no bounds."""
    categories: list[int] = []
    """If an observation's numbers stand for categories, how many each has. They count from `observation_low`."""
    choices: int = 0
    """The number of discrete actions, which count from `first_choice`. 0 if they are continuous."""
    first_choice: int = 0
    action_shape: tuple[int, ...] = ()
    action_low: list[float] = []
    action_high: list[float] = []
    environment: str | None = Field(None, exclude=True)
    max_episode_steps: int | None = Field(None, exclude=True)
    """The environment's id with its version, and its limit on an episode. A checkpoint has both in its spec."""

    @property
    def observed(self) -> int:
        return math.prod(self.observation_shape)

    @property
    def acted(self) -> int:
        """The numbers in an action."""
        return math.prod(self.action_shape)

    def action_scale(self) -> tuple[NumpyArray, NumpyArray]:
        """The middle and the half-width of the actions. Within the trainer they run from -1 to 1, or count from 0."""
        if self.choices:
            return np.array([self.first_choice], np.float64), np.ones(1)
        low, high = np.array(self.action_low), np.array(self.action_high)
        return (low + high) / 2, (high - low) / 2

    def summary(self) -> str:
        kinds = f"{self.observed} number{'s' * (self.observed > 1)}" + (", as categories" if self.categories else "")
        span = f"from {min(self.action_low, default=0):g} to {max(self.action_high, default=0):g}"
        actions = f"one of {self.choices}" if self.choices else f"{self.acted} number{'s' * (self.acted > 1)} {span}"
        return f"An observation is {kinds}, and an action is {actions}."
