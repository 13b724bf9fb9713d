"""A job that streams through a cache a tenth of its data's size has the same bits after kills, on any devices."""

import os
import signal
from functools import partial
from pathlib import Path

import pytest

from paceline.formats.checkpoint import read_manifest
from tests.harness.compose import s3_store
from tests.harness.processes import until
from tests.harness.results import result_of, succeed
from tests.harness.scripts import Script
from tests.harness.services import HOOKS, Embedded
from tests.trainers.streaming.shards import SMALL, columns, sharded, size_of, streamed, trained_rows

ROWS, FILES = 13_000, 130
SPEC = SMALL | {"batch_size": 300, "chunk_size": 100, "epochs": 1.5, "checkpoint": {"every_steps": 4}}


@pytest.mark.thorough
def test_from_s3_and_from_a_folder_it_has_the_same_bits_on_one_to_three_ranks_and_after_kills(compose, tmp_path):
    folder, keys = sharded(tmp_path, columns(ROWS), FILES), compose.new_storage()
    spec = SPEC | {"resources": {"max_threads": 1}}
    alone = streamed(folder, tmp_path, spec, data={"validation_fraction": 0})
    assert sorted(trained_rows(alone)[:ROWS]) == list(range(ROWS))
    expected = read_manifest(alone.latest).files["model.safetensors"].sha256

    store = s3_store(keys)
    url = keys.pop("PACELINE_STORAGE_URL")
    for file in Path(folder).iterdir():
        store.put(file.name, file)
    settings = keys | {"PACELINE_DATA_ROOTS": f"{url},{folder}", "PACELINE_STREAM_CACHE_BYTES": size_of(folder) // 10}
    with Embedded(tmp_path, "--devices", 3, "--accelerator", "cpu", PYTHONPATH=HOOKS, **settings) as service:
        client = service.client
        for place, devices, kill_at in [(url, 3, 18), (folder, 2, 50)]:
            data = {"train": client.register(place, f"on-{devices}")["id"], "stream": True, "validation_fraction": 0}
            script = Script(tmp_path, action="hold", at=kill_at)
            resources = spec["resources"] | {"devices": devices}
            job = client.submit(spec | {"name": script.name, "data": data, "resources": resources})["id"]
            held = script.await_hold()
            until(partial(client.checkpoints, job))
            os.kill(held, signal.SIGKILL)
            succeed(client, job)
            assert 0 < client.attempts(job)[-1]["first_step"] < kill_at
            assert result_of(client, job)["final"] == (66, expected)
