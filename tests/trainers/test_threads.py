"""The threads that a job on a CPU chooses, and keeps."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from paceline_worker.runtime.forkserver import ForkServer
from tests.trainers.jobs import dataset, train, written
from tests.trainers.ranks import Recorder, assert_same_training

TABLE = {"data": {"train": "builtin:diabetes"}}
SEQUENCES = """
from torch import nn
class Net(nn.Module):
    def __init__(self, shape, outputs):
        super().__init__()
        self.steps, self.head = nn.GRU(shape[-1], 128, batch_first=True), nn.Linear(128, outputs)
    def forward(self, rows):
        return self.head(self.steps(rows.flatten(1, -2))[0][:, -1])
"""


@pytest.fixture
def used(monkeypatch):
    """The threads at each update, in a process that has two."""
    seen, before, asked = [], torch.get_num_threads(), Recorder.stop_requested
    monkeypatch.setattr(Recorder, "stop_requested", lambda self: seen.append(torch.get_num_threads()) or asked(self))
    torch.set_num_threads(2)
    yield seen
    torch.set_num_threads(before)


def images(folder, network, **more):
    x = np.random.default_rng(0).integers(256, size=(140, 28, 28), dtype=np.uint8)
    trainer = {"kind": "supervised", "network": network}
    return {"trainer": trainer, "data": {"train": dataset(folder, x=x, y=np.arange(140) % 2)}} | more


def test_a_small_table_takes_one_thread_and_says_so_and_the_caller_keeps_its_own(used, tmp_path):
    events = train(None, TABLE, tmp_path, stop_at=2).events
    assert used == [1, 1]
    assert sum("1 of its 2 threads" in each and "resources.max_threads" in each for each in events) == 1
    assert torch.get_num_threads() == 2


def test_weights_that_each_row_uses_many_times_take_more_threads_than_many_more_dense_ones(used, tmp_path):
    routing = {"trainer": {"kind": "routing", "validation_instances": 2, "baseline_instances": 2}, "batch_size": 32}
    for spec in (
        images(tmp_path, {"name": "mlp", "hidden": [512, 128]}),
        images(tmp_path, {"name": "cnn", "channels": [32, 64], "hidden": [2]}),
        images(tmp_path, {"factory": "sequences:Net"}, code=written({"sequences.py": SEQUENCES}, tmp_path)),
        routing,
    ):
        train(None, spec, tmp_path, stop_at=1)
    assert used == [1, 2, 2, 2]


@pytest.mark.parametrize(("asked", "expected"), [(1, 1), (2, 2), (64, 2)])
def test_max_threads_is_the_choice_as_far_as_there_are_so_many(used, tmp_path, asked, expected):
    train(None, TABLE | {"resources": {"max_threads": asked}}, tmp_path, stop_at=1)
    assert used == [expected]


def test_a_job_goes_on_with_its_threads_and_its_bits_in_a_process_that_has_others(used, tmp_path):
    spec = images(tmp_path, {"name": "cnn"}, epochs=1, batch_size=48)
    whole, paused = train(None, spec, tmp_path), train(None, spec, tmp_path, stop_at=1)
    torch.set_num_threads(1)
    assert_same_training(train(None, paused.spec, tmp_path, paused.latest), whole)
    assert used == [2] * 6
    assert torch.get_num_threads() == 1


def test_a_checkpoint_that_records_no_threads_goes_on_with_all_that_it_had(used, tmp_path):
    paused = train(None, TABLE, tmp_path, stop_at=1)
    state = torch.load(paused.latest / "state.pt")
    del state["threads"]
    torch.save(state, paused.latest / "state.pt")
    train(None, paused.spec, tmp_path, paused.latest, stop_at=1)
    assert used == [1, 2]


MOST_SPIN_SECONDS = 0.0015
"""Of CPU time for each operation. By default, OpenMP spins for about 0.005 to 0.015."""


def test_no_thread_spins_between_operations_in_the_callers_process(used, tmp_path, monkeypatch):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    spent = []

    def started(*_):
        values = torch.ones(1 << 16)
        for _ in range(9):
            began = time.process_time()
            values.add_(1)
            time.sleep(0.05)
            spent.append(time.process_time() - began)

    monkeypatch.setattr(Recorder, "started", started)
    train(None, TABLE | {"resources": {"max_threads": 2}}, tmp_path, stop_at=1)
    assert np.median(spent) < MOST_SPIN_SECONDS


SPINNING = """
import ctypes, statistics, sys, time
openmp, spent = ctypes.CDLL(sys.argv[1]), []
for _ in range(9):
    began = time.process_time()
    openmp.GOMP_parallel(ctypes.CDLL(None).getpid, None, 2, 0)
    time.sleep(0.05)
    spent.append(time.process_time() - began)
print(statistics.median(spent))
"""


def test_nor_does_one_in_a_rank_unless_the_operator_asks(monkeypatch):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    library = next(word for word in Path("/proc/self/maps").read_text().split() if "libgomp" in word)
    with ForkServer([]) as server:
        spent = subprocess.check_output([sys.executable, "-c", SPINNING, library], env=server.environment)
    assert float(spent) < MOST_SPIN_SECONDS
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    with ForkServer([]) as server:
        assert "GOMP_SPINCOUNT" not in server.environment
