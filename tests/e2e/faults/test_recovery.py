"""Whatever happens to a worker, the job ends with the same bits, and goes on from mid-epoch."""

import hashlib
import signal

import obstore
import psutil
import pytest

from tests.e2e.specs import (
    HOLD,
    INTERVAL,
    LAST_BEFORE_HOLD,
    STEPS_AN_EPOCH,
    TOTAL,
    held_job,
    kinds,
    story,
    undisturbed,
)
from tests.harness.processes import is_alive, until
from tests.harness.results import result_of, succeed
from tests.harness.services import HOOKS, Embedded, ranks_of


def assert_went_on_from_the_last_checkpoint(client, job_id, script, expected):
    succeed(client, job_id)
    assert result_of(client, job_id) == expected
    assert client.attempts(job_id)[-1]["first_step"] == LAST_BEFORE_HOLD
    assert LAST_BEFORE_HOLD % STEPS_AN_EPOCH
    assert script.steps() == [*range(HOLD + 1), *range(LAST_BEFORE_HOLD, TOTAL)]
    assert len(script.steps()) - TOTAL <= INTERVAL


def test_a_killed_worker_takes_its_ranks_with_it_and_its_job_goes_on_elsewhere(cluster, tmp_path):
    client = cluster.client
    expected = undisturbed(client, 2)
    job, script = held_job(client, tmp_path, devices=2)
    worker = cluster.workers[job["workers"][0]]
    orphans = worker.descendants()
    assert len(orphans) == 3

    worker.stop(signal.SIGKILL)

    until(lambda: not any(map(is_alive, orphans)), 10)
    assert_went_on_from_the_last_checkpoint(client, job["id"], script, expected)
    assert client.job(job["id"])["workers"] != job["workers"]
    assert f'the worker "{job["workers"][0]}" stopped answering' in story(client, job["id"])

    scratch = cluster.folder / job["workers"][0] / "scratch"
    assert list(scratch.iterdir())
    cluster.await_workers()
    until(lambda: not list(scratch.iterdir()), 10)


def test_a_worker_that_wakes_after_its_job_has_moved_changes_nothing(cluster, tmp_path):
    client = cluster.client
    expected = undisturbed(client)
    job, script = held_job(client, tmp_path)
    worker = cluster.workers[job["workers"][0]]
    (rank,) = ranks_of(worker)

    worker.signal_all(signal.SIGSTOP)
    try:
        assert_went_on_from_the_last_checkpoint(client, job["id"], script, expected)
        views = (client.job, client.events, client.metrics, client.logs, client.checkpoints, client.attempts)
        before = [view(job["id"]) for view in views]
        # The rank goes first, so that the worker wakes to a backlog of metrics and checkpoints.
        script.release()
        rank.resume()
        until(lambda: len(script.steps()) > TOTAL + 3 * INTERVAL)
    finally:
        worker.signal_all(signal.SIGCONT)

    cluster.await_workers()
    until(lambda: not list((cluster.folder / job["workers"][0] / "scratch").iterdir()))
    assert not ranks_of(worker)
    assert [view(job["id"]) for view in views] == before
    assert keys_by_hash(cluster, job["id"])


def keys_by_hash(cluster, job_id):
    """Of the job's objects, once they are the files of its listed checkpoints and no others."""
    listed = {file["sha256"] for each in cluster.client.checkpoints(job_id) for file in each["files"].values()}
    until(lambda: len(cluster.objects(f"jobs/{job_id}")) == len(listed), 20)
    keys = cluster.objects(f"jobs/{job_id}")
    found = {hashlib.sha256(obstore.get(cluster.store(), key).bytes()).hexdigest(): key for key in keys}
    assert found.keys() == listed
    return found


