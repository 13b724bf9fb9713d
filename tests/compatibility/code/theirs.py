"""A user's own code: a network, a Dataset, a Trainer and an environment."""

import copy
import os
import time

import gymnasium
import numpy as np
import torch
from torch import nn

from paceline.formats.figures import Scatter
from paceline_trainers import Losses, Part, Trainer


class Leisurely(nn.Linear):
    """It can be slowed without changing its numbers, so that a pause lands in the middle of its job."""

    def __init__(self, shape, outputs):
        super().__init__(shape[0], outputs)
        print("Building a network of", shape[0], "inputs: größer <b>")

    def forward(self, inputs):
        time.sleep(float(os.environ.get("SECONDS_A_STEP", 0)))
        return super().forward(inputs)


class Points:
    def __init__(self, folder, scale):
        with np.load(next(folder.glob("*.npz"))) as arrays:
            self.inputs, self.targets = scale * arrays["x"], arrays["y"]

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return torch.from_numpy(self.inputs[index]), int(self.targets[index])


class Averaged(Trainer):
    """It predicts with a moving average, which is kept in its state and is no part."""

    def __init__(self, data, decay):
        self.network, self.decay = nn.Linear(data.shape[0], data.outputs), decay
        self.average = copy.deepcopy(self.network).requires_grad_(False)
        self.parts, self.state = {"model": Part(self.network)}, {"average": self.average}

    def step(self, run):
        run.update(self.objective, run.draw())
        for mean, weight in zip(self.average.parameters(), self.network.parameters(), strict=True):
            mean.lerp_(weight.detach(), 1 - self.decay)

    def objective(self, chunk):
        scores = self.network(chunk.inputs + 0.1 * torch.randn_like(chunk.inputs))
        return Losses(model=nn.functional.cross_entropy(scores, chunk.targets), metrics={"size": scores.abs().mean()})

    def predict(self, batch):
        return self.average(batch.inputs)

    def evaluate(self, batch):
        return {"loss": nn.functional.cross_entropy(self.predict(batch), batch.targets, reduction="none")}

    def figures(self, outputs, source):
        losses = outputs["loss"].tolist()
        return {"losses": Scatter(axes=("row", "loss"), points={"all": (list(range(len(losses))), losses)})}


class Drift(gymnasium.Env):
    """A point in the plane is pushed along one axis, and loses its distance from the origin."""

    observation_space = gymnasium.spaces.Box(-9, 9, (2,))

    def __init__(self, discrete):
        self.action_space = gymnasium.spaces.Discrete(3, start=-1) if discrete else gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.place.copy(), {}

    def step(self, action):
        self.place[0] += np.sum(action) / 4
        return self.place.copy(), -float(np.linalg.norm(self.place)), False, False, {}
