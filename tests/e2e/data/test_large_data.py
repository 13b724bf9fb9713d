"""The guide to large data, as its reader follows it."""

import json
import shutil
import subprocess
import sys

import pytest
from pyarrow import parquet

from tests.e2e.specs import story
from tests.harness.compose import ROOT
from tests.harness.results import train
from tests.harness.services import paceline


@pytest.mark.thorough
def test_the_example_streams_its_shards_and_a_streamed_prediction_equals_a_whole_one(service, tmp_path):
    folder, client = shutil.copytree(ROOT / "examples" / "large-data", tmp_path / "example"), service.client
    subprocess.run([sys.executable, folder / "make_data.py", "2400"], check=True)
    options = {"environment": service.environment, "cwd": folder}
    paceline("check", "job.yaml", **options)
    job = json.loads(paceline("run", "job.yaml", "--out", "shapes", "--json", **options).stdout)
    assert "Streaming 2,400 rows" in story(client, job["id"])
    assert job["metrics"]["val/accuracy"] > 0.9

    registered, tables = client.register(str(folder / "shards"), "registered-shapes")["id"], []
    for stream in (True, False):
        wanted = {"job": job["id"], "data": registered, "keep": ["id", "label"], "stream": stream}
        done = train(client, {"predict": wanted, "resources": {"devices": 1 + stream}})
        client.download(done["id"], tmp_path / str(stream), "latest")
        tables.append(parquet.read_table(tmp_path / str(stream) / "predictions").to_pydict())
    streamed, whole = tables
    assert streamed == whole
    assert streamed["id"] == list(range(2400))
    assert sum(map(str.__eq__, streamed["prediction"], streamed["label"])) > 0.9 * 2400
