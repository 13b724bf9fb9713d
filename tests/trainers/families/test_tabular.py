"""The default network for tables: what it withstands, what it reads, how it is sized, and its ONNX graph."""

import json
import zlib
from operator import attrgetter

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import paceline_trainers
from paceline.spec import JobSpec, SpecError, validate
from paceline.spec.decisions import Deciding
from paceline.spec.overrides import overridden
from paceline_trainers import load
from paceline_trainers.data.description import Description
from paceline_trainers.data.inputs import ArrayInputs
from paceline_trainers.data.tables.tabular import Quantiles, TabularEncoding
from paceline_trainers.data.targets import Target
from paceline_trainers.data.text.ngrams import hashed_ngrams
from paceline_trainers.resolving import resolve
from tests.harness.results import largest_difference
from tests.trainers.jobs import train, train_on, written
from tests.trainers.test_export import exported

RANDOM = np.random.default_rng(0)


def saved(frame, folder):
    return written({"t.csv": frame.to_csv(index=False)}, folder)


def test_outliers_and_skew_do_not_hide_the_signal(tmp_path):
    a, b = np.random.default_rng(0).normal(size=(2, 600))
    frame = pd.DataFrame({"a": a, "b": np.exp(5 * b), "label": np.where(a + b > 0, "up", "down")})
    frame.loc[[3, 50, 200], "a"] = 999_999
    recorder = train(None, {"data": saved(frame[:300], tmp_path), "epochs": 20}, tmp_path)
    assert recorder.spec["trainer"]["network"]["name"] == "tabular"
    assert (load(recorder.latest).predict(frame[300:]) == frame.label[300:]).mean() >= 0.95


@settings(max_examples=100)
@given(
    st.lists(st.floats(-(2.0**100), 2.0**100, width=32) | st.integers(0, 2), min_size=2, max_size=60),
    st.integers(1, 16),
)
def test_any_column_gets_rising_knots_and_finite_inputs(values, bins):
    values, encoding = np.array(values, float), TabularEncoding(bins=bins)
    encoding.add_numbers(0, values, values.min(), values.max())
    for each in encoding.scales:
        assert 1 <= len(each.knots) <= bins + 1
        assert (np.diff(each.knots) > 0).all()
        assert encoding.encoder()(torch.tensor([*values, np.nan, 1e300])[:, None]).square().isfinite().all()
    assert bool(encoding.scales) == (values.min() < values.max())


def test_the_knots_are_the_quantiles():
    values = RANDOM.lognormal(size=4001)
    fitted = Quantiles.fit(0, values, 4)
    np.testing.assert_allclose(
        np.array(fitted.knots) * fitted.spread + fitted.centre, np.quantile(values, np.arange(5) / 4), 1e-3
    )


def sized(rows, **spec):
    one = {"array": "x", "shape": (1,), "dtype": "float32", "layout": "flat", "whole": False}
    inputs = ArrayInputs(**one, low=[0], high=[1], mean=[0], std=[1], tabular=TabularEncoding(bins=8))
    data = Description(inputs=inputs, target=Target(name="y", task="regression", mean=[0], std=[1]), train_rows=rows)
    stored = validate(JobSpec, {"trainer": "supervised", "data": "t"} | spec).model_dump(mode="json")
    resolve(job := Deciding(validate(JobSpec, stored)), data, torch.device("cpu"))
    return job.spec


def test_what_a_spec_leaves_out_follows_the_tables_size_and_what_it_gives_stays():
    small, large = sized(300), sized(1_000_000, resources={"devices": 2})
    assert small.epochs > 2 * large.epochs > 0
    assert small.batch_size == small.chunk_size < large.batch_size == 2 * large.chunk_size
    assert small.early_stopping.patience < small.epochs
    assert validate(JobSpec, small.model_dump(mode="json")) == small
    given = sized(300, epochs=10, batch_size=128, optimizer={"lr": 0.002}, early_stopping=False, ema_decay=None)
    assert given.ema_decay is None
    assert (given.epochs, given.batch_size, given.optimizer.lr, given.early_stopping) == (10, 128, 0.002, None)
    assert sized(300, optimizer="SGD").optimizer.lr == 0.05


@pytest.mark.parametrize("path", ["epochs", "batch_size", "optimizer.lr", "early_stopping", "ema_decay"])
def test_giving_the_value_that_would_be_decided_changes_no_other_default(path):
    plain = sized(2000)
    assert sized(2000, **overridden({}, {path: attrgetter(path)(plain)})) == plain


def test_a_table_job_that_gives_its_epochs_still_stops_early_and_averages_its_weights():
    job = sized(2000, epochs=30)
    assert (job.early_stopping.patience, job.ema_decay) == (10, sized(2000).ema_decay)


@pytest.mark.parametrize(
    ("trainer", "data", "path"),
    [
        ({"network": "mlp"}, {"text": "remark"}, "data.text"),
        ({"kind": "vae"}, {"text": "remark"}, "data.text"),
        ({"threshold": "auto"}, {"validation_fraction": 0}, "trainer.threshold"),
        ({"threshold": 1.5}, {}, "trainer.threshold"),
        ({}, {"columns": "a, b"}, "data.columns"),
        ({}, {"target": ["a", "a"]}, "data.target"),
        ({}, {"split": {"time": "day", "group": "shop"}}, "data.split.group"),
        ({}, {"split": {"folds": 5, "fold": 5}}, "data.split.fold"),
        ({}, {"split": {"group": "shop"}, "validation": "v"}, "data.split"),
    ],
)
def test_a_spec_that_cannot_work_is_refused_at_the_field(trainer, data, path):
    with pytest.raises(SpecError) as caught:
        validate(JobSpec, {"trainer": {"kind": "supervised"} | trainer, "data": {"train": "t"} | data})
    assert list(caught.value.problems) == [path]


