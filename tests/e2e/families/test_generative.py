"""Generative jobs through the service, and their checkpoints through the command line."""

import csv
import io

import numpy as np
import pytest
from PIL import Image

from paceline.client import ApiError
from tests.harness.results import train
from tests.harness.services import paceline
from tests.trainers.families.test_sampling import shop
from tests.trainers.jobs import written


def test_a_conditional_gan_on_two_ranks_samples_a_table(service, tmp_path):
    client, options = service.client, {"environment": service.environment, "cwd": tmp_path}
    spec = {
        "trainer": {"kind": "gan", "conditional": True, "network": {"hidden": [16]}},
        "data": written({"shop.csv": shop()}, tmp_path),
        "epochs": 3,
        "batch_size": 32,
        "resources": {"devices": 2},
    }
    client.download(train(client, spec)["id"], tmp_path / "model")
    paceline("sample", "model", "-n", 30, "--class", "house", "--seed", 4, "--out", "new.csv", **options)
    header, *rows = csv.reader((tmp_path / "new.csv").read_text().splitlines())
    assert (",".join(header), [row[1] for row in rows]) == (shop().split()[0], ["house"] * 30)


@pytest.mark.thorough
def test_a_vae_gives_pictures_for_each_epoch_and_codes(service, tmp_path):
    client, options = service.client, {"environment": service.environment, "cwd": tmp_path}
    job = train(client, {"trainer": {"kind": "vae", "latent": 3}, "data": "builtin:digits", "epochs": 2})
    for name in ("samples", "samples-epoch-001", "reconstructions", "reconstructions-epoch-002"):
        picture = service.http.get(f"/v1/jobs/{job['id']}/artifacts/{name}.png")
        assert Image.open(io.BytesIO(picture.content)).format == "PNG"

    client.download(job["id"], tmp_path / "model")
    paceline("predict", "model", "builtin:digits", "--out", "codes.npy", **options)
    assert np.load(tmp_path / "codes.npy").shape == (1797, 3)


def test_a_conditional_model_with_no_target_is_refused_at_submit(client, tmp_path):
    data = written({"plain.csv": shop().replace("label", "kind")}, tmp_path)
    with pytest.raises(ApiError, match=r"data\.target") as caught:
        client.submit({"trainer": {"kind": "vae", "conditional": True}, "data": data})
    assert caught.value.status == 422
