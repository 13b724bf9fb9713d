"""A supervised job's scores are scikit-learn's, on any number of ranks, and it says when they mean nothing."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from paceline.formats.artifacts.rendering import render
from paceline_trainers import load
from paceline_trainers.engine import TrainingError
from paceline_trainers.families.supervised.scores import Ranking
from tests.trainers.jobs import dataset, train
from tests.trainers.ranks import on_ranks

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(701, 3)).round()  # many rows are alike, so that probabilities tie
NOISY = X + RANDOM.normal(size=X.shape)
TARGETS = {
    "two classes": np.where(NOISY[:, 0] > 1.5, "alarm", "calm"),  # the rarer comes first
    "three classes": (NOISY + np.array([0, 1, -1])).argmax(1),
    "labels": (np.array([0, 1, 2]) < NOISY).astype(int),
    "numbers": NOISY[:, :2] * [1, 3] + 5,
}
MLP = {"kind": "supervised", "network": {"hidden": [16]}}


def spec_for(y, folder, **trainer):
    rows = {"train": slice(400), "validation": slice(400, 600), "test": slice(600, None)}
    data = {role: dataset(folder, x=X[each], y=y[each]) for role, each in rows.items()}
    return {
        "trainer": MLP | trainer,
        "data": data,
        "epochs": 4,
        "batch_size": 50,
        "chunk_size": 20,
        "optimizer": {"lr": 0.02},
    }


def decided_by_the_others(probabilities, actual):
    """The rows of each class are dealt into five folds. A fold's threshold is halfway below the others' best."""
    folds, decided = np.empty(len(actual), int), np.empty(len(actual), bool)
    folds[[*np.flatnonzero(~actual), *np.flatnonzero(actual)]] = np.arange(len(actual)) % 5
    for fold in range(5):
        precision, recall, at = metrics.precision_recall_curve(actual[folds != fold], probabilities[folds != fold])
        f1 = (2 * precision * recall / (precision + recall).clip(min=1e-30))[:-1]
        best = np.flatnonzero(np.isclose(f1, f1.max(), rtol=1e-12))[-1]
        decided[folds == fold] = probabilities[folds == fold] >= (at[best] + (at[best - 1] if best else 0)) / 2
    return decided


def as_validated(model, x, y):
    if not model.threshold:
        return model.predict(x)
    if y.ndim == 2:
        return np.stack(list(map(decided_by_the_others, model.predict_proba(x).T, y.T > 0)), 1).astype(int)
    return np.where(decided_by_the_others(model.predict_proba(x)[:, 0], y == "alarm"), "alarm", "calm")


def expected(model, x, y, validated):
    predicted = as_validated(model, x, y) if validated else model.predict(x)
    if not model.classes:
        return {"mae": metrics.mean_absolute_error(y, predicted)}
    probabilities, scores = model.predict_proba(x), {"accuracy": metrics.accuracy_score(y, predicted)}
    if y.ndim == 2:
        hot, balanced = y, np.mean(list(map(metrics.balanced_accuracy_score, y.T, predicted.T)))
    else:
        hot, balanced = y[:, None] == np.array(model.classes), metrics.balanced_accuracy_score(y, predicted)
    which = {"average": "macro"}
    if len(model.classes) == 2:
        hot, probabilities, which = hot[:, 0], probabilities[:, 0], {"pos_label": "alarm"}
    squares = np.square(probabilities.astype(float) - hot)
    return scores | {
        "auc": metrics.roc_auc_score(hot, probabilities),
        "average_precision": metrics.average_precision_score(hot, probabilities),
        "f1": metrics.f1_score(y, predicted, **which),
        "balanced_accuracy": balanced,
        "brier": squares.mean() if y.ndim == hot.ndim else squares.sum(1).mean(),
    }


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", TARGETS)
def test_each_score_is_scikit_learns(name, ranks, tmp_path):
    y = TARGETS[name]
    spec = spec_for(y, tmp_path, **{"threshold": "auto"} if name in ("two classes", "labels") else {})
    recorder = train(None, spec, tmp_path) if ranks == 1 else on_ranks(2, train, spec, tmp_path)[0]
    best = [each for each in recorder.saved if each.improved][-1]
    for prefix, rows, values in (
        ("val", slice(400, 600), best.metrics),
        ("test", slice(600, None), recorder.epochs[-1]),
    ):
        scores = expected(load(best.folder), X[rows], y[rows], prefix == "val")
        assert {name: values[f"{prefix}/{name}"] for name in scores} == pytest.approx(scores, abs=1e-6)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from([0, 0.25, 1]) | st.floats(0, 1, width=32), st.booleans()), max_size=30))
def test_any_ranking_has_scikit_learns_areas_and_its_threshold_the_best_f1(rows):
    probabilities, actual = map(np.array, zip(*rows, (0.25, True), (0.5, False), strict=True))
    ranking = Ranking.of(probabilities := probabilities.astype(np.float32), actual)
    assert ranking.auc == pytest.approx(metrics.roc_auc_score(actual, probabilities))
    assert ranking.average_precision == pytest.approx(metrics.average_precision_score(actual, probabilities))
    precision, recall, _ = metrics.precision_recall_curve(actual, probabilities)
    best = (2 * precision * recall / (precision + recall).clip(min=1e-30)).max()
    assert metrics.f1_score(actual, probabilities >= np.float32(ranking.best_threshold)) == pytest.approx(best)


def test_the_best_checkpoint_has_its_report_its_curves_and_the_threshold_of_its_best_f1(tmp_path):
    y = TARGETS["two classes"]
    recorder = train(None, spec_for(y, tmp_path, threshold="auto"), tmp_path)
    model, x, y = load([each for each in recorder.saved if each.improved][-1].folder), X[400:600], y[400:600]
    alarm = model.predict_proba(x)[:, 0]
    assert metrics.f1_score(y, model.predict(x), pos_label="alarm") == pytest.approx(
        max(metrics.f1_score(y == "alarm", alarm >= at) for at in set(alarm))
    )
    assert model.manifest.metrics["val/threshold"] == model.threshold
    report = metrics.classification_report(y, as_validated(model, x, y), output_dict=True)
    for each in recorder.figures["val-report"].classes:
        assert [each.precision, each.recall, each.f1, each.rows] == pytest.approx(list(report[each.label].values()))
    assert recorder.figures["val-confusion"].counts == metrics.confusion_matrix(y, as_validated(model, x, y)).tolist()
    (curve,) = recorder.figures["val-roc"].curves
    assert metrics.auc(curve.x, curve.y) == pytest.approx(metrics.roc_auc_score(y == "alarm", alarm), abs=1e-3)
    for name in ("val-report", "val-roc", "test-precision-recall"):
        assert render(f"{name}.png", 1, recorder.figures[name]).startswith(b"\x89PNG")


def test_on_noise_a_chosen_threshold_scores_no_better_on_its_validation_rows_than_on_others(tmp_path):
    """Each of 60 labels is noise with a threshold of its own, which takes the luck out of their mean F1."""
    chance, sizes = np.random.default_rng(1), {"train": 100, "validation": 50, "test": 1000}
    data = {
        role: dataset(tmp_path, x=chance.normal(size=(rows, 5)), y=chance.random((rows, 60)) < 0.15)
        for role, rows in sizes.items()
    }
    (scores,) = train(None, {"trainer": MLP | {"threshold": "auto"}, "data": data, "epochs": 1}, tmp_path).epochs
    assert scores["val/f1"] == pytest.approx(scores["test/f1"], abs=0.04)


def test_residuals_are_in_the_targets_units(tmp_path):
    recorder = train(None, spec_for(y := TARGETS["numbers"], tmp_path), tmp_path)
    figure = recorder.figures["val-residuals"]
    np.testing.assert_allclose(np.add(figure.predicted, figure.residuals).T, y[400:600], atol=1e-5)
    assert render("val-residuals.png", 1, figure).startswith(b"\x89PNG")


@pytest.mark.parametrize("name", TARGETS)
def test_a_model_that_has_learnt_nothing_says_so_even_after_a_resume(name, tmp_path):
    y, trainer = TARGETS[name], {"balance_classes": name == "two classes"}  # or its accuracy would be the baseline's
    useful = train(None, spec_for(y, tmp_path, **trainer), tmp_path)
    assert ("baseline" in useful.kinds, "no_better_than_baseline" in useful.kinds) == (True, False)
    spec = spec_for(np.random.default_rng(1).permutation(y), tmp_path, **trainer)
    del spec["data"]["test"]
    before = train(None, spec, tmp_path, stop_at=30)
    after = train(None, before.spec, tmp_path, before.latest)
    assert ("no_better_than_baseline" in before.kinds, after.kinds.count("no_better_than_baseline")) == (False, 1)


def test_rare_positives_get_a_warning_with_the_remedy_unless_it_is_applied(tmp_path):
    def warnings(**trainer):
        recorder = train(None, spec_for(NOISY[:, 0] > 2, tmp_path, **trainer) | {"epochs": 1}, tmp_path)
        return [each for each in recorder.events if "far from balanced" in each]

    assert "trainer.threshold: auto" in warnings()[0]
    assert not warnings(balance_classes=True)
    with pytest.raises(TrainingError, match=r"trainer\.threshold is for two classes.* there are 3"):
        train(None, spec_for(TARGETS["three classes"], tmp_path, threshold=0.3), tmp_path)
