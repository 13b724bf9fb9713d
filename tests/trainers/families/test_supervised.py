import inspect

import numpy as np
import pytest
import sklearn.datasets
import sklearn.metrics
import torch
from torch import nn

from paceline.formats.checkpoint import CheckpointError
from paceline.formats.files.streams import DataError
from paceline.spec.training.optimizers import OPTIMIZERS, UNSUITABLE
from paceline_trainers import load
from paceline_trainers.engine import TrainingError
from paceline_trainers.engine.randomness import BatchSampler, derive_seed
from tests.harness.results import largest_difference
from tests.trainers.jobs import dataset, train


@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {"lr": 0.05, "momentum": 0.9}), ("AdamW", {"lr": 1e-3, "eps": 1e-4})]
)
def test_the_engine_agrees_with_a_plain_torch_loop(name, options, tmp_path):
    spec = {
        "trainer": {"kind": "supervised", "network": {"name": "mlp", "hidden": [32]}},
        "data": {"train": "builtin:digits", "validation_fraction": 0},
        "epochs": 2,
        "batch_size": 120,
        "chunk_size": 50,
        "optimizer": {"name": name, "lr": options["lr"], "args": {k: v for k, v in options.items() if k != "lr"}},
        "schedule": "cosine",
    }
    recorder = train(None, spec, tmp_path)

    x, y = map(torch.tensor, sklearn.datasets.load_digits(return_X_y=True))
    x = ((x - x.mean()) / x.std(correction=0)).float()
    # The first weights and the order of the rows are all that the two loops share.
    torch.manual_seed(derive_seed(0, "build"))
    order = BatchSampler(0, len(x), 120)
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = getattr(torch.optim, name)(network.parameters(), **options)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30, eta_min=options["lr"] / 50)
    total = 0.0
    for step in range(30):
        rows = order.batch(step)
        loss = nn.functional.cross_entropy(network(x[rows]), y[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        total += loss.item() * len(rows) * (step >= 15)

    weights = network[:-1].state_dict(prefix="model.body.") | network[-1].state_dict(prefix="model.head.")
    assert largest_difference(recorder.weights, weights) < 1e-5
    assert recorder.epochs[1]["train/loss"] == pytest.approx(total / len(x), abs=1e-5)


def clusters(labels, rows_each=20):
    index = np.repeat(np.arange(len(labels)), rows_each)  # sorted by class
    x = np.eye(len(labels))[index] * 5 + np.random.default_rng(0).normal(size=(len(index), len(labels))) * 0.3
    return x, np.array(labels)[index]


@pytest.mark.parametrize(
    "labels", [[1, 2, 3, 4, 5], [10, 20, 30], [-1, 1], ["cat", "dög", "=1+1"], [False, True], [0.0, 1.0, 2.0]], ids=str
)
def test_labels_are_mapped_and_mapped_back(labels, tmp_path):
    x, y = clusters(labels)
    recorder = train(None, {"data": dataset(tmp_path, x=x, y=y), "batch_size": 16, "epochs": 3}, tmp_path)
    assert recorder.spec["trainer"]["task"] == "classification"
    assert recorder.epochs[-1]["val/accuracy"] == 1
    assert load(recorder.latest).predict(x).tolist() == y.tolist()


def test_a_validation_set_that_lacks_a_class_keeps_the_training_sets_mapping(tmp_path):
    x, y = clusters([1, 2, 10])
    data = {"train": dataset(tmp_path, x=x, y=y), "validation": dataset(tmp_path, X_test=x[20:], y_test=y[20:])}
    assert train(None, {"data": data, "batch_size": 16, "epochs": 3}, tmp_path).epochs[-1]["val/accuracy"] == 1


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)], ids=str)
def test_regression_reports_what_scikit_learn_computes_from_its_predictions(shape, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 2)) * [1e-3, 60] + [0, 1.7e9]  # as unlike as a length in metres and a timestamp
    y = 5000 + 3e5 * x[:, 0] + 2 * (x[:, 1] - 1.7e9)
    data = {
        "train": dataset(tmp_path, x=x[:300], y=y[:300].reshape(shape)),
        "validation": dataset(tmp_path, x=x[300:], y=y[300:]),
    }
    recorder = train(None, {"data": data, "batch_size": 32}, tmp_path)
    predictions, last = load(recorder.latest).predict(x[300:]), recorder.epochs[-1]
    assert predictions.shape == (100,)
    assert last["val/rmse"] == pytest.approx(sklearn.metrics.root_mean_squared_error(y[300:], predictions), rel=1e-4)
    assert last["val/r2"] == pytest.approx(sklearn.metrics.r2_score(y[300:], predictions))
    assert last["val/r2"] > 0.99  # a target broadcast to rows x rows would give 0


