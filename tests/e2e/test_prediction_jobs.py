"""Prediction jobs give what `paceline predict` gives."""

import codecs
import csv
import os
import signal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import metrics

from paceline import Client
from paceline.client import ApiError
from paceline_trainers import load
from tests.e2e.commands import python
from tests.e2e.specs import WINE, digits
from tests.harness.processes import until
from tests.harness.results import succeed, train
from tests.harness.services import paceline, ranks_of

SMALL = {"trainer": {"kind": "supervised", "network": {"hidden": [16], "members": 2}, "threshold": 0.3}, "epochs": 2}


def customers(rows, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"id": np.arange(rows), "x": random.normal(size=rows).round(3)})
    frame["zip code"] = random.choice(["007", "1.10", 'a"b'], rows)
    return frame.assign(label=np.where(frame["x"] > 0.5, "it's so", "no"))


def predictions(client, job_id, folder):
    names = client.download(job_id, folder)["files"]
    return pl.concat(pl.read_parquet(folder / name) for name in sorted(names)), len(names)


def assert_same(frame, expected):
    assert frame.columns[-len(expected) :] == list(expected)
    for name, column in expected.items():
        assert np.array_equal(frame[name].to_numpy(), column), name


@pytest.mark.thorough
def test_a_table_is_predicted_and_scored_in_order_on_two_workers_though_a_rank_is_killed_half_way(cluster, tmp_path):
    client = cluster.client
    model = train(client, SMALL | {"data": {"train": customers(300, 0)}})["id"]
    (new := customers(200_000, 1)).to_csv(path := tmp_path / "new.csv", index=False)
    spec = {"predict": {"job": model, "data": path, "keep": ["id", "zip code"]}, "resources": {"devices": 3}}
    job_id = client.submit(spec | {"checkpoint": {"every_seconds": 0.02}})["id"]
    until(lambda: client.checkpoints(job_id), pause=0.005)
    os.kill(ranks_of(cluster.workers["east"])[0].pid, signal.SIGKILL)
    client.download(model, tmp_path / "model")
    client.delete(model)  # the prediction keeps its checkpoint

    job = succeed(client, job_id)
    assert (job["kind"], job["progress"]["step"], len(job["workers"])) == ("predict", 200_000, 2)
    assert job["spec"]["predict"]["precision"] == "fp32"
    assert 0 < client.attempts(job_id)[1]["first_step"] < 200_000
    frame, _ = predictions(client, job_id, tmp_path / "out")
    assert_same(frame, load(tmp_path / "model").report(path))
    assert (frame["id"].to_list(), frame["zip code"].to_list()) == (new["id"].tolist(), new["zip code"].tolist())
    wanted = {
        "test/accuracy": metrics.accuracy_score(new["label"], frame["prediction"]),
        "test/auc": metrics.roc_auc_score(new["label"] == "it's so", frame["probability_it's so"]),
        "test/rows": 200_000,
    }
    assert {name: job["metrics"][name] for name in wanted} == pytest.approx(wanted, abs=1e-9)
    client.download_predictions(job_id, tmp_path / "all.csv")
    joined = pd.read_csv(tmp_path / "all.csv", dtype={"zip code": str})
    assert all(np.array_equal(joined[name].astype(each.dtype), each) for name, each in frame.to_pandas().items())
    assert client.checkpoints(job_id)[-1]["metrics"] == job["metrics"]
    assert train(client, {"predict": job["spec"]["predict"]})["metrics"] == job["metrics"]


