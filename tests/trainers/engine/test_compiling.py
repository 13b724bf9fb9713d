"""The compiled step: when it is chosen, what it refuses, and that it keeps the promise of the same bits."""

import os
import random
import re
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from paceline_trainers import load
from paceline_trainers.engine import Losses, Part, TrainingError
from paceline_trainers.engine.checkpoints import load_state
from paceline_trainers.engine.compile import compilers, compiling, kernels
from tests.harness.results import largest_difference
from tests.trainers.families.test_off_policy import agent
from tests.trainers.jobs import dataset, replaying_traces, train, written
from tests.trainers.ranks import assert_same_training, first_rank
from tests.trainers.test_conformance import NORMALISED, assert_same_on_any_ranks, every_device
from tests.trainers.toys import Game, Line, fit

WINE = {"data": {"train": "builtin:wine"}, "batch_size": 50, "epochs": 2}
FIXED = {"batch_size": 4, "epochs": 3}


def unpacked_by_training(*arguments):
    """The kernel stays loaded, as in a rank that is killed."""
    loaded, real = [], kernels.kernel_for
    with mock.patch.object(kernels, "kernel_for", lambda *given: loaded.append(real(*given)) or loaded[-1]):
        train(*arguments)
    folders = set(re.findall(r"/\S*/aotinductor_\w+", Path("/proc/self/maps").read_text()))
    return [Path(each).exists() for each in folders]


@pytest.mark.slow
@every_device
def test_a_compiled_job_follows_the_eager_one_and_has_its_own_bits_on_any_ranks_from_one_kernel(device, tmp_path):
    """With dropout, BatchNorm, spectral norm, a wide layer, weighted classes, clipping, and short chunks."""
    source = NORMALISED.replace("nn.Linear(16, o", "nn.Linear(16, 300), nn.Linear(300, 250), nn.Linear(250, o")
    trainer = {"kind": "supervised", "network": {"factory": "normalised:network"}, "balance_classes": True}
    spec = {"trainer": trainer, "code": written({"normalised.py": source}, tmp_path), "compile": True}
    spec |= {"data": {"train": "builtin:digits"}, "batch_size": 200, "chunk_size": 45, "epochs": 1.2, "clip_norm": 1}
    spec |= {"precision": "fp32", "optimizer": {"name": "SGD"}}
    compiled, eager = (
        first_rank(1, train, spec | {"compile": each}, tmp_path, device=device) for each in (True, False)
    )
    assert any(each.startswith("`objective` was compiled in") for each in compiled.events)
    assert 0 < largest_difference(compiled.weights, eager.weights) < 1e-4
    assert len(load(compiled.latest, trust_code=True).predict_dataset("builtin:digits")) == 1797
    if device == "cpu":
        assert_same_on_any_ranks(spec | {"shard_optimizer": True}, tmp_path, (3,))
    trial = first_rank(1, train, spec | {"optimizer": {"lr": 0.01}, "seed": 1}, tmp_path, device=device)
    assert any(each.startswith("`objective` was loaded from") for each in trial.events)
    assert sorted(each.suffix for each in (tmp_path / "kernels").iterdir()) == [".lock", ".pt2"]
    (tmp_path / "stored").mkdir()
    with zipfile.ZipFile(tmp_path / "stored" / next(tmp_path.glob("kernels/*.pt2")).name, "w") as unloadable:
        unloadable.writestr("step/data/aotinductor/model/step.wrapper.so", "built for another system")
    assert first_rank(1, unpacked_by_training, spec, tmp_path, device=device) == [False]


COLLECTING = {"collectors": 2, "collect_steps": 3, "critic_steps": 1, "warmup_steps": 6, "steps_per_epoch": 120}


