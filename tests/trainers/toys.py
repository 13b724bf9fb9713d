"""Trainers that are small enough to follow by hand."""

import tempfile
from pathlib import Path

import torch
from torch import nn

from paceline.spec import TrainingSpec, validate
from paceline_trainers.engine import Loop, Losses, Part, Splits, TensorSource, Trainer
from tests.trainers.ranks import Recorder


def points(rows):
    x = torch.randn(rows, 3, generator=torch.Generator().manual_seed(rows))
    return {"x": x, "y": x @ torch.tensor([1.0, -2.0, 0.5]), "row": torch.arange(rows)}


def fit(group, build, spec, folder, rows=10, validation=None, resume=None, stop_at=None):
    recorder = Recorder(stop_at)
    splits = Splits(TensorSource(points(rows)), validation and TensorSource(validation))
    plain = {"optimizer": {"name": "SGD", "lr": 0.1}, "schedule": "constant", "epochs": 1, "precision": "fp32"}
    folder = Path(tempfile.mkdtemp(dir=folder))
    loop = Loop(build, validate(TrainingSpec, plain | spec), splits, folder, group=group, reporter=recorder)
    loop.train(resume)
    recorder.seen = getattr(loop.state.trainer, "seen", None)
    recorder.live = {key: each.detach().cpu().numpy() for key, each in loop.state.modules.state_dict().items()}
    return recorder


class Line(Trainer):
    """Least squares from zero weights."""

    def __init__(self):
        self.line = nn.Linear(3, 1, bias=False)
        nn.init.zeros_(self.line.weight)
        self.parts = {"model": Part(self.line)}
        self.seen = []

    def errors(self, chunk):
        return (self.line(chunk.x)[:, 0] - chunk.y).square()

    def step(self, run):
        self.at = run.step
        run.update(self.objective, run.draw())

    def objective(self, chunk):
        self.seen.append((self.at, chunk.row.tolist(), torch.rand(1, device=chunk.x.device).item()))
        return Losses(model=self.errors(chunk).mean())

    def evaluate(self, batch):
        return {"loss": batch.error} if "error" in batch else {"loss": self.errors(batch)}


class Game(Trainer):
    """Two parts that each see the other, with fresh noise, a gate, and a moving average as further state."""

    best = None

    def __init__(self):
        self.maker = nn.Linear(2, 3)
        self.judge = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 1))
        self.average = nn.Linear(2, 3).requires_grad_(False)
        self.parts = {"maker": Part(self.maker), "judge": Part(self.judge)}
        self.state = {"average": self.average}

    def fakes(self, chunk):
        return self.maker(torch.randn(chunk.rows, 2, device=chunk.x.device))

    def judge_objective(self, chunk):
        real, fake = self.judge(chunk.x), self.judge(self.fakes(chunk))
        return Losses(judge=(real - 1).square().mean() + fake.square().mean(), metrics={"real": real.mean()})

    def maker_objective(self, chunk):
        pull = (self.maker.weight - self.average.weight).square().sum()
        return Losses(maker=(self.judge(self.fakes(chunk)) - 1).square().mean() + pull)

    def step(self, run):
        for _ in range(2):
            run.update(self.judge_objective, run.draw(), gate=lambda batch: {"judge": batch["judge"] > 0.5})
        run.update(self.maker_objective, run.draw())
        self.average.weight.lerp_(self.maker.weight.detach(), 0.1 * torch.rand(()).item())
