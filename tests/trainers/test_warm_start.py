"""A job that begins with another job's weights."""

import numpy as np
import pytest
import sklearn.datasets
import torch

import paceline_trainers
from paceline_trainers import load
from paceline_trainers.engine import TrainingError
from tests.harness.compose import ROOT
from tests.harness.results import largest_difference
from tests.trainers.jobs import dataset, train, written
from tests.trainers.ranks import on_ranks

X, Y = sklearn.datasets.load_digits(return_X_y=True)
STILL = {"optimizer": {"name": "SGD", "lr": 1e-30}, "epochs": 1}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """It knows the digits 0 to 4."""
    folder = tmp_path_factory.mktemp("first")
    trainer = {"kind": "supervised", "network": {"hidden": [48]}}
    return train(None, {"trainer": trainer, "data": dataset(folder, x=X[Y < 5], y=Y[Y < 5])}, folder)


def second(first, folder, rows, **more):
    return train(None, {"data": dataset(folder, x=X[rows], y=Y[rows]), "warm_start": str(first.latest)} | more, folder)


def test_on_other_rows_of_the_same_classes_it_begins_as_the_same_model(first, tmp_path):
    recorder = second(first, tmp_path, np.flatnonzero(Y < 5)[:60], **STILL)
    assert recorder.spec["trainer"]["network"] == first.spec["trainer"]["network"]
    rows = dataset(tmp_path, x=X)
    np.testing.assert_equal(load(recorder.latest).report(rows), load(first.latest).report(rows))


@pytest.mark.parametrize("rows", [Y >= 5, Y >= 7], ids=["as many", "fewer"])
def test_with_other_classes_the_head_is_made_anew_and_an_event_says_so(rows, first, tmp_path):
    frozen = {"lr": 0.03, "groups": [{"match": "body", "frozen": True}]}
    recorder = second(first, tmp_path, rows, optimizer=frozen, batch_size=32)
    assert torch.equal(recorder.weights["model.body.1.weight"], first.weights["model.body.1.weight"])
    assert recorder.epochs[-1]["val/accuracy"] > 0.85
    (account,) = (event for event in recorder.events if "loaded" in event)
    assert "loaded model.body.1.weight, model.body.1.bias." in account
    assert "Made anew, as the classes or the target differ: model.head.weight, model.head.bias." in account

    trainer = first.spec["trainer"]
    cold, warm = (
        second(first, tmp_path, rows, **STILL, trainer=trainer, **more) for more in ({"warm_start": None}, {})
    )
    assert torch.equal(warm.weights["model.head.weight"], cold.weights["model.head.weight"])


def test_it_resumes_bit_for_bit_on_two_ranks_with_no_need_of_the_first_checkpoint(first, tmp_path):
    spec = {"data": dataset(tmp_path, x=X, y=Y), "warm_start": str(first.latest), "epochs": 1, "chunk_size": 50}
    whole, before = (on_ranks(2, train, spec, tmp_path, None, stop_at)[0] for stop_at in (None, 4))
    after = on_ranks(2, train, before.spec | {"warm_start": "/gone"}, tmp_path, before.latest)[0]
    assert largest_difference(after.weights, whole.weights) == 0


def test_a_table_keeps_the_first_jobs_scaling_and_categories_whatever_the_order_of_its_columns(tmp_path):
    rows = [(size, city, 3 * size + 50 * len(city)) for size in range(40) for city in ("Oslo", "Bergen", "Tromsoe")]
    whole = written({"a.csv": "size,city,rent\n" + "".join(f"{s},{c},{r}.5\n" for s, c, r in rows)}, tmp_path)
    part = written(
        {"b.csv": "city,size,rent\n" + "".join(f"{c},{s},{r}.5\n" for s, c, r in rows[60:] if c != "Bergen")}, tmp_path
    )
    one = train(None, {"data": {"train": whole, "target": "rent"}}, tmp_path)
    two = train(None, {"data": {"train": part, "target": "rent"}, "warm_start": str(one.latest), **STILL}, tmp_path)
    np.testing.assert_equal(load(two.latest).predict_dataset(whole), load(one.latest).predict_dataset(whole))


def test_a_checkpoint_of_which_nothing_fits_is_refused_with_both_lists(first, tmp_path):
    trainer = {"kind": "supervised", "network": {"hidden": [7]}}
    with pytest.raises(TrainingError, match=r"no weight fits. .* model.body.1.bias \(48,\).* model.body.1.bias \(7,\)"):
        second(first, tmp_path, Y >= 5, trainer=trainer)


def test_an_own_network_is_never_run_for_the_checkpoints_sake_and_has_its_head_found(tmp_path):
    own = {"code": str(ROOT / "examples/custom-network/gated.py")}
    own["trainer"] = {"kind": "supervised", "network": "gated:build"}
    one = train(None, {"data": dataset(tmp_path, x=X[Y < 5], y=Y[Y < 5]), "epochs": 1} | own, tmp_path)
    with pytest.raises(TrainingError, match="own code, gated:build; name it"):
        second(one, tmp_path, Y >= 5)
    two = second(one, tmp_path, Y >= 5, **own, **STILL)
    changed = [each for key, each in two.weights.items() if not torch.equal(each, one.weights[key])]
    assert [len(each) for each in changed] == [5, 5]


def test_a_script_resumes_a_warm_start_with_a_surveyed_rate_and_gets_its_artifacts(first, tmp_path):
    spec = {"trainer": "supervised", "data": {"train": dataset(tmp_path, x=X, y=Y)}, "warm_start": str(first.latest)}
    spec |= {"optimizer": {"lr": "auto"}, "schedule": "constant", "epochs": 2}
    paceline_trainers.train(spec | {"epochs": 1}, tmp_path / "twice")
    for name in ("twice", "once"):
        paceline_trainers.train(spec, tmp_path / name, resume=True)
    assert len({(tmp_path / name / "latest/model.safetensors").read_bytes() for name in ("twice", "once")}) == 1
    plots = {path.stem for path in (tmp_path / "once/artifacts").glob("*.png")}
    assert plots == {
        "survey",
        "curves",
        "val-confusion",
        "val-mistakes",
        "val-report",
        "val-roc",
        "val-precision-recall",
    }
