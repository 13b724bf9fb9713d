"""Training goes on, and nothing is lost, while the servers around it are down."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from paceline import Client
from paceline_control.broker import Broker
from tests.e2e.specs import (
    LAST_BEFORE_HOLD,
    TOTAL,
    WINE,
    held_job,
    kinds,
    story,
    undisturbed,
)
from tests.harness.folders import names_now
from tests.harness.processes import until
from tests.harness.results import result_of, succeed, train
from tests.harness.services import HOOKS, Embedded


@pytest.mark.thorough
def test_training_goes_on_through_thirty_seconds_without_the_database_the_broker_and_the_store(cluster, tmp_path):
    client, compose = cluster.client, cluster.compose
    expected = undisturbed(client, 3)
    # One job ends during the outage; the other is still running after it, on a lease that lapsed long ago.
    ending, ending_script = held_job(client, tmp_path, devices=3)
    lasting, lasting_script = held_job(client, tmp_path)

    compose.server("postgres").stop(signal.SIGQUIT)
    for name in ("redis", "seaweedfs"):
        compose.server(name).kill()
    back_at = time.monotonic() + 30
    ending_script.release()
    until(lambda: len(ending_script.steps()) == TOTAL, 25)
    ready = httpx.get(f"{client.url}/readyz", trust_env=False, timeout=20)
    assert (ready.status_code, ready.json()["detail"]) == (503, "not answering: database, broker, storage")
    time.sleep(max(0, back_at - time.monotonic()))
    compose.server("postgres")

    until(lambda: len(client.metrics(ending["id"])) == 3)
    assert client.job(ending["id"])["state"] == "running"  # its final checkpoint cannot be fetched yet
    compose.server("seaweedfs")
    lasting_script.release()
    for job in (ending, lasting):
        assert succeed(client, job["id"])["attempt"] == 1
    assert result_of(client, ending["id"]) == expected
    assert client.download(ending["id"], tmp_path / "model", "latest")["step"] == TOTAL
    assert "storage_outage" in kinds(client, ending["id"])

    assert "message_lost" in kinds(client, train(client, WINE)["id"])
    compose.server("redis")
    until(lambda: "message_lost" not in kinds(client, train(client, WINE)["id"]), 90)


def test_a_job_finishes_with_no_api_and_a_waiting_client_rides_that_out(cluster, tmp_path):
    client, (api,) = cluster.client, cluster.apis
    expected = undisturbed(client)
    job, script = held_job(client, tmp_path)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.wait, job["id"], 90)
        api.kill()
        script.release()
        until(lambda: len(script.steps()) == TOTAL)
        api.start()
        assert waiting.result()["state"] == "succeeded"
    assert client.job(job["id"])["attempt"] == 1
    assert result_of(client, job["id"]) == expected


def test_a_message_that_arrives_again_or_at_the_wrong_worker_starts_nothing(cluster, tmp_path):
    client = cluster.client
    job, script = held_job(client, tmp_path)
    broker = Broker(cluster.compose.settings("api")["PACELINE_BROKER_URL"])
    for worker in client.workers():
        assert broker.deliver(worker["id"], job["id"], 1)
    train(client, WINE | {"resources": {"devices": 3}})  # its messages queue behind those, at both workers
    script.release()
    assert succeed(client, job["id"])["attempt"] == 1
    assert script.steps() == list(range(TOTAL))


@pytest.mark.thorough
def test_jobs_posted_at_once_to_two_api_replicas_each_run_exactly_once(cluster):
    second = cluster.add_api()
    try:

        def post(number):
            with Client(cluster.apis[number % 2].url, cluster.token) as client:
                return client.submit(WINE, idempotency_key=f"{id(cluster)}-{number // 2}")["id"]

        with ThreadPoolExecutor(10) as pool:
            ids = list(pool.map(post, range(40)))
        assert ids[::2] == ids[1::2]
        assert len(set(ids)) == 20
        for job_id in set(ids):
            assert succeed(cluster.client, job_id)["attempt"] == 1
            assert kinds(cluster.client, job_id).count("started") == 1
    finally:
        second.kill()
        cluster.apis.remove(second)


@pytest.mark.thorough
def test_a_full_disk_never_lists_half_a_checkpoint(tmp_path):
    # The service gets a mount namespace of its own, in which its scratch and its objects are on small disks.
    folders = [tmp_path / "home" / name for name in ("scratch", "objects")]
    for folder in folders:
        folder.mkdir(parents=True)
    mounts = " && ".join(f"mount -t tmpfs -o size=4m tmpfs {folder}" for folder in folders)
    private = ["unshare", "--mount", *([] if os.getuid() == 0 else ["--map-root-user"]), "sh", "-c"]
    if subprocess.run([*private, mounts], capture_output=True).returncode:
        pytest.skip("this user cannot make a mount namespace")
    service = Embedded(tmp_path, "--accelerator", "cpu", PYTHONPATH=HOOKS)
    service.process.command = [*private, f'{mounts} && exec "$@"', "sh", *service.process.command]

    with service:
        client = service.client
        scratch, objects = (Path(f"/proc/{service.process.popen.pid}/root{folder}/filler") for folder in folders)
        expected = undisturbed(client)

        def fill(path):
            # The room that is left takes the weights, but not the optimizer's state.
            space = os.statvfs(path.parent)
            subprocess.run(["fallocate", "--length", str(space.f_bavail * space.f_frsize - 20_000), path], check=True)

        job, script = held_job(client, tmp_path)
        until(lambda: len(names_now(objects.parent, f"jobs/{job['id']}/*/*")) == 3)  # retention has made its room
        fill(objects)
        script.release()
        until(lambda: "storage_outage" in kinds(client, job["id"]))
        assert client.download(job["id"], tmp_path / "model", "latest")["step"] == LAST_BEFORE_HOLD
        objects.unlink()
        assert succeed(client, job["id"])["attempt"] == 1
        assert result_of(client, job["id"]) == expected

        job, script = held_job(client, tmp_path)
        fill(scratch)
        script.release()
        error = client.wait(job["id"], 60)["error"]  # the next attempt finds no room, and none follows it
        assert (error["kind"], "on a larger disk" in error["message"]) == ("data", True), error
        assert "the worker's disk is full" in story(client, job["id"])
        assert client.download(job["id"], tmp_path / "model", "latest")["step"] == LAST_BEFORE_HOLD
        scratch.unlink()
        succeed(client, client.resume(job["id"])["id"])
        assert result_of(client, job["id"]) == expected
