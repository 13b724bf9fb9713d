"""What the peers share: their options, the data and networks of Paceline's jobs, and how they are timed."""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

OPTIONS = SimpleNamespace(**json.loads(sys.argv[1]))
torch.set_num_threads(OPTIONS.threads)


def images(split, device="cpu"):
    """Scaled and in memory before any clock starts."""
    with np.load(f"{OPTIONS.data}/{split}.npz") as arrays:
        pixels, labels = torch.from_numpy(arrays["x"])[:, None].float(), torch.from_numpy(arrays["y"]).long()
    return ((pixels - pixels.mean()) / pixels.std()).to(device), labels.to(device)


def table():
    """Paceline's own network and its inputs, which are encoded before any clock starts."""
    from paceline.spec import JobSpec
    from paceline_trainers.data.cache import Location
    from paceline_trainers.data.loading import DataContext
    from paceline_trainers.engine import Reporter
    from paceline_trainers.families.supervised.family import Supervised, SupervisedLoader

    folder, roles = Path(OPTIONS.data), ("train", "validation")
    spec = JobSpec(trainer=OPTIONS.trainer, data={role: role for role in roles} | {"target": "label"})
    files = {role: Location(role, folder / role, {f"{role}.csv": folder / f"{role}.csv"}) for role in roles}
    loader = SupervisedLoader(DataContext(files, Reporter(), lambda: None, None, None))
    data = loader.describe(spec, spec.trainer)
    splits = loader.load(spec, spec.trainer)
    whole = (source.fetch(torch.arange(len(source))) for source in (splits.train, splits.validation))
    return *((each.inputs, each.targets) for each in whole), Supervised(spec.trainer, data).network


def mlp(inputs, hidden):
    layers = nn.Sequential(nn.Flatten())
    for before, after in zip([inputs, *hidden], hidden, strict=False):
        layers.extend([nn.Linear(before, after), nn.ReLU()])
    return layers.append(nn.Linear(hidden[-1], 10))


def network():
    if OPTIONS.network["name"] == "mlp":
        return mlp(784, OPTIONS.network["hidden"])
    if OPTIONS.network["name"] == "resnet":
        from paceline.spec.training.networks import ResnetSpec
        from paceline_trainers.networks import build_network

        return build_network(ResnetSpec(**OPTIONS.network), (1, 28, 28), 10)
    layers = nn.Sequential()
    for before, after in ((1, 32), (32, 64)):
        layers.extend([nn.Conv2d(before, after, 3, padding=1), nn.MaxPool2d(2), nn.GroupNorm(8, after), nn.ReLU()])
    return layers.extend(mlp(64 * 7 * 7, [128])).to(memory_format=torch.channels_last)


class Clock:
    """A peer trains whole epochs, each with its validation, until the time is up. Its start-up is not counted."""

    def start(self):
        self.epochs, self._began = 0, time.perf_counter()
        return self

    def time_is_up(self):
        """Call it after each epoch."""
        self.epochs, self.seconds = self.epochs + 1, time.perf_counter() - self._began
        return self.seconds >= OPTIONS.seconds

    def report(self, *modules):
        parameters = sum(each.numel() for module in modules for each in module.parameters())
        report(epochs=self.epochs, seconds=self.seconds, parameters=parameters)


def report(**values):
    print(f"\nresult {json.dumps(values)}", flush=True)
