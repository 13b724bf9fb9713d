"""Writes pendulum.npz: logged episodes, of which a quarter are a scripted controller's and the rest are random."""

from pathlib import Path

import gymnasium
import numpy as np

ARRAYS = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated")


def balance(observation):
    return int(observation @ [0.1, 0.5, 10, 2] > 0)


def swing_up(observation):
    cos, sin, speed = observation
    energy = speed**2 / 2 + 15 * (cos - 1)
    torque = -10 * np.arctan2(sin, cos) - 2 * speed if cos > 0.85 else -energy * (speed or 1)
    return np.clip([torque], -2, 2).astype(np.float32)


CONTROLLERS = {"CartPole-v1": balance, "Pendulum-v1": swing_up}


def mixed_file(name, path, seed, rows=30_000):
    environment, found = gymnasium.make(name), []
    environment.action_space.seed(seed)
    environment.reset(seed=seed)
    for act, until in ((CONTROLLERS[name], rows // 4), (lambda _: environment.action_space.sample(), rows)):
        while len(found) < until:
            observation, ends = environment.reset()[0], ()
            while not any(ends):
                after, reward, *ends, _ = environment.step(action := act(observation))
                found.append((observation, action, reward, after, *ends))
                observation = after
    np.savez(path, **dict(zip(ARRAYS, map(np.array, zip(*found, strict=True)), strict=True)))


if __name__ == "__main__":
    mixed_file("Pendulum-v1", Path(__file__).with_name("pendulum.npz"), seed=0)
