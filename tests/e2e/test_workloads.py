"""A workload from another package goes through the queue, the worker and the API like training."""

import io
import json
import os
import shutil
import signal
import tarfile
import tomllib

import pytest

from tests.e2e.specs import WINE, await_checkpoint
from tests.harness.compose import ROOT
from tests.harness.processes import until
from tests.harness.results import succeed
from tests.harness.services import Embedded, ranks_of

TEXTS = {"a.txt": b"the cat", "b.txt": b"the dog barks", "c.txt": b"the end"}

# Its third file waits for a marker, so that the test can kill the rank between two checkpoints.
GATE = """
import pathlib, time
_list_files = list_files
def list_files(folder):
    while folder.name == "3" and not pathlib.Path(__file__).with_name("open").exists():
        time.sleep(0.02)
    return _list_files(folder)
"""


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    folder = shutil.copytree(ROOT / "examples/workload-plugin", tmp_path_factory.mktemp("plugin") / "site")
    ((group, entries),) = tomllib.loads((folder / "pyproject.toml").read_text())["project"]["entry-points"].items()
    (info := folder / "paceline_word_count-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: paceline-word-count\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, entries.items())]))
    with (folder / "word_count.py").open("a") as source:
        source.write(GATE)
    return folder


@pytest.fixture(scope="module")
def extended(plugin):
    with Embedded(plugin.parent, "--devices", 1, "--accelerator", "cpu", PYTHONPATH=plugin) as service:
        files = [("file", each) for each in TEXTS.items()]
        service.http.post("/v1/datasets", data={"name": "texts"}, files=files).raise_for_status()
        yield service


def test_a_workload_from_another_package_is_killed_resumes_and_delivers_its_files(extended, plugin):
    client, http = extended.client, extended.http
    job_id = client.submit({"count_words": "texts"})["id"]
    await_checkpoint(client, job_id, 2)
    assert http.delete("/v1/datasets/texts").status_code == 409
    (rank,) = ranks_of(extended.process)
    os.kill(rank.pid, signal.SIGKILL)
    until(lambda: client.job(job_id)["attempt"] == 2)
    (plugin / "open").touch()

    job = succeed(client, job_id)

    assert (job["kind"], job["metrics"], job["best_metrics"]) == ("word_count", {"words": 7}, {"words": 7})
    assert [each["id"] for each in client.jobs(kind="word_count")] == [job_id]
    assert client.attempts(job_id)[-1]["first_step"] == 2
    rows = [(each["step"], each["epoch"], each["values"]["words"]) for each in client.metrics(job_id)]
    assert rows == [(1, None, 2), (2, None, 5), (3, None, 7)]
    stream = http.get(f"/v1/jobs/{job_id}/stream", params={"types": "metrics", "after_step": 2}).text
    assert stream.count("event: metrics") == 1
    latest = f"/v1/jobs/{job_id}/checkpoints/latest"
    counts = {"the": 3, "cat": 1, "dog": 1, "barks": 1, "end": 1}
    assert http.get(f"{latest}/files/counts/state.json").json()["words"] == counts
    with tarfile.open(fileobj=io.BytesIO(http.get(f"{latest}/archive").content)) as archive:
        assert json.load(archive.extractfile("counts/state.json"))["words"] == counts
    assert http.post(f"/v1/jobs/{job_id}/resume").status_code == 409
    refusal = http.post("/v1/jobs", json=WINE | {"warm_start": job_id}).json()["detail"]
    assert "has no model.safetensors" in refusal


@pytest.mark.parametrize(
    ("spec", "refusal"),
    [
        ({"count_words": "texts", "epochs": 3}, "epochs: unknown key"),
        ({"count_words": "text"}, 'count_words: no dataset "text"; did you mean "texts"?'),
        ({"count_words": "texts", **WINE}, "a job has only one of count_words and trainer"),
    ],
)
def test_its_spec_is_checked_at_submit(extended, spec, refusal):
    assert refusal in extended.http.post("/v1/jobs", json=spec).json()["detail"]
