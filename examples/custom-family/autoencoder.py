"""The trainer of an autoencoder, and its family. Workers and `load` import this module."""

import math

from torch import nn

from paceline_trainers import Family, Losses, Part, Trainer


class Autoencoder(Trainer):
    def __init__(self, options, data):
        size = math.prod(data.shape)
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(size, options.latent))
        self.network = nn.Sequential(self.encoder, nn.Linear(options.latent, size))
        self.parts = {"model": Part(self.network)}

    def step(self, run):
        run.update(lambda chunk: Losses(model=self.evaluate(chunk)["loss"].mean()), run.draw())

    def evaluate(self, batch):
        return {"loss": (self.network(batch.inputs) - batch.inputs.flatten(1)).square().mean(1)}

    def predict(self, batch):
        return self.encoder(batch.inputs)


def resolve(spec, options, data):
    return spec.replace(trainer=options.fill(latent=math.ceil(math.prod(data.shape) / 4)))


FAMILY = Family(build=Autoencoder, resolve=resolve)
