"""Makes a job's Gymnasium environment, and reads its spaces."""

import importlib
import warnings
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from paceline.errors import nearest
from paceline.formats.files.streams import DataError
from paceline.spec.code import FactorySpec
from paceline.spec.families.off_policy import OffPolicySpec
from paceline_trainers.data.world import MAX_WIDTH, World
from paceline_trainers.own_code import call_factory

Environment = gymnasium.Env[Any, Any]

DEFAULT_EPISODE_STEPS = 1000
UNBOUNDED = 1e6
"""Environments write "no bound" as infinity, or as a huge number."""


def make_environment(spec: OffPolicySpec) -> Environment:
    """Its episodes are cut off at `max_episode_steps`, once that is decided."""
    name = spec.environment or ""
    module, _, own = name.rpartition(":")
    module = module.removesuffix(".py").replace("/", ".")
    if module and hasattr(importlib.import_module(module), own):
        factory = FactorySpec(factory=f"{module}:{own}", args=spec.environment_args)
        made: Environment = call_factory(factory, gymnasium.Env)
        return gymnasium.wrappers.TimeLimit(made, spec.max_episode_steps) if spec.max_episode_steps else made
    try:
        with warnings.catch_warnings(action="ignore"):
            return gymnasium.make(own, spec.max_episode_steps, True, **spec.environment_args)
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise DataError(f"{name} needs a package that this worker lacks: {error}") from None
    except gymnasium.error.DeprecatedEnv as error:
        raise DataError(f"trainer.environment: {error}") from None
    except gymnasium.error.Error as error:
        if own in gymnasium.registry:
            raise DataError(f"{name} cannot be made: {error}") from None
        hint = f'Did you mean "{likely}"?' if (likely := nearest(own, gymnasium.registry)) else ""
        other = "One from another package is named package:id, which counts as own code."
        raise DataError(f'trainer.environment: Gymnasium has no environment "{own}". {hint or other}') from None
    except TypeError as error:
        if spec.factories():
            raise
        raise DataError(f"trainer.environment_args: {str(error).partition(' was raised')[0]}") from None


def describe_environment(spec: OffPolicySpec) -> World:
    with make_environment(spec) as environment:
        registered, name = environment.spec, spec.environment or ""
        name = registered.id if registered and ":" not in name else name
        limit = spec.max_episode_steps or (registered and registered.max_episode_steps) or DEFAULT_EPISODE_STEPS
        found = _observations(name, environment.observation_space) | _actions(name, environment.action_space)
    world = World(environment=name, max_episode_steps=limit, **found)
    if (widest := max(sum(world.categories), world.observed, world.choices, world.acted)) > MAX_WIDTH:
        raise DataError(f"{name} has {widest:,} numbers or choices in an observation or action, over {MAX_WIDTH:,}")
    return world


def _observations(name: str, space: spaces.Space[Any]) -> dict[str, Any]:
    if isinstance(space, spaces.Tuple) and all(isinstance(each, spaces.Discrete) for each in space):
        space = spaces.MultiDiscrete([each.n for each in space], start=[each.start for each in space])
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        first = np.ravel(space.start)
        bounds = {"observation_low": first.tolist(), "observation_high": (first + counts - 1).tolist()}
        return {"observation_shape": space.shape, "categories": counts.tolist(), **bounds}
    if isinstance(space, spaces.MultiBinary):
        space = spaces.Box(0, 1, space.shape)
    if not isinstance(space, spaces.Box):
        advice = "wrap it in gymnasium.wrappers.FlattenObservation, as own code"
        raise DataError(f"{name} has the unsupported observation space {str(space)[:200]}; {advice}")
    if len(space.shape) >= 2 and space.dtype == np.uint8 and space.high.max() == 255:
        raise DataError(f"{name} has an unsupported observation space: images, of shape {space.shape}")
    low, high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
    bounded = np.maximum(np.abs(low), np.abs(high)) < UNBOUNDED
    low, high = np.where(bounded, low, 0.0), np.where(bounded, high, 0.0)
    return {"observation_shape": space.shape, "observation_low": low.tolist(), "observation_high": high.tolist()}


def _actions(name: str, space: spaces.Space[Any]) -> dict[str, Any]:
    if isinstance(space, spaces.Discrete):
        return {"choices": int(space.n), "first_choice": int(space.start)}
    if not (isinstance(space, spaces.Box) and space.is_bounded() and np.issubdtype(space.dtype, np.floating)):
        supported = "actions must be Discrete, or a Box of floats with finite bounds"
        raise DataError(f"{name} has the unsupported action space {str(space)[:200]}; {supported}")
    low, high = space.low.ravel().tolist(), space.high.ravel().tolist()
    return {"action_shape": space.shape, "action_low": low, "action_high": high}
