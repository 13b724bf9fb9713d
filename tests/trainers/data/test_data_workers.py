"""`data.workers` loads a user's Dataset in other processes, and changes no bit."""

from collections import Counter

import pytest

from tests.trainers.jobs import train_quickly, written
from tests.trainers.ranks import assert_same_training, first_rank, on_ranks

NOISY = """
import os, random, signal
import numpy as np, torch
class Noisy:
    def __init__(self, folder, log, fault=None):
        self.log, self.fault, self.rank = log, fault, os.getpid()
    def __len__(self):
        return 100
    def __getitem__(self, row):
        with open(self.log, "a") as file:
            file.write("rank " if os.getpid() == self.rank else "worker ")
        if self.fault == "raise" and row == 57:
            raise KeyError("row 57 is missing")
        if self.fault == "die" and os.getpid() != self.rank and row == 33:
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.randn(6) + row % 2 + random.random() + np.random.normal(), row % 2
"""
MLP = {"hidden": [8], "dropout": 0.3}
TRAINERS = {
    "one batch a step": {"kind": "supervised", "network": MLP},
    "three batches a step": {"kind": "gan", "network": {"hidden": [8]}, "min_steps_per_epoch": 5},
    "two passes a batch": {"kind": "contrastive", "network": MLP},
}


def noisy(tmp_path, workers, trainer="one batch a step", **args):
    dataset = {"factory": "noisy:Noisy", "args": {"log": str(tmp_path / f"{workers}.log"), **args}}
    spec = {"trainer": TRAINERS[trainer], "data": {"dataset": dataset, "workers": workers}}
    return spec | {"code": written({"noisy.py": NOISY}, tmp_path), "batch_size": 20, "chunk_size": 8, "epochs": 3}


@pytest.mark.parametrize(
    "trainer", [pytest.param(name, marks=[pytest.mark.slow] * (name != "one batch a step")) for name in TRAINERS]
)
def test_workers_load_nearly_every_row_and_give_the_bits_of_none_after_a_move_to_two_ranks(trainer, tmp_path):
    alone = first_rank(1, train_quickly, noisy(tmp_path, 0, trainer), tmp_path)
    before = first_rank(1, train_quickly, noisy(tmp_path, 2, trainer), tmp_path, None, 2)
    assert_same_training(first_rank(2, train_quickly, before.spec, tmp_path, before.latest), alone)
    loaded = Counter((tmp_path / "2.log").read_text().split())
    assert loaded["rank"] <= 3 * 100 * (trainer != "one batch a step") + 10  # each start reads a few, for their range
    assert loaded["worker"] < 2 * len((tmp_path / "0.log").read_text().split())


def test_a_worker_that_dies_costs_no_bit_and_a_fault_of_the_dataset_keeps_its_message(tmp_path):
    alone = first_rank(1, train_quickly, noisy(tmp_path, 0), tmp_path)
    assert_same_training(first_rank(1, train_quickly, noisy(tmp_path, 2, fault="die"), tmp_path), alone)
    (failed,) = on_ranks(1, train_quickly, noisy(tmp_path, 2, fault="raise"), tmp_path)
    assert "row 57 is missing" in failed["message"]
