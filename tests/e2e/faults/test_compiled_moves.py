"""A compiled job takes its step along to workers that have never seen it."""

from contextlib import ExitStack

import pytest

from tests.e2e.commands import folder_of, paused
from tests.e2e.specs import story
from tests.harness.compose import program
from tests.harness.processes import until
from tests.harness.services import Embedded, token_worker

NETWORK = """
    from torch import nn
    def build(shape, outputs):
        return nn.Sequential(nn.Linear(shape[0], 8), nn.Dropout(0.2), nn.Linear(8, outputs))
"""
SANDBOXED = {"PACELINE_ALLOW_USER_CODE": "sandboxed"}


def curve(client, job_id, epochs=1):
    """Run it until it has so many epochs."""
    until(lambda: len(client.metrics(job_id)) >= epochs or client.job(job_id)["error"], 300)
    assert not client.job(job_id)["error"], story(client, job_id)
    paused(client, job_id)
    return [each["values"] for each in client.metrics(job_id)]


@pytest.mark.thorough
def test_two_sandboxes_with_only_a_token_and_no_compiler_go_on_with_the_same_bits(tmp_path):
    program("bwrap")
    spec = {"trainer": {"kind": "supervised", "network": "small:build"}, "data": {"train": "builtin:wine"}}
    spec |= {"code": folder_of({"small.py": NETWORK}, tmp_path), "compile": True, "resources": {"devices": 2}}
    spec |= {"epochs": 100_000, "early_stopping": False, "batch_size": 4, "chunk_size": 2, "optimizer": {"lr": 0.01}}
    with ExitStack() as stack:
        service = stack.enter_context(Embedded(tmp_path, "--devices", 2, "--accelerator", "cpu", **SANDBOXED))
        client, (first,) = service.client, service.client.workers()
        before = curve(client, job_id := client.submit(spec)["id"])
        client.drain(first["name"])

        token = client.create_worker_token("lab")["token"]
        for name in ("one", "two"):
            stack.callback(token_worker(service.url, token, tmp_path, name, CXX="/opt/absent/c++").kill)
        moved = curve(client, client.resume(job_id)["id"], len(before) + 3)
        assert sorted(client.job(job_id)["workers"]) == ["one", "two"]
        assert "`objective` was loaded from the job's stored steps" in story(client, job_id)
        assert not [each for name in ("one", "two") for each in (tmp_path / name).rglob("*.pt2")]

        for name in ("one", "two"):
            client.drain(name)
        client.undrain(first["name"])
        assert curve(client, client.submit(spec)["id"], len(moved))[: len(moved)] == moved
