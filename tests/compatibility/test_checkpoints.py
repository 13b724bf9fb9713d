"""The checkpoints that a release wrote load, give its results, and train on."""

import json
import shutil

import numpy as np
import pytest

from tests.compatibility.differences import differences
from tests.compatibility.models import SPECS, second_epoch, uses

# Another CPU adds in another order.
PREDICTED, TRAINED = 1e-4, 1e-3


@pytest.fixture(params=SPECS)
def model(request, stored, monkeypatch):
    monkeypatch.chdir(stored)
    models = json.loads((stored / "models.json").read_text())
    if request.param not in models:
        pytest.skip("a later release added this model")
    return models[request.param] | {"out": stored / "models" / request.param}


def test_every_stored_model_is_tested(stored):
    assert set(json.loads((stored / "models.json").read_text())) <= set(SPECS)


def test_it_predicts_samples_or_solves_as_it_did(model):
    released, current = model["uses"], uses(model["spec"], model["out"] / "latest")
    np.testing.assert_allclose(current.pop("pixels", 0), released.pop("pixels", 0), atol=1)
    assert not list(differences(released, current, PREDICTED))


@pytest.mark.slow
def test_its_training_resumes_and_reaches_the_metrics_that_the_release_reached(model, tmp_path):
    out = shutil.copytree(model["out"], tmp_path / "out", symlinks=True)
    assert not list(differences(model["second_epoch"], second_epoch(model["spec"], out), TRAINED))
