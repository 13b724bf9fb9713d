"""The loop with two parts, so that it cannot come to assume one optimizer."""

import pytest
import torch
from torch import nn

from paceline_trainers.engine import Losses, Part, Trainer
from tests.harness.results import largest_difference
from tests.trainers.ranks import on_ranks
from tests.trainers.toys import Game, fit

GAME = {
    "batch_size": 7,
    "chunk_size": 3,
    "epochs": 5,
    "parts": {"maker": {"optimizer": "Adam", "schedule": "cosine"}, "judge": {"clip_norm": 1.0}},
}


class Product(Trainer):
    """Each loss depends on both parts: a is to minimise 2ab, and b to minimise -5ab. They start at 3 and 7."""

    best = None
    gate = None

    def __init__(self):
        self.a, self.b = (nn.ParameterList([torch.tensor(start)]) for start in (3.0, 7.0))
        self.parts = {"a": Part(self.a), "b": Part(self.b)}

    def objective(self, chunk):
        product = self.a[0] * self.b[0]
        return Losses(a=2 * product, b=-5 * product, metrics={"row": chunk.row.float().mean()})

    def step(self, run):
        run.update(self.objective, run.draw(), self.gate)


class Gated(Product):
    def gate(self, batch):
        return {"a": (batch["row"] - 4.5).abs() > 1e-4, "b": (batch["row"] - 4.5).abs() < 1e-4}


def test_each_loss_reaches_only_its_own_part_and_each_part_has_its_own_rate(tmp_path):
    spec = {"chunk_size": 4, "parts": {"b": {"optimizer": {"name": "SGD", "lr": 0.01}}}}
    recorder = fit(None, Product, spec, tmp_path)
    assert recorder.weights["a.0"].item() == pytest.approx(3 - 0.1 * 2 * 7)
    assert recorder.weights["b.0"].item() == pytest.approx(7 + 0.01 * 5 * 3)
    assert (recorder.epochs[0]["train/a/loss"], recorder.epochs[0]["train/b/loss"]) == pytest.approx((42, -105))


def test_a_gate_decides_from_the_whole_batch_on_every_rank(tmp_path):
    # Only the mean over all ten rows is 4.5; that of a rank's three or seven cannot be.
    for recorder in on_ranks(2, fit, Gated, {"chunk_size": 7}, tmp_path):
        assert (recorder.live["0.0"], recorder.live["1.0"]) == pytest.approx((3, 7 + 0.1 * 5 * 3))
        assert (recorder.epochs[0]["train/a/rested"], recorder.epochs[0]["train/b/rested"]) == (1, 0)


def test_a_game_of_two_parts_is_the_same_on_one_rank_and_on_two(tmp_path):
    one, two = (on_ranks(ranks, fit, Game, GAME, tmp_path, 40)[0] for ranks in (1, 2))
    assert one.saved[-1].step == 30
    assert 0 < sum(epoch["train/judge/rested"] for epoch in one.epochs) < 5
    assert largest_difference(one.weights, two.weights) < 1e-5


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_game_of_two_parts_resumes_bit_for_bit(ranks, tmp_path):
    whole = on_ranks(ranks, fit, Game, GAME, tmp_path, 40)[0]
    before = on_ranks(ranks, fit, Game, GAME, tmp_path, 40, None, None, 25)[0]
    after = on_ranks(ranks, fit, Game, GAME, tmp_path, 40, None, before.latest)[0]
    assert before.saved[-1].step == 9
    assert largest_difference(after.weights, whole.weights) == 0
    assert before.epochs + after.epochs == whole.epochs
