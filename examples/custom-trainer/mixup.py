"""A Trainer of your own: mixup, which trains on blends of two rows. It has no code for devices or checkpoints."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from paceline_trainers import Losses, Part, Trainer


class Mixup(Trainer):
    def __init__(self, data, alpha=0.4):
        self.alpha = alpha
        self.network = nn.Sequential(
            nn.Flatten(), nn.Linear(math.prod(data.shape), 128), nn.ReLU(), nn.Linear(128, data.outputs)
        )
        self.parts = {"model": Part(self.network)}

    def step(self, run):
        run.update(self.objective, run.draw())

    def objective(self, chunk):
        share, others = np.random.beta(self.alpha, self.alpha), torch.randperm(chunk.rows)
        scores = self.network(share * chunk.inputs + (1 - share) * chunk.inputs[others])
        own, other = cross_entropy(scores, chunk.targets), cross_entropy(scores, chunk.targets[others])
        return Losses(model=share * own + (1 - share) * other)

    def predict(self, batch):
        return self.network(batch.inputs)

    def evaluate(self, batch):
        scores = self.predict(batch)
        loss = cross_entropy(scores, batch.targets, reduction="none")
        return {"loss": loss, "accuracy": (scores.argmax(1) == batch.targets).float()}
