"""A named model is made again by a colleague, from nothing but its alias."""

import csv
import hashlib
import json

import pytest

from paceline import Client
from tests.e2e.commands import folder_of
from tests.harness.results import result_of, train
from tests.harness.services import paceline

NETWORK = """
    from torch import nn

    def build(shape, outputs):
        return nn.Sequential(nn.Linear(shape[0], {width}), nn.Dropout(0.3), nn.Linear({width}, outputs))
"""


def rows(step):
    return "x,y,label\n" + "".join(f"{n % 7},{n * step % 11},{'ab'[n % 7 > 3]}\n" for n in range(80))


@pytest.mark.slow
def test_from_an_alias_alone_a_member_gets_the_exact_code_and_data_and_makes_the_same_bits(service, tmp_path):
    tokens = [service.client.create_user(name)["token"] for name in ("author", "colleague")]
    with Client(service.url, tokens[0]) as author, Client(service.url, tokens[1]) as colleague:
        author.add_member(author.create_project("lineage")["name"], "colleague")
        hers = folder_of({"net.py": NETWORK.format(width=8), "rows.csv": rows(3)}, tmp_path)
        originals = {"code": (hers / "net.py").read_bytes(), "data.train": (hers / "rows.csv").read_bytes()}
        spec = {"trainer": {"kind": "supervised", "network": "net:build"}, "epochs": 2, "project": "lineage"}
        job_id = train(
            author, spec | {"code": hers / "net.py", "data": {"train": hers / "rows.csv", "target": "label"}}
        )["id"]
        author.add_version("churn", job_id)
        author.set_alias("churn", "production", 1)
        expected = result_of(author, job_id)
        # Her work goes on: the names of the code and the data come to mean others, and the job is trained further.
        newer = folder_of({"net.py": NETWORK.format(width=9), "rows.csv": rows(5)}, tmp_path)
        for name in ("net.py", "rows.csv"):
            author.upload(newer / name, project="lineage")
        assert author.wait(author.resume(job_id, epochs=3)["id"], 120)["state"] == "succeeded"

        model, local = "model:churn@production", {}
        for parent in colleague.lineage(model)["parents"]:
            colleague.download(parent["id"], folder := tmp_path / parent["field"])
            (local[parent["field"]],) = folder.iterdir()
        assert {field: path.read_bytes() for field, path in local.items()} == originals
        again = colleague.submit(colleague.given_spec(model), overrides=local)["id"]
        assert colleague.wait(again, 120)["owner"] == "colleague"
        assert result_of(colleague, again) == expected

        colleague.download(model, tmp_path / "model")
    weights = (tmp_path / "model/model.safetensors").read_bytes()
    assert hashlib.sha256(weights).hexdigest() == expected["best"][1]
    lineage = json.loads((tmp_path / "model/manifest.json").read_text())["lineage"]
    hashes = {field: hashlib.sha256(content).hexdigest() for field, content in originals.items()}
    assert (lineage["job"], {each["field"]: each["sha256"] for each in lineage["parents"]}) == (job_id, hashes)

    environment = service.environment | {"PACELINE_URL": service.url, "PACELINE_TOKEN": tokens[1]}
    paceline(
        "predict", model, local["data.train"], "--out", tmp_path / "p.csv", "--trust-code", environment=environment
    )
    assert len(list(csv.DictReader((tmp_path / "p.csv").read_text().splitlines()))) == 80
