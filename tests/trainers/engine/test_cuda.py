"""What only a GPU can show. The conformance suite has further tests with the same mark."""

import pytest
import torch

from paceline_trainers.engine import TensorSource
from tests.harness.results import largest_difference
from tests.trainers.engine.test_engine import PoisonedOnce, first_gradient, weight
from tests.trainers.engine.test_parts import GAME
from tests.trainers.jobs import train
from tests.trainers.ranks import first_rank, on_ranks
from tests.trainers.toys import Game, Line, fit

pytestmark = pytest.mark.gpu


def test_a_step_on_a_gpu_follows_the_gradient_of_the_whole_batch(tmp_path):
    (recorder,) = on_ranks(1, fit, Line, {"chunk_size": 4}, tmp_path, device="cuda")
    torch.testing.assert_close(weight(recorder), -0.1 * first_gradient(10))


@pytest.mark.parametrize("optimizer", ["AdamW", {"name": "SGD", "args": {"momentum": 0.9}}])
def test_a_skip_on_the_device_gives_the_weights_of_a_skip_on_the_cpu(optimizer, tmp_path):
    spec = {"batch_size": 2, "chunk_size": 1, "optimizer": optimizer}
    cpu, cuda = (on_ranks(1, fit, PoisonedOnce, spec, tmp_path, device=device)[0] for device in ("cpu", "cuda"))
    assert cuda.epochs[0]["train/skipped"] == 1
    assert largest_difference(cpu.weights, cuda.weights) < 1e-5


def test_two_gated_parts_resume_bit_for_bit_on_a_gpu(tmp_path):
    (whole,) = on_ranks(1, fit, Game, GAME, tmp_path, 40, device="cuda")
    (before,) = on_ranks(1, fit, Game, GAME, tmp_path, 40, None, None, 25, device="cuda")
    (after,) = on_ranks(1, fit, Game, GAME, tmp_path, 40, None, before.latest, device="cuda")
    assert largest_difference(after.weights, whole.weights) == 0
    assert before.epochs + after.epochs == whole.epochs


def test_auto_becomes_cuda_and_bf16_where_the_gpu_has_it(tmp_path):
    (recorder,) = on_ranks(1, train, {"data": "builtin:wine", "epochs": 1}, tmp_path, device="cuda")
    expected = "bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp32"
    assert (recorder.spec["resources"]["accelerator"], recorder.spec["precision"]) == ("cuda", expected)


@pytest.mark.parametrize("network", [{"name": "mlp", "hidden": [32]}, {"name": "resnet", "channels": [16, 32]}])
def test_a_compiled_step_in_a_cuda_graph_moves_the_weights_as_an_eager_one_does(network, tmp_path):
    spec = {"trainer": {"kind": "supervised", "network": network | {"dropout": 0.1}}, "data": "builtin:digits"}
    spec |= {"epochs": 0.5, "batch_size": 100, "precision": "fp32", "optimizer": {"name": "SGD", "lr": 0.01}}
    still, eager, compiled = (
        first_rank(1, train, spec | more, tmp_path, device="cuda")
        for more in ({"optimizer": {"name": "SGD", "lr": 1e-12}}, {"compile": False}, {"compile": True})
    )
    assert any("was compiled" in each for each in compiled.events)
    for key, weights in eager.weights.items():
        assert (compiled.weights[key] - weights).norm() <= 0.02 * (weights - still.weights[key]).norm() + 1e-6, key


@pytest.mark.parametrize("share", [0.25, 0.0], ids=["on the device", "too large for it"])
def test_rows_arrive_on_the_gpu_wherever_the_data_lives(share, monkeypatch):
    monkeypatch.setattr("paceline_trainers.engine.batches.DEVICE_MEMORY_SHARE", share)
    source = TensorSource({"x": torch.arange(10) * 2}, subset=torch.tensor([3, 5, 7]))
    source.to(torch.device("cuda", 0))
    rows = source.fetch(torch.tensor([2, 0])).x
    assert rows.is_cuda
    assert rows.tolist() == [14, 6]
