"""The learning-rate survey."""

import math

import numpy as np
import pytest

from paceline_trainers.engine import TrainingError
from tests.harness.results import largest_difference
from tests.trainers.jobs import train, written
from tests.trainers.ranks import on_ranks

TOYS = """
import math, torch
from paceline_trainers import Losses, Part, Trainer

class Bowls(Trainer):
    # Gradient descent on curvature * w² / 2 is stable below a rate of 2 / curvature.
    best = None

    def __init__(self, data, curvatures, offset=0, nan_at=-1):
        self.curvatures, self.offset, self.nan_at = curvatures, offset, nan_at
        self.parts = {name: Part(torch.nn.ParameterList([torch.ones(())])) for name in curvatures}

    def step(self, run):
        extra = math.nan if run.step == self.nan_at else self.offset
        bowls = lambda: {name: c * self.parts[name].module[0] ** 2 / 2 + extra for name, c in self.curvatures.items()}
        run.update(lambda _: Losses(**bowls()), run.draw())
"""


def bowls(folder, spec=None, **args):
    trainer = {"kind": "custom", "factory": "bowls:Bowls", "args": {"curvatures": {"model": 100}} | args}
    plain = {"code": written({"bowls.py": TOYS}, folder), "data": "builtin:wine", "trainer": trainer}
    return train(None, plain | {"optimizer": {"name": "SGD", "lr": "auto"}} | (spec or {}), folder)


@pytest.mark.parametrize("ranks", [1, 2])
def test_auto_ends_with_the_same_bits_as_the_number_that_it_chose(ranks, tmp_path):
    spec = {"trainer": {"kind": "supervised", "network": {"hidden": [32], "dropout": 0.2}}, "data": "builtin:digits"}
    spec |= {"epochs": 2, "chunk_size": 50, "ema_decay": 0.9, "survey": {"steps": 100}}
    auto = on_ranks(ranks, train, spec | {"optimizer": {"lr": "Auto"}}, tmp_path)[0]
    chosen = auto.spec["optimizer"]["lr"]
    assert chosen == auto.figures["survey"].suggested_lr != 0.002
    given = on_ranks(ranks, train, spec | {"optimizer": {"lr": chosen}}, tmp_path)[0]
    assert "survey" not in given.figures
    assert largest_difference(auto.weights, given.weights) == 0
    assert auto.epochs == given.epochs


@pytest.mark.parametrize("optimizer", ["Adam", "SGD"])
@pytest.mark.parametrize(("data", "metric", "at_least"), [("wine", "val/accuracy", 0.94), ("diabetes", "val/r2", 0.5)])
def test_on_a_tiny_table_it_takes_a_hundred_steps_and_its_rate_trains_well(optimizer, data, metric, at_least, tmp_path):
    recorder = train(None, {"data": f"builtin:{data}", "optimizer": {"name": optimizer, "lr": "auto"}}, tmp_path)
    assert len(recorder.figures["survey"].rates) >= 100
    assert recorder.epochs[-1][metric] >= at_least


@pytest.mark.parametrize("offset", [0, -50, -200, 1000])
def test_it_follows_gradient_descent_and_stops_once_that_is_unstable_whatever_the_sign_of_the_loss(offset, tmp_path):
    survey = bowls(tmp_path, {"survey": {"only": True, "min_lr": 1e-5}}, offset=offset).figures["survey"]
    assert survey.rates == pytest.approx(np.geomspace(1e-5, 10, 300)[: len(survey.rates)])
    weights = np.cumprod([1, *(1 - 100 * np.array(survey.rates[:99]))])
    assert survey.losses[:100] == pytest.approx(50 * weights**2 + offset, rel=1e-4, abs=1e-3)
    assert "risen far above" in survey.ending
    assert 1e-4 < survey.suggested_lr < 2 / 100 < survey.rates[-1] < 10


def test_it_stops_at_a_nan(tmp_path):
    survey = bowls(tmp_path, {"survey": {"only": True}}, nan_at=140).figures["survey"]
    assert (len(survey.rates), survey.losses[-1]) == (141, None)
    assert all(map(math.isfinite, survey.losses[:-1]))
    assert "not finite" in survey.ending
    with pytest.raises(TrainingError, match="no finite loss, even at a rate of 1e-06"):
        bowls(tmp_path, nan_at=0)


def test_a_loss_that_never_falls_gets_the_optimizers_usual_rate(tmp_path):
    recorder = bowls(tmp_path, curvatures={"model": 0})
    assert recorder.spec["optimizer"]["lr"] == 0.05
    assert "never fell" in recorder.figures["survey"].ending


def test_a_survey_alone_trains_nothing_and_leaves_a_given_rate(tmp_path):
    survey = {"only": True, "spacing": "linear", "min_lr": 1e-4, "max_lr": 2e-3, "steps": 20}
    recorder = bowls(tmp_path, {"survey": survey, "optimizer": {"name": "SGD", "lr": 7}})
    assert recorder.figures["survey"].rates == pytest.approx([1e-4 * n for n in range(1, 21)])
    assert recorder.results == {"survey/suggested_lr": recorder.figures["survey"].suggested_lr}
    assert (recorder.saved, recorder.epochs, recorder.spec["optimizer"]["lr"]) == ([], [], 7)


def test_each_part_with_its_own_optimizer_gets_its_own_rate(tmp_path):
    spec = {"parts": {"steep": {"optimizer": {"name": "SGD", "lr": "auto"}}}}
    stored = bowls(tmp_path, spec, curvatures={"steep": 100, "gentle": 1}).spec
    assert stored["optimizer"]["lr"] / stored["parts"]["steep"]["optimizer"]["lr"] == pytest.approx(100, rel=0.2)