def test_ngrams_are_the_documented_hashes():
    ngrams = ["my", "card", "my card", "#<my>", "#<car", "#card", "#ard>"]
    assert hashed_ngrams(" My  CARD") == [zlib.crc32(each.encode()) % 65_536 for each in ngrams]


def mixed(rows):
    """The label needs both a word of the remark and the size."""
    random = np.random.default_rng(0)
    angry, size = random.random(rows) < 0.5, random.normal(size=rows).round(3)
    words = random.choice(["the", "order", "came", "box", "today", "my"], (rows, 4))
    remarks = [f"{' '.join(each)} {'broken' if bad else 'lovely'}" for each, bad in zip(words, angry, strict=True)]
    day = pd.Timestamp("2022-01-01") + pd.to_timedelta(random.integers(0, 20_000, rows), "h")
    town, gappy = random.choice(["Oslo", "Rome", None], rows), np.where(random.random(rows) < 0.2, np.nan, size**2)
    label = np.where(angry & (size > -0.5), "refund", "keep")
    return pd.DataFrame({"remark": remarks, "size": size, "day": day, "town": town, "gappy": gappy, "label": label})


def test_text_is_learnt_beside_the_other_columns_and_onnxruntime_decides_as_we_do(tmp_path):
    frame = mixed(700)
    data = {"train": saved(frame[:500], tmp_path), "text": "remark"}
    spec = {"trainer": {"kind": "supervised", "threshold": 0.2}, "data": data, "epochs": 5}
    model, session = exported(spec, tmp_path)
    new = frame[500:].copy()
    assert (model.predict(new) == new.label).mean() > 0.9
    new.loc[500:502, ["remark", "town"]] = [[None, "Atlantis"], ["word " * 3000, None], ["未知", "oslo"]]
    probabilities, decided = session.run(None, {"input": model.inputs(new)})
    np.testing.assert_allclose(probabilities, model.predict_proba(new), atol=1e-4)
    assert np.array(model.classes)[decided].tolist() == model.predict(new).tolist()
    assert decided.tolist() == (probabilities[:, 1] >= 0.2).tolist() != probabilities.argmax(1).tolist()
    metadata = {name: json.loads(value) for name, value in session.get_modelmeta().custom_metadata_map.items()}
    assert (metadata["positive_class"], metadata["threshold"]) == ("refund", pytest.approx(0.2))
    assert sum(each.get("width", 1) for each in metadata["columns"]) == model.inputs(new).shape[1]


def test_several_numbers_are_predicted_by_name_in_their_own_units(tmp_path):
    a = RANDOM.normal(size=300)
    frame = pd.DataFrame({"a": a, "small": 2 * a, "large": 500 - 100 * a})
    model, session = exported(
        {"data": {"train": saved(frame, tmp_path), "target": ["large", "small"]}, "epochs": 10}, tmp_path
    )
    report = model.report({"a": [1.0]})
    assert report == {"prediction_large": pytest.approx([400], abs=10), "prediction_small": pytest.approx([2], abs=0.2)}
    np.testing.assert_allclose(session.run(None, {"input": model.inputs(frame)})[0], model.predict(frame), 1e-6, 1e-4)


def test_several_labels_give_one_model_as_columns_or_in_one_cell(tmp_path):
    a, b = RANDOM.normal(size=(2, 200))
    columns = pd.DataFrame({"a": a, "b": b, "hot": np.where(a > 0, "Yes", "No"), "wet": (b > 0).astype(int)})
    tags = ["; ".join(["wet"] * int(y > 0) + ["hot"] * int(x > 0)) for x, y in zip(a, b, strict=True)]
    one = train_on({"t": columns.to_csv(index=False)}, tmp_path, {"epochs": 8}, target=["hot", "wet"])
    cell = columns[["a", "b"]].assign(tags=tags).to_csv(index=False)
    other = train_on({"t": cell}, tmp_path, {"epochs": 8}, target="tags", label_separator=";")
    assert one.spec["trainer"]["task"] == other.spec["trainer"]["task"] == "multilabel"
    assert largest_difference(one.weights, other.weights) == 0
    rows = {"a": [2, 2, -2], "b": [2, -2, -2]}
    assert load(one.latest).predict(rows).tolist() == [[1, 1], [1, 0], [0, 0]]
    assert list(load(one.latest).report(rows)) == [
        "prediction_hot",
        "prediction_wet",
        "probability_hot",
        "probability_wet",
    ]
    assert load(other.latest).report(rows)["prediction"].tolist() == ["hot;wet", "hot", ""]


def test_a_script_that_left_its_length_to_the_table_is_told_it_and_resumes_with_more(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("paceline_trainers.local._Console.write_artifacts", lambda _: None)
    spec = {"trainer": "supervised", "data": {"train": saved(mixed(30)[["size", "label"]], tmp_path)}}
    first = load(paceline_trainers.train(spec, tmp_path / "out")).spec
    assert "epochs: 100.0 (about 600 steps for 27 training rows" in capsys.readouterr().out
    paceline_trainers.train(spec | {"epochs": 102}, tmp_path / "out", resume=True)
    later = load(tmp_path / "out" / "latest").spec
    assert (later.epochs, later.ema_decay, later.early_stopping) == (102, first.ema_decay, first.early_stopping)
