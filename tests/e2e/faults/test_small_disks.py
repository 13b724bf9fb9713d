"""Data that is larger than a worker's disk, on real disks of 40 MB."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.e2e.commands import await_line, log, run
from tests.e2e.specs import story
from tests.harness.mounts import after
from tests.harness.processes import until
from tests.harness.results import succeed, train
from tests.harness.services import Embedded, joined, paceline, token_worker

pytestmark = pytest.mark.slow

FILES = [f"part-{number}.parquet" for number in range(5)]
TABULAR = {"trainer": "supervised", "epochs": 0.005, "batch_size": 64, "compile": False}


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """55 MB of Parquet."""
    folder, random = tmp_path_factory.mktemp("lake"), np.random.default_rng(0)
    for name in FILES:
        values = random.normal(size=(20, 68_000))
        table = pa.table({f"x{at}": column for at, column in enumerate(values)} | {"label": values[0] > 0})
        pq.write_table(table, folder / name, row_group_size=2000, use_dictionary=False)
    return folder


@pytest.fixture(scope="module")
def small(tmp_path_factory, lake):
    """Its worker has 40 MB. The service's own objects lie elsewhere."""
    folder = tmp_path_factory.mktemp("small")
    (home := folder / "home").mkdir(mode=0o700)
    (disk := folder / "disk").mkdir()
    binds = (
        f"mkdir -p {disk}/{each} {home}/{each} && mount --bind {disk}/{each} {home}/{each}"
        for each in ("cache", "scratch")
    )
    settings = {"PACELINE_DATA_ROOTS": lake, "PACELINE_ALLOW_USER_CODE": True}
    service = Embedded(folder, "--devices", 2, "--accelerator", "cpu", **settings)
    service.process.command = [
        *after(" && ".join([f"mount -t tmpfs -o size=40000000 tmpfs {disk}", *binds])),
        *service.process.command,
    ]
    with service:
        until(service.client.workers)
        service.client.register(str(lake), "lake")
        service.client.upload(lake, "uploaded")
        yield service


def listing(dataset):
    return {"command": "ls $PACELINE_INPUT_D", "inputs": {"d": dataset}}


@pytest.mark.thorough
def test_a_script_lists_55_mb_that_lie_in_place_on_a_worker_with_40_mb(small):
    assert small.client.check(listing("lake"))["warnings"] == []
    job = train(small.client, listing("lake"))
    assert (job["attempt"], log(small.client, job["id"])) == (1, FILES)


def test_a_job_that_fits_on_no_disk_says_so_at_once_and_runs_when_a_larger_worker_has_joined(small, tmp_path):
    client, needs = small.client, "MB for a copy of inputs.d), and its workers have room for"
    (tmp_path / "job.yaml").write_text("{command: ls, inputs: {d: uploaded}}")
    checked = paceline("check", tmp_path / "job.yaml", environment=small.environment, check=False)
    assert (checked.returncode, needs in checked.stdout) == (1, True), checked.stdout
    job = client.submit(listing("uploaded"))
    assert (job["state"], job["attempt"], job["error"]["kind"]) == ("failed", 0, "data")
    assert job["error"]["message"].startswith("it needs 55")
    assert "Register the data in a folder" in job["error"]["message"]

    large = token_worker(small.url, client.create_worker_token("large")["token"], tmp_path, "large")
    try:
        joined(client, large, "large")
        job = succeed(client, client.resume(job["id"])["id"])
        assert (job["attempt"], job["workers"], log(client, job["id"])) == (1, ["large"], FILES)
    finally:
        large.stop()


def test_a_job_waits_for_room_that_another_holds_and_then_has_the_cache_give_it_up(small, tmp_path):
    client = small.client
    for name in "ab":
        (tmp_path / name).write_bytes(name.encode() * 25_000_000)
    holder = client.submit({"command": "echo holding; sleep 100", "inputs": {"d": tmp_path / "a"}})["id"]
    await_line(client, holder, "holding")
    waiter = client.submit(listing(tmp_path / "b"))["id"]
    until(lambda: "Waiting for other jobs to free the disk" in story(client, waiter))
    client.cancel(holder)
    assert (succeed(client, waiter)["attempt"], log(client, waiter)) == (1, ["b"])


def test_a_table_that_fills_the_disk_as_it_is_decoded_fails_once_and_names_the_remedy(small):
    job = run(small.client, TABULAR | {"data": "lake"})
    assert (job["attempt"], job["error"]["kind"]) == (1, "data"), job["error"]
    assert "Set `data.stream: true`" in job["error"]["message"]
    assert job["decided"]["data.stream"] == {"value": False, "reason": "the dataset has no more than 2 GB"}


@pytest.mark.thorough
def test_a_table_streams_to_the_same_bits_in_place_uploaded_and_on_a_worker_with_another_folder(small, lake, tmp_path):
    def weights(dataset, **more):
        job = train(client, TABULAR | {"data": {"train": dataset, "stream": True}} | more)
        stories.append(story(client, job["id"]))
        return client.checkpoints(job["id"])[-1]["files"]["model.safetensors"]["sha256"]

    client, stories = small.client, []
    other = after(f"mount -t tmpfs tmpfs {lake} && echo other > {lake}/{FILES[0]}")
    far = token_worker(
        small.url, client.create_worker_token("far")["token"], tmp_path, "far", "--label", "site=far", prefix=other
    )
    try:
        expected = weights("lake")
        assert weights("uploaded") == expected
        joined(client, far, "far")
        there = {"resources": {"require": {"site": "far"}}}
        assert weights("lake", **there) == expected
        assert 'it streams version 1 of "lake"' in stories[-1]
        assert 'which the worker "far" cannot read in place' in stories[-1]
        job = train(client, {"command": "cat $PACELINE_INPUT_D/* | wc -c", "inputs": {"d": "lake"}} | there)
        assert log(client, job["id"]) == [str(sum(path.stat().st_size for path in lake.iterdir()))]
    finally:
        far.stop()