@pytest.mark.parametrize(
    "lost", [0, pytest.param(1, marks=pytest.mark.thorough)], ids=["the worker with rank 0", "the other worker"]
)
def test_three_ranks_on_two_workers_survive_the_loss_of_one(cluster, tmp_path, lost):
    client = cluster.client
    expected = undisturbed(client, 3)
    job, script = held_job(client, tmp_path, devices=3)
    assert (len(job["workers"]), job["ranks"]) == (2, 3)

    cluster.workers[job["workers"][lost]].kill()

    until(lambda: client.job(job["id"])["reason"] == "needs 3 devices; the cluster has 2")
    assert not ranks_of(cluster.workers[job["workers"][1 - lost]])
    cluster.await_workers()
    assert_went_on_from_the_last_checkpoint(client, job["id"], script, expected)


def test_sigterm_on_a_worker_hands_its_jobs_back_and_repeats_no_step(cluster, tmp_path):
    client = cluster.client
    expected = undisturbed(client, 2)
    job, script = held_job(client, tmp_path, devices=2)
    worker = cluster.workers[job["workers"][0]]

    worker.signal_all(signal.SIGTERM)  # as a service manager does

    assert worker.popen.wait(30) == 0
    succeed(client, job["id"])
    assert result_of(client, job["id"]) == expected
    assert script.steps() == list(range(TOTAL))
    assert [each["first_step"] for each in client.attempts(job["id"])] == [0, HOLD + 1]
    assert "handed_back" in kinds(client, job["id"])


def test_a_checkpoint_that_fails_its_hash_is_passed_over_for_the_one_before(cluster, tmp_path):
    client = cluster.client
    expected = undisturbed(client)
    job, _ = held_job(client, tmp_path)
    client.wait(client.pause(job["id"])["id"])
    key = keys_by_hash(cluster, job["id"])[client.checkpoints(job["id"])[-1]["files"]["model.safetensors"]["sha256"]]
    damaged = bytearray(obstore.get(cluster.store(), key).bytes())
    damaged[-1] ^= 1
    obstore.put(cluster.store(), key, bytes(damaged))

    succeed(client, client.resume(job["id"])["id"])

    assert result_of(client, job["id"]) == expected
    assert client.attempts(job["id"])[-1]["first_step"] == LAST_BEFORE_HOLD
    assert f"Passing over the checkpoint at step {HOLD + 1}: model.safetensors fails" in story(client, job["id"])


def test_a_killed_rank_is_retried_at_once(service, tmp_path):
    expected = undisturbed(service.client, 2)
    job, script = held_job(service.client, tmp_path, devices=2)

    psutil.Process(script.await_hold()).kill()

    assert_went_on_from_the_last_checkpoint(service.client, job["id"], script, expected)


def test_a_killed_fork_server_is_replaced_and_leaves_no_rank(service, tmp_path):
    expected = undisturbed(service.client)
    job, script = held_job(service.client, tmp_path)
    rank = psutil.Process(script.await_hold())

    rank.parent().kill()

    until(lambda: not is_alive(rank), 10)
    assert_went_on_from_the_last_checkpoint(service.client, job["id"], script, expected)


@pytest.mark.slow
def test_paceline_up_goes_on_after_ctrl_c_after_a_kill_and_after_a_hung_rank(tmp_path):
    # A lease this long would outlast the test, were a restart to wait for it.
    settings = {"PYTHONPATH": HOOKS, "PACELINE_LEASE_SECONDS": 600, "PACELINE_STALL_SECONDS": 8}
    with Embedded(tmp_path, "--devices", 2, "--accelerator", "cpu", **settings) as service:
        expected = undisturbed(service.client)

        job, script = held_job(service.client, tmp_path)
        assert service.process.stop(signal.SIGINT) == 0
        succeed(service.start().client, job["id"])
        assert result_of(service.client, job["id"]) == expected
        assert script.steps() == list(range(TOTAL))

        job, script = held_job(service.client, tmp_path)
        service.process.stop(signal.SIGKILL)
        assert_went_on_from_the_last_checkpoint(service.start().client, job["id"], script, expected)

        job, script = held_job(service.client, tmp_path)  # nobody releases this one
        assert_went_on_from_the_last_checkpoint(service.client, job["id"], script, expected)
        assert "made no progress for 8 s" in story(service.client, job["id"])
        assert any(each["line"].startswith("    follow (sitecustomize.py:") for each in service.client.logs(job["id"]))
