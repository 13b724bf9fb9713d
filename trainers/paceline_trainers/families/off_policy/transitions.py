"""Transitions as rows of one flat tensor, whether they come from a file or from collectors."""

import math
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from paceline.formats.files.streams import DataError
from paceline.formats.transitions import choose_transitions
from paceline_trainers.data.arrays import read_array, read_shapes
from paceline_trainers.data.cache import Alive, Decoded, Location, NumpyArray, mapped, npy_writer, rows_in_block
from paceline_trainers.data.world import MAX_WIDTH, World
from paceline_trainers.engine import Batch

Arrays = Mapping[str, Decoded]


class RowLayout:
    """Where a row keeps each thing. A row's value is its `reward` + its `discount` times that of `next`."""

    def __init__(self, world: World) -> None:
        observed, acted = world.observed, world.acted
        self.observation = slice(0, observed)
        self.next = slice(observed, 2 * observed)
        self.action = slice(2 * observed, 2 * observed + acted)
        self.reward, self.discount = self.action.stop, self.action.stop + 1
        self.width = self.discount + 1

    def split(self, rows: Tensor) -> Batch:
        return Batch(
            {name: rows[:, getattr(self, name)] for name in ("observation", "next", "action", "reward", "discount")}
        )


def look_ahead(
    rewards: NumpyArray, terminated: NumpyArray, ends: NumpyArray, steps: int, discount: float
) -> tuple[NumpyArray, NumpyArray, NumpyArray]:
    """For each of a run of transitions: the last that it looks ahead to, the discounted sum of the rewards up to
    there, and the weight of the value that follows. That is 0 only after termination, and not after a time limit."""
    first = np.arange(len(rewards))
    end = np.minimum.accumulate(np.where(ends, first, len(rewards) - 1)[::-1])[::-1]
    last = np.minimum(first + steps - 1, end)
    weights = discount ** (last - first + 1.0)
    backwards = accumulate(rewards[::-1].tolist(), lambda later, reward: reward + discount * later, initial=0.0)
    to_the_end = np.fromiter(backwards, np.float64, len(rewards) + 1)[::-1]
    return last, to_the_end[:-1] - weights * to_the_end[last + 1], np.where(terminated[last], 0, weights)


def read_transitions(location: Location, alive: Alive) -> Arrays:
    names = choose_transitions(read_shapes(location) if location.form() == "arrays" else {})
    arrays = {array: read_array(location, name, alive) for array, name in names.items()}
    for array, each in arrays.items():
        if each.values.dtype.kind in "US":
            raise DataError(f"{each.origin} holds text, and must hold numbers")
        if array in ("terminated", "truncated"):
            _refuse_rows(each, ~np.isin(each.values, (0, 1)), "it must be true or false")
    return arrays


def guess_world(arrays: Arrays) -> World:
    """With no environment to ask, integer actions are choices, and others keep within the range of the file's."""
    actions, shape = arrays["actions"].values, arrays["observations"].values.shape[1:]
    if actions.dtype.kind == "f" or math.prod(actions.shape[1:]) > 1:
        low, high = actions.min(0).ravel().tolist(), actions.max(0).ravel().tolist()
        return World(observation_shape=shape, action_shape=actions.shape[1:], action_low=low, action_high=high)
    first = int(actions.min())
    if (choices := int(actions.max()) - first + 1) > MAX_WIDTH:
        raise DataError(f"{arrays['actions'].origin} spans {choices:,} choices; save continuous actions as floats")
    return World(observation_shape=shape, choices=choices, first_choice=first)


def check_fit(arrays: Arrays, world: World, environment: str) -> None:
    for array, shape in (("observations", world.observation_shape), ("actions", world.action_shape)):
        if math.prod(found := arrays[array].values.shape[1:]) != math.prod(shape):
            raise DataError(f"{arrays[array].origin} has rows of shape {found}, but {environment} has {shape}")
    actions = _flat(arrays["actions"].values)
    if world.choices:
        first, last = world.first_choice, world.first_choice + world.choices - 1
        wrong = (actions < first) | (actions > last) | (actions % 1 != 0)
        _refuse_rows(arrays["actions"], wrong, f"{environment} has the actions {first} to {last}")
    for array in ("observations", "next_observations") if world.categories else ():
        values = _flat(arrays[array].values)
        wrong = (values < world.observation_low) | (values > world.observation_high) | (values % 1 != 0)
        _refuse_rows(arrays[array], wrong, f"{environment} has no such observation")


def _refuse_rows(array: Decoded, wrong: NumpyArray, why: str) -> None:
    for row in np.flatnonzero(_flat(wrong).any(1))[:1]:
        raise DataError(f"{array.origin} holds {array.values[row]} in row {row} (counting from 0); {why}")


def _flat(values: NumpyArray) -> NumpyArray:
    return values.reshape(len(values), -1)


def as_rows(location: Location, arrays: Arrays, world: World, steps: int, discount: float, alive: Alive) -> Tensor:
    """Looking ahead stops where the next row does not go on from this one, so a file may be shuffled or cut."""
    observations, nexts, actions = (
        _flat(arrays[name].values) for name in ("observations", "next_observations", "actions")
    )
    count, size, (middle, half) = len(actions), rows_in_block(observations), world.action_scale()

    def write(folder: Path) -> None:
        rewards, terminated, truncated = (
            arrays[name].values.ravel() for name in ("rewards", "terminated", "truncated")
        )
        ends = np.logical_or(terminated, truncated)
        for start in range(0, count - 1, size):
            stop = min(start + size, count - 1)
            ends[start:stop] |= (nexts[start:stop] != observations[start + 1 : stop + 1]).any(1)
        last, sums, weights = look_ahead(rewards, terminated, ends, steps, discount)
        with npy_writer(folder / "rows.npy", (count, RowLayout(world).width), np.float32, location.name) as file:
            for start in range(0, count, size):
                block = slice(start, start + size)
                scaled = (actions[block] - middle) / np.where(half > 0, half, 1)
                scaled = scaled if world.choices else scaled.clip(-1, 1)
                rows = np.column_stack([observations[block], nexts[last[block]], scaled, sums[block], weights[block]])
                file.write(rows.astype(np.float32).tobytes())
                alive()

    folder = location.decoded(["transitions", world.model_dump(mode="json"), steps, discount], write)
    return torch.from_numpy(mapped(folder / "rows.npy"))