@pytest.mark.parametrize(("world", "method"), [("FrozenLake-v1", "dqn"), ("Pendulum-v1", "sac"), ("Taxi-v4", "awr")])
def test_an_agent_that_acts_more_often_than_it_updates_has_its_acting_traced_too(world, method, tmp_path):
    spec = agent(world, method=method, **COLLECTING, **({} if method == "dqn" else {"policy_steps": 1}))
    with replaying_traces():
        traced = train(None, spec | {"compile": True}, tmp_path)
        seldom = train(None, agent(world, method=method, warmup_steps=6) | {"compile": True}, tmp_path)
    assert [any(each.startswith("`explore` was") for each in job.events) for job in (traced, seldom)] == [True, False]
    assert_same_training(traced, train(None, spec | {"compile": False}, tmp_path))


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("TEST_COMPILED"), reason="`make test-compiled` runs it")
def test_compiled_acting_takes_the_eager_actions_and_has_the_same_bits_on_any_ranks(tmp_path):
    spec = agent("CartPole-v1", exploration_fraction=0.5, **COLLECTING) | {"compile": True}
    compiled, eager = (first_rank(1, train, spec | {"compile": each}, tmp_path) for each in (True, False))
    assert any(each.startswith("`explore` was compiled in") for each in compiled.events)
    assert torch.equal(*(load_state(each.latest)["trainer"]["replay"]["rows"] for each in (compiled, eager)))
    assert_same_on_any_ranks(spec, tmp_path, (2,))


def test_auto_goes_by_the_number_of_updates_and_a_longer_resume_keeps_the_choice(tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "LEAST_UPDATES", 12)
    with replaying_traces() as calls:
        short = train(None, WINE, tmp_path)
        train(None, WINE | {"epochs": 3}, tmp_path, short.latest)
        assert (short.spec["compile"], calls) == (False, [])
        assert train(None, WINE | {"epochs": 3}, tmp_path).spec["compile"] is True
        assert len(calls) == 9  # each epoch's last batch is short


def test_auto_compiles_a_built_in_cnn_by_its_number_of_pixels_and_never_an_own_one(tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "LEAST_UPDATES", 1)
    monkeypatch.setattr(compiling, "LEAST_PIXELS", 3 * 50 * 8 * 8)
    data = {"train": dataset(tmp_path, x=np.zeros((50, 8, 8), np.uint8), y=np.arange(50) % 2), "validation_fraction": 0}
    source = "from torch import nn\ndef net(shape, outputs): return nn.Sequential(nn.Conv2d(1, 2, 8), nn.Flatten())"

    def is_compiled(network, **more):
        spec = {"trainer": {"kind": "supervised", "network": network}, "data": data, "batch_size": 50} | more
        with replaying_traces():
            return train(None, spec, tmp_path).spec["compile"]

    assert [is_compiled("cnn", epochs=2), is_compiled("cnn", epochs=3)] == [False, True]
    assert not is_compiled("convolving:net", epochs=3, code=written({"convolving.py": source}, tmp_path))


def test_with_no_compiler_a_job_begins_eagerly_and_one_that_was_compiled_does_not_go_on(tmp_path, monkeypatch):
    with replaying_traces():
        paused = train(None, WINE | {"compile": True}, tmp_path, stop_at=2)
    monkeypatch.setenv("CXX", "/opt/absent/c++")
    eager = train(None, WINE | {"compile": True}, tmp_path)
    assert eager.spec["compile"] is False
    assert any(each.startswith('The step runs eagerly, as the worker has no compiler "/opt/') for each in eager.events)
    with pytest.raises(TrainingError, match=r"must go on compiled .* Install g\+\+"):
        train(None, paused.spec, tmp_path, paused.latest)
    (tmp_path / "stored").mkdir()
    (tmp_path / "stored" / "of-another-shape.pt2").touch()
    with pytest.raises(TrainingError, match=r"must go on compiled .* Install g\+\+"):
        train(None, paused.spec, tmp_path, paused.latest)
    monkeypatch.setenv("CXX", "/bin/false")
    assert "does not take C++20" in compilers.missing_compiler(torch.device("cpu"))


class TracedGame(Game):
    traceable = True


