"""Own networks, datasets and trainers, and training from a script."""

import json

import pytest

import paceline_trainers
from paceline.errors import ConflictError
from paceline.formats.checkpoint import CheckpointError
from paceline_trainers import load
from paceline_trainers.engine import TrainingError
from tests.harness.compose import ROOT
from tests.harness.results import largest_difference
from tests.trainers.jobs import train, written, zipped
from tests.trainers.ranks import on_ranks

NOISY = """
import random
import numpy as np
import torch

class Noisy:
    def __init__(self, folder, spread):
        self.files = sorted(folder.rglob("*.txt"))
        random.shuffle(self.files)

    def __len__(self):
        return len(self.files)

    def __getitem__(self, row):
        noise = random.random() + np.random.rand() + torch.rand(()).item() - 1.5
        return np.array([float(self.files[row].read_text()) + noise]), self.files[row].parent.name
"""
RAW = {
    f"{sign}/{number}.txt": str(number * factor)
    for sign, factor in (("plus", 1), ("minus", -1))
    for number in range(2, 14)
}


def test_an_own_dataset_with_three_kinds_of_randomness_gets_ranks_and_exact_resume(tmp_path):
    spec = {
        "code": written({"code.zip": zipped({"project/mine/noisy.py": NOISY})}, tmp_path),
        "data": {
            "train": written({"raw.zip": zipped({f"wrapper/{k}": v for k, v in RAW.items()})}, tmp_path),
            "dataset": {"factory": "mine.noisy:Noisy", "args": {"spread": 1}},
        },
        "epochs": 3,
        "batch_size": 8,
        "chunk_size": 3,
        "optimizer": "SGD",
    }
    one, two = (on_ranks(ranks, train, spec, tmp_path)[0] for ranks in (1, 2))
    before = on_ranks(2, train, spec, tmp_path, None, 4)[0]
    after = on_ranks(2, train, before.spec, tmp_path, before.latest)[0]
    assert largest_difference(one.weights, two.weights) < 1e-5
    assert largest_difference(after.weights, two.weights) == 0
    new = written({"unknown/a.txt": "-9"}, tmp_path)
    assert load(one.latest, trust_code=True).predict_dataset(new).tolist() == ["minus"]


SELF_MADE = """
import torch
from paceline_trainers import Batch, Losses, Part, Trainer

class SelfMade(Trainer):
    def __init__(self, data, state=None):
        self.line = torch.nn.Linear(1, 1)
        self.parts = {"line": Part(self.line)}
        self.state = {"odd": self} if state else {}

    def state_dict(self):
        return {"what": {1, 2}}

    def steps_per_epoch(self, run):
        return 50

    def step(self, run):
        batch = Batch(x=torch.randn(16, 1))
        run.update(lambda chunk: Losses(line=(self.line(chunk.x) - 3 * chunk.x).square().mean()), batch)
"""


def self_made(tmp_path, factory="made:SelfMade", file="made.py", **args):
    trainer = {"kind": "custom", "factory": factory, "args": args}
    return {"code": written({file: SELF_MADE}, tmp_path), "trainer": trainer, "optimizer": "SGD", "epochs": 3}


def test_a_custom_trainer_needs_no_dataset(tmp_path):
    recorder = on_ranks(2, train, self_made(tmp_path) | {"chunk_size": 8}, tmp_path)[0]
    assert recorder.weights["line.weight"].item() == pytest.approx(3, abs=0.02)


@pytest.mark.parametrize(
    ("options", "more", "message"),
    [
        ({"factory": "torch:is_tensor"}, {}, "must give a Trainer, and gave a bool"),
        (
            {"factory": "json:SelfMade", "file": "json.py"},
            {},
            "json.py has the name of a module that is already in use",
        ),
        ({"state": True}, {}, "state holds a set"),
        ({}, {"parts": {"lien": {}}}, 'no part "lien"; did you mean "line"'),
    ],
)
def test_a_slip_in_own_code_gets_a_plain_message(options, more, message, tmp_path):
    with pytest.raises(TrainingError, match=message) as caught:
        train(None, self_made(tmp_path, **options) | more, tmp_path)
    assert caught.value.kind == "user_code"


def network_spec(width, tmp_path):
    code = (
        f"from torch import nn\nbuild = lambda shape, n: nn.Sequential(nn.Linear(13, {width}), nn.Linear({width}, n))"
    )
    trainer = {"kind": "supervised", "network": "net:build"}
    return {"code": written({"net.py": code}, tmp_path), "trainer": trainer, "data": "builtin:wine", "epochs": 1}


def test_checkpoints_carry_their_own_code_which_runs_only_when_trusted(tmp_path):
    folders = {width: train(None, network_spec(width, tmp_path), tmp_path).latest for width in (3, 5)}
    for width, folder in folders.items():
        with pytest.raises(CheckpointError, match="--trust-code"):
            load(folder)
        assert load(folder, trust_code=True).trainer.network[0].out_features == width


def test_a_manifest_cannot_name_an_installed_function_to_have_it_run(tmp_path):
    folder = train(None, {"data": "builtin:wine", "epochs": 1}, tmp_path).latest
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["spec"]["trainer"]["network"] = {"name": "custom", "factory": "builtins:print"}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(CheckpointError, match="--trust-code"):
        load(folder)


def test_a_script_trains_a_spec_file_with_no_service_and_can_go_on(tmp_path, capsys):
    best = paceline_trainers.train(ROOT / "examples" / "custom-network" / "job.yaml", tmp_path / "out")
    assert load(best, trust_code=True).manifest.metrics["val/accuracy"] > 0.9
    assert "epoch 10, step 130" in capsys.readouterr().out
    assert len(list((tmp_path / "out").glob("step-*"))) <= 2

    spec = {"trainer": "supervised", "data": "builtin:wine", "schedule": "constant"}
    paceline_trainers.train(spec | {"epochs": 1}, tmp_path / "halves")
    with pytest.raises(ConflictError, match="resume=True"):
        paceline_trainers.train(spec, tmp_path / "halves")
    halves = load(paceline_trainers.train(spec, tmp_path / "halves", resume=True)).manifest
    whole = load(paceline_trainers.train(spec, tmp_path / "whole")).manifest
    assert halves.files["model.safetensors"] == whole.files["model.safetensors"]
