"""onnxruntime, given raw rows, predicts what we do."""

import json
from datetime import UTC

import numpy as np
import onnxruntime
import pytest
import sklearn.datasets

from paceline_trainers import export, load
from tests.trainers.data.test_tables import CLEAN, ROWS
from tests.trainers.jobs import train, written


def exported(spec, folder):
    model = load(train(None, {"epochs": 2} | spec, folder).latest)
    export(model, folder / "model.onnx")
    return model, onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])


def assert_agrees(session, rows, expected):
    for count in (1, 7, len(rows)):
        (outputs,) = session.run(None, {"input": rows[:count]})
        np.testing.assert_allclose(outputs, expected[:count], atol=1e-4, rtol=0)


def probabilities(report):
    return np.column_stack([values for name, values in report.items() if name.startswith("probability_")])


@pytest.mark.slow
@pytest.mark.parametrize(
    "network", [{"name": "cnn", "dropout": 0.5}, {"name": "resnet", "channels": [8, 16], "blocks": 1}]
)
def test_images_go_in_as_bytes(network, tmp_path):
    model, session = exported(
        {"trainer": {"kind": "supervised", "network": network}, "data": "builtin:digits"}, tmp_path
    )
    assert_agrees(
        session, sklearn.datasets.load_digits().images.astype(np.uint8), probabilities(model.report("builtin:digits"))
    )


def test_regression_comes_out_in_the_users_units(tmp_path):
    model, session = exported({"data": "builtin:diabetes"}, tmp_path)
    rows = sklearn.datasets.load_diabetes().data.astype(np.float32)
    assert_agrees(session, rows, model.predict(rows)[:, None])


def test_a_table_goes_in_as_its_metadata_says(tmp_path):
    table = written({"t.csv": CLEAN}, tmp_path)
    model, session = exported({"data": table}, tmp_path)
    metadata = session.get_modelmeta().custom_metadata_map
    _, _, town, _, member = (column["categories"] for column in json.loads(metadata["columns"]))
    rows = [
        [size, price or np.nan, town.index(name), sold.replace(tzinfo=UTC).timestamp(), member.index(str(yes).lower())]
        for size, price, name, sold, yes, _ in ROWS
    ]
    assert json.loads(metadata["classes"]) == ["größer", "kleiner"]
    np.testing.assert_array_equal(model.inputs(table), rows)
    assert_agrees(session, np.array(rows), probabilities(model.report(table)))
