"""Plateaus, early stopping, the best checkpoint, the test set, the moving average, and runs of skips."""

import math
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import sklearn.datasets
import torch

from paceline_trainers import load
from paceline_trainers.engine import Losses, TrainingError
from tests.harness.compose import ROOT
from tests.harness.results import largest_difference
from tests.trainers.jobs import dataset, train
from tests.trainers.ranks import on_ranks
from tests.trainers.toys import Game, Line, fit, points

LOSSES = [5, 4, 4.2, 4.1, 3.9999, 3, 3.5, 3.4, 3.3, 3.2, 3.1, 3.6, 3.7, 3.8]


class Scripted(Line):
    """An epoch has two steps, and its validation loss is given."""

    def __init__(self, losses=LOSSES):
        super().__init__()
        self.losses = losses

    def score(self, outputs):
        return {"loss": self.losses[self.at // 2], "accuracy": -self.losses[self.at // 2]}


def scripted(folder, losses=LOSSES, resume=None, stop_at=None, **spec):
    spec = {"batch_size": 5, "epochs": len(losses)} | spec
    return fit(None, partial(Scripted, losses), spec, folder, 10, points(3), resume, stop_at)


def rates(recorder):
    return [epoch["train/lr"] for epoch in recorder.epochs]


@pytest.mark.parametrize("patience", [0, 1, 2])
def test_a_plateau_drops_when_torchs_does(patience, tmp_path):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    scheduler, expected = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=patience), []
    for loss in LOSSES:
        expected.append(optimizer.param_groups[0]["lr"])
        scheduler.step(loss)
    assert len(set(expected)) > 2
    schedule = {"kind": "plateau", "factor": 0.5, "patience": patience, "drops": 99}
    for metric in (None, "val/accuracy"):  # the latter is to rise, and is negative
        assert rates(scripted(tmp_path, schedule=schedule | {"metric": metric})) == pytest.approx(expected)


def test_a_plateau_can_stop_the_job_after_its_last_drop(tmp_path):
    recorder = scripted(tmp_path, schedule={"kind": "plateau", "patience": 1, "drops": 2, "stop": True})
    assert rates(recorder) == pytest.approx([0.1] * 4 + [0.01] * 4 + [0.001] * 2)
    assert recorder.saved[-1].step == 20


def test_with_several_parts_a_plateau_watches_its_own_parts_loss(tmp_path):
    spec = {"epochs": 12, "parts": {"maker": {"schedule": {"kind": "plateau", "patience": 0, "drops": 99}}}}
    recorder = fit(None, Game, spec, tmp_path)
    losses = [epoch["train/maker/loss"] for epoch in recorder.epochs]
    stalls = sum(losses[at] >= min(losses[:at]) for at in range(1, 11))
    assert stalls > 0
    assert recorder.epochs[-1]["train/maker/lr"] == pytest.approx(0.1 ** (1 + stalls), rel=1e-6, abs=0)
    assert recorder.epochs[-1]["train/judge/lr"] == 0.1


@pytest.mark.parametrize(
    ("early_stopping", "epochs"),
    [(2, 4), (3, 9), ({"patience": 3, "min_delta": 0.01}, 5), ({"patience": 1, "mode": "max"}, 2), (50, 14)],
)
def test_early_stopping_counts_the_epochs_since_the_last_improvement(early_stopping, epochs, tmp_path):
    recorder = scripted(tmp_path, early_stopping=early_stopping)
    assert len(recorder.epochs) == epochs
    assert recorder.saved[-1].step == 2 * epochs
    assert any("Stopping early" in event for event in recorder.events) == (epochs < 14)


def test_a_job_that_stopped_early_stays_stopped_unless_it_is_given_another_length(tmp_path):
    stopped = scripted(tmp_path, early_stopping=2)
    assert not scripted(tmp_path, early_stopping=2, resume=stopped.latest).seen  # as after a kill in its last second
    longer = scripted(tmp_path, early_stopping=2, resume=stopped.latest, epochs=13)
    assert [epoch["epoch"] for epoch in longer.epochs] == [5, 6, 7, 8]


def overfitting(folder):
    """Noisy labels on few rows, so that the validation loss soon rises."""
    x, y = sklearn.datasets.load_digits(return_X_y=True)
    y = np.where(np.arange(len(y)) % 3 == 0, np.random.default_rng(0).permutation(y), y)
    sets = {"train": slice(0, 200), "validation": slice(200, 500), "test": slice(500, 900)}
    spec = {
        "trainer": {"kind": "supervised", "network": {"hidden": [128], "dropout": 0.1}},
        "data": {role: dataset(folder, x=x[rows], y=y[rows]) for role, rows in sets.items()},
        "epochs": 60,
        "batch_size": 40,
        "chunk_size": 10,
        "optimizer": {"lr": 0.01},
        "schedule": {"kind": "plateau", "patience": 1, "factor": 0.5},
        "early_stopping": 5,
        "ema_decay": 0.5,
        "validate_every_steps": 3,
    }
    return spec, x[sets["test"]], y[sets["test"]]


def decisions(*recorders):
    epochs = {epoch["epoch"]: epoch["train/lr"] for recorder in recorders for epoch in recorder.epochs}
    return epochs, [saved.step for recorder in recorders for saved in recorder.saved if saved.improved]


def test_the_decisions_are_the_same_on_one_rank_on_two_and_after_a_resume_from_any_checkpoint(tmp_path):
    spec = overfitting(tmp_path)[0] | {"checkpoint": {"every_steps": 7}}
    one, two = (on_ranks(ranks, train, spec, tmp_path)[0] for ranks in (1, 2))
    rates_by_epoch, best_steps = decisions(one)
    assert len(set(rates_by_epoch.values())) > 1
    assert best_steps[-1] < one.saved[-1].step < 300
    assert decisions(two) == decisions(one)
    for saved in one.saved[:-1]:
        after = train(None, spec, tmp_path, resume=saved.folder)
        assert after.epochs == [epoch for epoch in one.epochs if epoch["step"] > saved.step]
        assert decisions(after)[1] == [step for step in best_steps if step > saved.step]
        assert largest_difference(after.weights, one.weights) == 0
        assert after.figures["curves"] == one.figures["curves"]


def test_the_test_set_is_scored_once_with_the_best_checkpoint(tmp_path):
    spec, x, y = overfitting(tmp_path)
    recorder = train(None, spec, tmp_path)
    best = [saved for saved in recorder.saved if saved.improved][-1]
    assert ["test/loss" in epoch for epoch in recorder.epochs] == [False] * (len(recorder.epochs) - 1) + [True]

    def loss_of(folder):
        report = load(folder).report(spec["data"]["test"])
        return -np.mean([np.log(report[f"probability_{label}"][row]) for row, label in enumerate(y)])

    assert recorder.epochs[-1]["test/loss"] == pytest.approx(loss_of(best.folder), rel=1e-5)
    assert recorder.epochs[-1]["test/loss"] != pytest.approx(loss_of(recorder.latest), rel=1e-3)
    assert recorder.epochs[-1]["test/accuracy"] == pytest.approx((load(best.folder).predict(x) == y).mean())


def test_looking_at_a_job_does_not_change_it(tmp_path):
    spec = overfitting(tmp_path)[0]
    blind = spec | {"validate_every_steps": None, "data": spec["data"] | {"test": None}}
    assert largest_difference(*(train(None, each, tmp_path).weights for each in (spec, blind))) == 0


def test_the_moving_average_is_what_is_scored_and_delivered_and_training_never_sees_it(tmp_path):
    spec = {"batch_size": 2, "epochs": 4, "checkpoint": {"every_steps": 1}}
    plain = fit(None, Line, spec, tmp_path)
    average = torch.zeros(3)
    for step, saved in enumerate(plain.saved):
        decay = min(0.5, (1 + step) / (10 + step))
        weight = safetensors.torch.load_file(saved.folder / "model.safetensors")["model.weight"][0]
        average = decay * average + (1 - decay) * weight
    recorder = fit(None, Line, spec | {"ema_decay": 0.5}, tmp_path, validation=(rows := points(7)))
    torch.testing.assert_close(recorder.weights["model.weight"][0], average)
    errors = rows["x"] @ average - rows["y"]
    assert recorder.epochs[-1]["val/loss"] == pytest.approx(errors.square().mean().item(), rel=1e-3)
    assert (recorder.live["0.weight"] == plain.live["0.weight"]).all()


class Explodes(Line):
    def objective(self, chunk):
        return Losses(model=self.errors(chunk).mean() * (1e9 if self.at >= 12 else 1))


def test_a_run_of_skips_ends_as_diverged_and_adds_no_checkpoint(tmp_path):
    spec = {"batch_size": 1, "skip_norm": 1000, "max_skips": 7, "checkpoint": {"every_steps": 2}}
    with pytest.raises(
        TrainingError, match=r"7 updates in a row were skipped; at step 19, .* above skip_norm"
    ) as error:
        fit(None, Explodes, spec, tmp_path, rows=100)
    assert error.value.kind == "diverged"
    assert max(int(path.name.removeprefix("step-")) for path in tmp_path.glob("*/step-*")) == 12


def test_the_norms_before_and_after_clipping_are_reported(tmp_path):
    values = fit(None, Line, {"batch_size": 2, "epochs": 8, "clip_norm": 1.5}, tmp_path).figures["curves"].values
    assert min(values["train/grad_norm"]) < 1.5 < max(values["train/grad_norm"])
    assert values["train/clipped_grad_norm"] == [min(norm, 1.5) for norm in values["train/grad_norm"]]


@pytest.mark.parametrize(
    ("section", "path"),
    [
        ({"best": "val/acuracy"}, "best"),
        ({"early_stopping": {"metric": "train/accuracy"}}, "early_stopping"),
        ({"parts": {"model": {"schedule": {"kind": "plateau", "metric": "f1"}}}}, "parts.model.schedule"),
    ],
)
def test_a_metric_that_a_custom_trainer_lacks_fails_before_the_first_step(section, path, tmp_path):
    spec = {"trainer": {"kind": "custom", "factory": "mixup:Mixup"}, "data": "builtin:wine"}
    spec |= {"code": str(ROOT / "examples/custom-trainer/mixup.py"), "checkpoint": {"every_steps": 1}}
    with pytest.raises(TrainingError, match=f"{path}.metric: the trainer reports no metric .* val/accuracy, val/loss"):
        train(None, spec | section, tmp_path)
    assert not list(tmp_path.rglob("step-*"))
    unchecked, checked = (train(None, spec | more, tmp_path) for more in ({}, {"early_stopping": 99}))
    assert largest_difference(unchecked.weights, checked.weights) == 0


def test_an_epoch_whose_metric_is_not_finite_is_no_improvement(tmp_path):
    class Gappy(Scripted):
        def score(self, outputs):
            return {"accuracy": self.losses[self.at // 2]}

    spec = {"batch_size": 5, "epochs": 9, "best": "val/accuracy", "early_stopping": 2}
    recorder = fit(None, partial(Gappy, [math.nan, 1, math.inf, math.nan, 2]), spec, tmp_path, 10, points(3))
    assert [(saved.step, saved.improved) for saved in recorder.saved] == [(4, True), (8, False)]
