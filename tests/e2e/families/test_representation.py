"""Contrastive and multi-view jobs through the service, and their encoders through the command line."""

import csv
import io

import pytest
from PIL import Image

from paceline.client import ApiError
from tests.harness.results import train
from tests.harness.services import paceline
from tests.trainers.families.test_encoders import table


def test_a_classifier_starts_from_what_moco_learnt_on_two_ranks(client):
    spec = {
        "trainer": {"kind": "contrastive", "method": "moco", "network": {"hidden": [64]}},
        "data": "builtin:digits",
        "epochs": 3,
        "resources": {"devices": 2},
    }
    frozen = {"lr": 0.03, "groups": [{"match": "body", "frozen": True}]}
    later = {"trainer": {"kind": "supervised"}, "data": "builtin:digits", "warm_start": train(client, spec)["id"]}
    assert train(client, later | {"optimizer": frozen})["metrics"]["val/accuracy"] > 0.85


@pytest.mark.thorough
def test_two_groups_of_columns_give_pictures_and_embeddings(service, tmp_path):
    client, options = service.client, {"environment": service.environment, "cwd": tmp_path}
    spec = {"trainer": {"kind": "multiview", "width": 4}, "data": {"train": (path := table(tmp_path))}, "epochs": 2}
    with pytest.raises(ApiError, match=r"data\.views.*a_1") as caught:
        client.submit(spec | {"data": {"train": path, "views": ["a_*", "c_*"]}})
    assert caught.value.status == 422

    job = train(client, spec | {"data": {"train": path, "views": ["a_*", "b_*"]}})
    for name in ("views", "embeddings"):
        picture = service.http.get(f"/v1/jobs/{job['id']}/artifacts/{name}.png")
        assert Image.open(io.BytesIO(picture.content)).format == "PNG"

    client.download(job["id"], tmp_path / "model")
    (tmp_path / "new.csv").write_text("a_3,a_2,a_1\n1,2,3\n4,5,6\n")
    paceline("predict", "model", "new.csv", "--out", "embeddings.csv", **options)
    assert [len(row) for row in csv.reader((tmp_path / "embeddings.csv").read_text().splitlines())] == [4, 4, 4]