def test_a_metric_that_is_not_finite_is_none(tmp_path):
    x = np.random.default_rng(0).normal(size=(10, 2))
    recorder = train(None, {"data": dataset(tmp_path, x=x, y=x[:, 0]), "epochs": 1}, tmp_path)
    assert recorder.epochs[0]["val/r2"] is None  # one validation row has no variance


def test_the_task_can_be_overridden_and_a_best_metric_that_it_lacks_is_refused(tmp_path):
    spec = {"trainer": {"kind": "supervised", "task": "regression"}, "data": "builtin:wine", "epochs": 1}
    assert "val/rmse" in train(None, spec, tmp_path).epochs[0]
    with pytest.raises(TrainingError, match=r"no metric \"val/accuracy\".*val/rmse"):
        train(None, {"data": "builtin:diabetes", "best": "val/accuracy"}, tmp_path)


@pytest.mark.parametrize("network", ["auto", "mlp", "resnet"])
@pytest.mark.parametrize("shape", [(5, 7), (9, 9, 3), (3, 9, 9), (100, 97, 1)], ids=str)
def test_images_of_any_size_and_layout_train(network, shape, tmp_path):
    x = np.random.default_rng(0).integers(0, 255, (6, *shape), dtype=np.uint8)
    spec = {"trainer": {"kind": "supervised", "network": network}, "data": dataset(tmp_path, x=x, y=[0, 1] * 3)}
    recorder = train(None, spec | {"epochs": 1}, tmp_path)
    assert recorder.spec["trainer"]["network"]["name"] == network.replace("auto", "cnn")
    assert load(recorder.latest).predict(x).shape == (6,)


def test_the_spec_knows_torchs_optimizers_and_their_arguments():
    classes = {name: each for name, each in vars(torch.optim).items() if inspect.isclass(each) and name != "Optimizer"}
    assert set(classes) == set(OPTIMIZERS) | set(UNSUITABLE)
    the_engines = {"params", "lr", "foreach", "fused", "capturable", "differentiable", "maximize"}
    for name, optimizer in OPTIMIZERS.items():
        assert set(optimizer.arguments) == set(inspect.signature(classes[name]).parameters) - the_engines, name


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_learns_at_its_default_rate_and_resumes_bit_for_bit(optimizer, tmp_path):
    spec = {"data": "builtin:wine", "optimizer": optimizer, "batch_size": 16, "epochs": 2}
    whole = train(None, spec, tmp_path)
    after = train(None, spec, tmp_path, resume=train(None, spec, tmp_path, stop_at=7).latest)
    assert whole.epochs[1]["train/loss"] < whole.epochs[0]["train/loss"]
    assert largest_difference(after.weights, whole.weights) == 0


def test_predicting_refuses_other_data_and_a_damaged_checkpoint(tmp_path):
    folder = train(None, {"data": "builtin:digits", "epochs": 0.5}, tmp_path).latest
    model, digits = load(folder), sklearn.datasets.load_digits()
    assert model.predict(digits.data).tolist() == model.predict_dataset("builtin:digits").tolist()
    with pytest.raises(DataError, match=r"rows of shape \(13,\), but the training rows have \(8, 8\)"):
        model.predict_dataset("builtin:wine")
    with pytest.raises(DataError, match="use the same scale"):
        model.predict(digits.images / 16)

    weights = bytearray((folder / "model.safetensors").read_bytes())
    weights[-1] ^= 1
    (folder / "model.safetensors").write_bytes(weights)
    with pytest.raises(CheckpointError, match="SHA-256"):
        load(folder)
