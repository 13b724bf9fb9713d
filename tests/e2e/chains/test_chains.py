"""Jobs that feed each other, on real workers."""

import json

import pytest

from tests.e2e.commands import folder_of, log, output_of
from tests.harness.results import result_of, succeed, train
from tests.harness.services import joined, paceline, token_worker

PREPARE = """
import json, random
random.seed(0)
for name, count in ("train", 300), ("test", 40):
    rows = [{"x": (x := random.gauss(0, 1)), "label": "up" if x > 0 else "down"} for _ in range(count)]
    open(f"{name}.jsonl", "w").write("".join(json.dumps(row) + "\\n" for row in rows))
"""
CHAIN = """
jobs:
  prepare: {command: python prepare.py, code: .}
  train:
    trainer: supervised
    data: {train: {job: prepare, path: train.jsonl}, target: label, stream: true}
  score:
    predict: {job: train, data: {job: prepare, path: test.jsonl}, format: csv}
  count:
    command: cat predictions/*.csv | wc -l > lines.txt
    inputs: {rows: {job: score, path: predictions, at: predictions}}
"""


def test_run_follows_a_file_of_jobs_and_downloads_the_last_and_the_model_is_that_of_the_same_data_uploaded(
    service, tmp_path
):
    folder, client = folder_of({"prepare.py": PREPARE, "chain.yaml": CHAIN}, tmp_path), service.client
    words = ("run", "chain.yaml", "--set", "jobs.train.epochs=2", "--out", tmp_path / "last", "--json")
    jobs = json.loads(paceline(*words, environment=service.environment, cwd=folder).stdout)["jobs"]
    assert {name: each["attempt"] for name, each in jobs.items()} == {"prepare": 1, "train": 1, "score": 1, "count": 1}
    assert int((tmp_path / "last/workdir/lines.txt").read_text()) == 1 + 40

    (rows := tmp_path / "train.jsonl").write_bytes(output_of(client, jobs["prepare"]["id"])["workdir/train.jsonl"])
    alone = train(
        client, {"trainer": "supervised", "data": {"train": rows, "target": "label", "stream": True}, "epochs": 2}
    )
    assert result_of(client, jobs["train"]["id"]) == result_of(client, alone["id"])


@pytest.mark.slow
def test_a_worker_with_only_a_token_gets_small_files_from_their_pack_and_a_large_one(service, tmp_path):
    client = service.client
    token = client.create_worker_token("chains")["token"]
    worker = token_worker(service.url, token, tmp_path, "far", "--label", "site=far", PACELINE_ALLOW_USER_CODE=True)
    making = (
        "cd $PACELINE_OUTPUT; mkdir in; for n in $(seq 200); do echo $n > in/$n; done; head -c 20M /dev/urandom > big"
    )
    hashing = "find . -type f | sort | xargs sha256sum | sha256sum"
    first = {"command": f"{making}; {hashing}"}
    second = {
        "command": f"cd $PACELINE_INPUT_X; {hashing}",
        "inputs": {"x": "first"},
        "resources": {"require": {"site": "far"}},
    }
    try:
        jobs = client.submit({"jobs": {"first": first, "second": second}})["jobs"]
        joined(client, worker, "far")
        assert succeed(client, jobs["second"]["id"])["workers"] == ["far"]
        assert log(client, jobs["second"]["id"]) == log(client, jobs["first"]["id"]) != []
    finally:
        worker.stop()
        client.revoke_worker_token("chains")
