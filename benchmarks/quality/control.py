"""The off-policy methods, with every default, on Gymnasium's classic tasks.

A final return is the mean of 100 episodes that the best checkpoint plays here, on seeds that training never saw.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import torch

from benchmarks.quality.training import trained
from examples.control.make_data import CONTROLLERS, mixed_file

ONLINE = {"CartPole-v1": (60_000, 475), "Pendulum-v1": (20_000, -200), "Acrobot-v1": (100_000, -100)}
"""The steps that each task is given, and the return that solves it."""


def mean_return(name, act, episodes=100):
    environments = gymnasium.make_vec(name, episodes, "sync")
    observations, returns, running = environments.reset(seed=5000)[0], np.zeros(episodes), np.ones(episodes, bool)
    while running.any():
        actions = np.reshape(act(observations), environments.action_space.shape)
        observations, rewards, terminated, truncated, _ = environments.step(actions)
        returns += rewards * running
        running &= ~(terminated | truncated)
    return returns.mean()


def train_with(spec, more):
    with tempfile.TemporaryDirectory() as folder:
        return trained(spec | more | {"trainer": spec["trainer"] | more.get("trainer", {})}, folder)


def online(name, seed, more):
    (steps, goal), per_epoch = ONLINE[name], 2000 if name == "Pendulum-v1" else 5000
    trainer = {"kind": "off_policy", "environment": name}
    model, printed, seconds = train_with({"trainer": trainer, "epochs": steps / per_epoch, "seed": seed}, more)
    assert model.spec.trainer.steps_per_epoch == per_epoch
    returns = [float(each) for each in re.findall(r"val/return (\S+?),?(?:\s|$)", printed)]
    first = next((f"{epoch * per_epoch:,}" for epoch, each in enumerate(returns, 1) if each >= goal), "no")
    final = f"final return {mean_return(name, model.predict):.1f}; {seconds:.0f} s of CPU"
    print(f"{name}, {model.spec.trainer.method}, seed {seed}: {goal} after {first} steps; {final}; {returns}")


def offline(name, seed, methods, more):
    with tempfile.TemporaryDirectory() as folder:
        mixed_file(name, file := Path(folder, "mixed.npz"), seed)
        cloning = {"trainer": {"kind": "supervised", "network": {"name": "mlp", "hidden": [128, 128]}}}
        data = {"train": file, "features": ["observations"], "target": "actions"}
        for method in methods:
            trainer = {"kind": "off_policy", "method": method, "environment": name}
            spec = cloning | {"data": data} if method == "cloning" else {"trainer": trainer, "data": file}
            model, printed, seconds = train_with(spec | {"seed": seed}, {} if method == "cloning" else more)
            returns = re.findall(r"val/return (\S+?),?(?:\s|$)", printed)
            final = f"final return {mean_return(name, model.predict):.1f}; {seconds:.0f} s of CPU"
            print(f"{name} from a file, {method}, seed {seed}: {final}; {', '.join(returns)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=["environment", "file"])
    parser.add_argument("tasks", nargs="*")
    parser.add_argument("--methods", nargs="+", default=["cloning", "awr", "awac", "crr"], help="for a file")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--spec", type=json.loads, default={}, help="fields to set, as JSON")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for task in arguments.tasks or (CONTROLLERS if arguments.source == "file" else ONLINE):
        for seed in arguments.seeds:
            if arguments.source == "file":
                offline(task, seed, arguments.methods, arguments.spec)
            else:
                online(task, seed, arguments.spec)