def test_csv_has_what_paceline_predict_writes_in_which_text_is_no_formula(service, client, tmp_path):
    model = train(client, SMALL | {"data": {"train": customers(300, 0)}})["id"]
    notes = ["=1+1", "@SUM(A1)", "-5", "007", 'two\n"lines"', "猫"]
    customers(6, 1).drop(columns="label").assign(note=notes).to_csv(path := tmp_path / "new.csv", index=False)
    job = train(client, {"predict": {"job": model, "data": path, "keep": "note", "format": "CSV"}})
    (name,) = client.download(job["id"], tmp_path / "out")["files"]
    assert (name, job["metrics"]) == ("predictions/part-000000000000.csv", {})
    with (tmp_path / "out" / name).open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["note"] for row in rows] == ["'=1+1", "'@SUM(A1)", *notes[2:]]
    client.download(model, tmp_path / "model")
    for column, values in load(tmp_path / "model").report(path).items():
        assert np.array_equal(np.array([row[column] for row in rows], values.dtype), values)

    as_parquet = train(client, {"predict": job["spec"]["predict"] | {"format": "parquet"}})["id"]
    paceline("predictions", as_parquet, "--out", tmp_path / "a.csv", environment=service.environment)
    client.download_predictions(job["id"], tmp_path / "b.csv")
    for each in ("a.csv", "b.csv"):
        assert (tmp_path / each).read_bytes() == codecs.BOM_UTF8 + (tmp_path / "out" / name).read_bytes()
    first = client.predictions(as_parquet, 2)
    assert (first["columns"], first["row_count"]) == (list(rows[0]), 6)
    assert first["rows"] == [[note, *list(row.values())[1:]] for note, row in zip(notes[:2], rows, strict=False)]

    titled = "Customers of March\n\nX;Zip_Code\n0,5;007\n"
    for text, keep, words in [
        ("id,x\n1,2\n", [], "predict.data: .* lacks 1 of the model's 2 columns: zip code"),
        (titled, ["zipcode"], 'predict.keep: .* has no column "zipcode"; did you mean "Zip_Code"'),
    ]:
        path.write_text(text)
        with pytest.raises(ApiError, match=words):
            client.submit({"predict": {"job": model, "data": path, "keep": keep}})
    assert client.predictions(train(client, {"predict": {"job": model, "data": path}})["id"])["row_count"] == 1


def test_paceline_run_predicts_for_arrays_and_a_wrong_spec_or_table_is_named(service, client, tmp_path):
    model = train(client, digits(epochs=1))["id"]
    (tmp_path / "job.yaml").write_text(f"predict: {{job: {model}, data: 'builtin:digits'}}")
    paceline("run", "job.yaml", "--out", "out", cwd=tmp_path, environment=service.environment)
    client.download(model, tmp_path / "model")
    assert_same(pl.read_parquet(tmp_path / "out/predictions"), load(tmp_path / "model").report("builtin:digits"))

    with pytest.raises(ApiError, match=r"predict\.data: .* holds a table, but training was on images"):
        client.submit({"predict": {"job": model, "data": customers(5, 0)}})
    script = train(client, python("(out / 'a').write_text('a')"))["id"]
    for wrong, words in {script: ".* has no model of transformers", "job-000000000000": "no job"}.items():
        with pytest.raises(ApiError, match=f"predict.job: {words}"):
            client.submit({"predict": {"job": wrong, "data": "builtin:digits"}})


def test_a_model_with_own_code_runs_for_its_owner_and_for_a_member_only_on_trust(service, client, tmp_path):
    (code := tmp_path / "mine.py").write_text("import torch\nnet = lambda shape, outputs: torch.nn.Linear(13, outputs)")
    client.create_project("models")
    trainer = {"kind": "supervised", "network": {"factory": "mine:net"}}
    model = train(client, WINE | {"trainer": trainer, "code": code, "project": "models"})["id"]
    wanted = {"job": model, "data": "builtin:wine"}
    own, _ = predictions(client, train(client, {"predict": wanted})["id"], tmp_path / "own")
    with Client(service.url, client.create_user("predictor")["token"]) as colleague:
        client.add_member("models", "predictor")
        with pytest.raises(ApiError, match=r"predict\.trust_code: must be true"):
            colleague.submit({"predict": wanted})
        job = train(colleague, {"predict": wanted | {"trust_code": True}})
        assert predictions(colleague, job["id"], tmp_path / "theirs")[0].equals(own)
    assert len(own) == 178
