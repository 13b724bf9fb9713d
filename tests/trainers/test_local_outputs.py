"""Training, predicting and exporting on the user's own machine leave the user's files alone."""

import shutil

import pytest
from typer.testing import CliRunner

from paceline.client import WouldReplaceError
from paceline.errors import ConflictError
from paceline_cli.main import app
from paceline_trainers import train

SPEC = {"trainer": {"kind": "supervised"}, "data": {"train": "builtin:wine"}, "batch_size": 1000, "epochs": 1}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return train(SPEC, tmp_path_factory.mktemp("trained"))


def test_resuming_deletes_only_the_checkpoints_that_it_wrote(checkpoint, tmp_path):
    shutil.copytree(checkpoint.parent, out := tmp_path / "out", symlinks=True)
    first = (out / "latest").resolve()
    shutil.copytree(first, out / "step-77")
    own = [out / "step-1-cleaning/notes.txt", out / "step-2/notes.txt", out / "step-3.txt", first / "notes.txt"]
    for path in own:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    train(SPEC | {"epochs": 4}, out, resume=True)
    assert [path.read_text() for path in own] == ["mine"] * 4
    linked = {(out / name).resolve() for name in ("best", "latest")}
    assert (out / "latest").resolve().name == "step-4"
    assert {path.parent for path in out.glob("step-*/model.safetensors")} == {out / "step-77", *linked}


def test_a_users_own_best_is_not_replaced_by_the_link(tmp_path):
    (tmp_path / "best").write_text("mine")
    with pytest.raises(ConflictError, match="best is in the way"):
        train(SPEC, tmp_path, resume=True)


@pytest.mark.parametrize(("command", "name"), [(["predict", "builtin:wine"], "p.csv"), (["export"], "m.onnx")])
def test_a_command_replaces_its_own_unchanged_result_and_others_only_by_force(checkpoint, tmp_path, command, name):
    def run(*more):
        return CliRunner().invoke(app, [command[0], str(checkpoint), *command[1:], "--out", str(out), *more]).exception

    (out := tmp_path / name).write_text("mine")
    assert isinstance(run(), WouldReplaceError)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [(name, "mine")]
    assert run("--force") is None
    assert out.read_bytes() != b"mine"
    assert run() is None
