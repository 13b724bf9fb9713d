"""A job that streams from S3, while S3 throttles and while its objects change."""

import http.client
import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import obstore
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from paceline_worker.inputs.remote import METER_SECONDS
from paceline_worker.inputs.served import ServedFiles
from paceline_worker.inputs.serving import DataServer
from paceline_worker.workload import StreamedInput
from tests.e2e.specs import kinds
from tests.harness.compose import s3_store
from tests.harness.processes import until
from tests.harness.results import result_of, succeed, train
from tests.harness.services import Embedded, joined, paceline, token_worker

STALL_SECONDS = 8


class Throttle(ThreadingHTTPServer):
    """Stands before S3. Once it has passed on `allowed` more requests, it answers as Amazon does to too many."""

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Forwarder)
        self.upstream, self.allowed, self.refused_since, self.delay = upstream, float("inf"), None, 0
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()


class Forwarder(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.allowed -= 1
        if self.server.allowed < 0:
            self.server.refused_since = self.server.refused_since or time.monotonic()
            return self.send_error(503, "Slow Down")
        time.sleep(self.server.delay)
        upstream = http.client.HTTPConnection(self.server.upstream)
        upstream.request(self.command, self.path, headers=self.headers)
        answer = upstream.getresponse()
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer.read())
        return upstream.close()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def shard(seed):
    values = np.random.default_rng(seed).normal(size=(4, 10_000))
    table = pa.table({f"x{at}": column for at, column in enumerate(values)} | {"label": values[0] > 0})
    pq.write_table(table, file := io.BytesIO())
    return file.getvalue()


@pytest.fixture(scope="module")
def lake(compose, tmp_path_factory):
    """A service with its own objects on a disk, which reaches the data in S3 through `throttle`."""
    store = s3_store(keys := compose.new_storage())
    root, endpoint = keys.pop("PACELINE_STORAGE_URL"), keys.pop("AWS_ENDPOINT_URL")
    with Throttle(urlsplit(endpoint).netloc) as throttle:
        settings = keys | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{throttle.server_port}"}
        settings |= {"PACELINE_DATA_ROOTS": root, "PACELINE_STALL_SECONDS": STALL_SECONDS}
        with Embedded(tmp_path_factory.mktemp("lake"), "--devices", 2, "--accelerator", "cpu", **settings) as service:
            service.root, service.throttle, service.store = root, throttle, store
            yield service
        throttle.shutdown()


def streaming(lake, name):
    for number in range(4):
        obstore.put(lake.store, f"{name}/{number}.parquet", shard(number))
    data = {"train": lake.client.register(f"{lake.root}/{name}", name)["id"], "stream": True}
    return {"trainer": "supervised", "data": data, "epochs": 0.1, "chunk_size": 64, "resources": {"devices": 2}}


@pytest.mark.thorough
def test_a_job_waits_for_s3_for_longer_than_a_hang_takes_and_a_token_worker_then_finds_its_index(lake, tmp_path):
    client, throttle, spec = lake.client, lake.throttle, streaming(lake, "throttled")
    throttle.allowed, throttle.refused_since = 3, None
    job_id = client.submit(spec)["id"]
    until(lambda: "storage_outage" in kinds(client, job_id))
    until(lambda: time.monotonic() > throttle.refused_since + STALL_SECONDS + 6)  # past the ranks' usual timeout too
    throttle.allowed = float("inf")
    assert succeed(client, job_id)["attempt"] == 1

    def indexes():
        found = (lake.home / "objects" / "datasets" / spec["data"]["train"]).glob("indexes/*/*/index")
        return {path: path.stat().st_mtime_ns for path in found}

    assert (stored := indexes())
    far = token_worker(lake.url, client.create_worker_token("far")["token"], tmp_path, "far", "--label", "site=far")
    try:
        joined(client, far, "far")
        there = train(client, spec | {"resources": {"require": {"site": "far"}}})
    finally:
        far.stop()
    assert (there["workers"], result_of(client, there["id"]), indexes()) == (["far"], result_of(client, job_id), stored)


def test_a_job_shows_how_far_its_download_is(lake):
    client, throttle, spec = lake.client, lake.throttle, streaming(lake, "copied")
    throttle.allowed, throttle.delay = 2, 2 * METER_SECONDS
    job_id = client.submit(spec | {"data": spec["data"]["train"]})["id"]
    work = until(lambda: client.job(job_id)["progress"]["preparing"])
    assert 0 < work["done_bytes"] < work["total_bytes"] == sum(len(shard(number)) for number in range(4))
    assert "downloading data.train: " in paceline("status", job_id, environment=lake.environment).stdout
    throttle.allowed, throttle.delay = float("inf"), 0
    assert succeed(client, job_id)["progress"]["preparing"] is None


def test_a_worker_learns_that_anothers_ranks_wait_for_data_and_that_they_no_longer_do(tmp_path):
    told, free = {}, threading.Event()
    plane, outbox = (
        SimpleNamespace(rendezvous=lambda _: told),
        SimpleNamespace(record=lambda each: told.update(each.rendezvous)),
    )
    stuck, other = (
        DataServer(plane, None, SimpleNamespace(nodes=2, node=node), outbox, tmp_path / str(node)) for node in (0, 1)
    )
    for server in (stuck, other):
        server.serve(SimpleNamespace(field="data", stored_index=lambda _: free.wait() and b"index"))
    (tmp_path / "listing").touch()
    streamed = StreamedInput(
        field="data",
        listing=tmp_path / "listing",
        socket=stuck.path,
        folder=None,
        zip=None,
        cache=tmp_path,
        cache_bytes=0,
    )
    with closing(stuck), closing(other), ThreadPoolExecutor() as pool:
        assert (stuck.is_awaited(0), other.was_awaited_elsewhere()) == (False, False)
        answer = pool.submit(ServedFiles(streamed).stored_index, "key")
        until(lambda: stuck.is_awaited(0))
        seen = [other.was_awaited_elsewhere(), stuck.was_awaited_elsewhere()]
        free.set()
        assert (seen, answer.result()) == ([True, False], b"index")
        assert (stuck.is_awaited(0), other.was_awaited_elsewhere()) == (False, False)


@pytest.mark.parametrize("fault", ["has changed", "is gone"])
def test_a_job_fails_at_once_and_names_an_object_that_is_not_as_it_was_registered(lake, fault):
    name = fault.split()[1]
    spec, key = streaming(lake, name), f"{name}/2.parquet"
    obstore.put(lake.store, key, shard(9)) if fault == "has changed" else obstore.delete(lake.store, key)
    job = lake.client.wait(lake.client.submit(spec)["id"], 90)
    assert (job["attempt"], job["error"]["kind"]) == (1, "data")
    assert f"{lake.root}/{key} {fault}" in job["error"]["message"]
