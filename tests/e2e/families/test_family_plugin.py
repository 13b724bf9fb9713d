"""A family from another package, examples/custom-family, which is known only by its entry point."""

import os
import subprocess
import sys
import tomllib

import numpy as np
import pytest

from paceline.client import ApiError
from paceline.formats.checkpoint import CheckpointError
from paceline_trainers import load
from tests.harness.compose import ROOT
from tests.harness.processes import clean_environment
from tests.harness.results import train
from tests.harness.services import Embedded, paceline

EXAMPLE = ROOT / "examples" / "custom-family"


@pytest.fixture
def python_path(tmp_path):
    """The example as an installer would leave it."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    (metadata := tmp_path / "site" / "paceline_autoencoder-1.0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: 1.0\n")
    ((group, entries),) = project["entry-points"].items()
    lines = [f"{name} = {value}" for name, value in entries.items()]
    (metadata / "entry_points.txt").write_text("\n".join([f"[{group}]", *lines]))
    return os.pathsep.join([str(metadata.parent), str(EXAMPLE)])


@pytest.mark.thorough
def test_it_is_listed_validated_resolved_and_trained_and_its_checkpoint_predicts(python_path, tmp_path):
    with Embedded(tmp_path, "--devices", 2, "--accelerator", "cpu", PYTHONPATH=python_path) as service:
        listed = {each["kind"]: each for each in service.http.get("/v1/trainers").json()["items"]}
        assert set(listed["autoencoder"]["schema"]["properties"]) == {"kind", "latent"}
        spec = {"trainer": "autoencoder", "data": "builtin:digits", "epochs": 5, "optimizer": {"lr": 0.02}}
        with pytest.raises(ApiError, match=r'trainer\.latnt: unknown key; did you mean "latent"'):
            service.client.submit(spec | {"trainer": {"kind": "autoencoder", "latnt": 3}})

        job = train(service.client, spec | {"resources": {"devices": 2}})
        assert job["spec"]["trainer"] == {"kind": "autoencoder", "latent": 16}
        assert job["metrics"]["val/loss"] < 0.5  # the inputs are standardised, so giving their mean scores about 1
        service.client.download(job["id"], tmp_path / "model")

    paceline("predict", "model", "builtin:digits", "--out", "codes.npy", environment=service.environment, cwd=tmp_path)
    assert np.load(tmp_path / "codes.npy").shape == (1797, 16)
    with pytest.raises(CheckpointError, match='no trainer kind "autoencoder"'):
        load(tmp_path / "model")  # this process does not have the package


def test_its_spec_can_be_imported_first_and_validated_without_torch(python_path):
    code = (
        "import sys, autoencoder_spec; from paceline.spec import JobSpec;"
        "assert type(JobSpec(trainer='autoencoder', data='rows').trainer) is autoencoder_spec.AutoencoderSpec;"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], env=clean_environment(PYTHONPATH=python_path), check=True)