class Pieces(Line):
    """It yields several losses, has a weight that gets no gradient, and skips the step at which its scale is NaN."""

    traceable = True

    def __init__(self):
        super().__init__()
        self.scale = torch.ones(())
        self.parts = {"model": Part(nn.ModuleList([self.line, nn.Linear(1, 1)]))}

    def step(self, run):
        self.scale.fill_(float("nan") if run.step == 3 else 1 / (1 + run.step))
        super().step(run)

    def objective(self, chunk):
        yield Losses(model=self.scale * self.errors(chunk).mean(), metrics={"y": chunk.y.mean()})
        yield Losses(model=self.line.weight.square().sum() * torch.rand(()))


@pytest.mark.parametrize("build", [TracedGame, Pieces])
def test_gates_skips_several_parts_and_several_losses_give_the_eager_bits(build, tmp_path):
    spec = FIXED | {"chunk_size": 2, "schedule": "cosine", "optimizer": {"name": "Adam"}}
    with replaying_traces() as calls:
        traced = fit(None, build, spec | {"compile": True}, tmp_path)
    assert len(calls) >= 12
    assert_same_training(traced, fit(None, build, spec, tmp_path))


LOSSES = {
    "reads a tensor's value in Python, through item": lambda errors: errors.mean() / errors.max().item(),
    "reads a tensor's value in Python, through tolist": lambda errors: errors.mean() / max(errors.tolist()),
    "reads a tensor's value in Python, through __bool__": lambda errors: errors.mean() * (1 if errors[0] > 1 else 0.5),
    "depends on the values": lambda errors: errors[errors > 0.1].sum() / 9,
    "draws from `random` or NumPy": lambda errors: errors.mean() * random.random(),
}


@pytest.mark.parametrize("why", LOSSES)
def test_an_objective_that_cannot_be_traced_runs_eagerly_and_says_why(why, tmp_path):
    class Odd(Line):
        traceable = True

        def objective(self, chunk):
            return Losses(model=LOSSES[why](self.errors(chunk)))

    tried = fit(None, Odd, FIXED | {"compile": True}, tmp_path)
    assert [why in each for each in tried.events if each.startswith("`objective` runs eagerly")] == [True]
    assert_same_training(tried, fit(None, Odd, FIXED, tmp_path))


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_trainer_that_is_not_as_traceable_as_it_says_fails(kind, tmp_path):
    class Ramp(Line):
        traceable = True

        def step(self, run):
            self.weight = kind(run.step / 10)
            super().step(run)

        def objective(self, chunk):
            return Losses(model=self.weight * self.errors(chunk).mean())

    with replaying_traces(), pytest.raises(TrainingError, match="`objective` has changed since it was compiled"):
        fit(None, Ramp, FIXED | {"compile": True}, tmp_path)


OWN = """
from torch import nn
class Warming(nn.Linear):
    pass
def derived(shape, outputs):
    return Warming(13, outputs)
def hooked(shape, outputs):
    network = nn.Linear(13, outputs)
    network.register_forward_hook(lambda *_: None)
    return network
"""


@pytest.mark.parametrize(("factory", "why"), [("derived", "Warming does not set"), ("hooked", "a Linear has a hook")])
def test_auto_leaves_own_python_eager_and_true_compiles_only_its_networks(factory, why, tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "LEAST_UPDATES", 1)
    trainer = {"kind": "supervised", "network": {"factory": f"warming:{factory}"}}
    spec = WINE | {"trainer": trainer, "code": written({"warming.py": OWN}, tmp_path)}
    assert any(each.startswith(f"The step runs eagerly, as {why}") for each in train(None, spec, tmp_path).events)

    torch._dynamo.reset()
    graphs, real = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: real(f, backend=lambda g, _: graphs.append(g) or g))
    events = train(None, spec | {"compile": True}, tmp_path).events
    assert any(each.startswith(f"Only the networks are compiled, and not the whole step, as {why}") for each in events)
    assert graphs
