"""Workers that come for a while, and the jobs that choose them."""

import signal
from contextlib import suppress

import psutil
import pytest

from tests.harness.processes import until
from tests.harness.services import joined, paceline, token_worker

AWAY = {"require": {"site": "away"}}


@pytest.fixture
def pilot(service, client, tmp_path):
    token, started = client.create_worker_token("away")["token"], []

    def start(*options):
        started.append(token_worker(service.url, token, tmp_path, "pilot", "--label", "site=away", *options))
        return started[-1]

    yield start
    for each in started:
        each.kill()
    client.revoke_worker_token("away")


def test_a_worker_runs_the_jobs_that_ask_for_it_and_leaves_though_one_failed_at_once(service, client, pilot):
    failing = client.submit({"command": "exit 3", "resources": AWAY})["id"]
    command = "echo threads $OMP_NUM_THREADS gpus [$CUDA_VISIBLE_DEVICES]"
    idle = client.submit({"command": command, "resources": AWAY | {"devices": 0, "cpus": 1}})["id"]
    until(lambda: client.job(idle)["reason"] == "no worker or pool has the label site=away", 60, "its reason")
    worker = pilot("--exit-when-idle", 1, "--pool", "none", "--pilot", "1")
    assert (client.wait(failing)["state"], client.wait(idle)["state"]) == ("failed", "succeeded")
    assert "threads 1 gpus []" in paceline("logs", idle, environment=service.environment).stdout
    assert worker.popen.wait(60) == 0
    assert "pilot" not in [each["name"] for each in client.workers()]


@pytest.mark.slow
@pytest.mark.parametrize(("trap", "drain"), [("", 120), ("trap '' TERM;", 1)])
def test_a_script_is_queued_again_when_all_of_its_allocation_is_signalled(
    service, client, pilot, tmp_path, trap, drain
):
    worker = pilot("--drain-seconds", drain)
    joined(client, worker, "pilot")
    assert "site=away" in paceline("workers", environment=service.environment).stdout
    job_id = client.submit({"command": f"{trap} touch {tmp_path}/began; sleep 600", "resources": AWAY})["id"]
    worker.await_(lambda: (tmp_path / "began").exists() and client.attempts(job_id)[0]["started_at"])
    processes = psutil.Process(worker.popen.pid).children(recursive=True)
    for process in (worker.popen, *reversed(processes)):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGTERM)
    assert worker.popen.wait(50) == 0
    until(lambda: client.job(job_id)["state"] == "queued", 60, "the job's return")
    assert [each["outcome"] for each in client.attempts(job_id)] in (["stopped"], ["reclaimed"])
    assert ("Raise --drain-seconds" in (tmp_path / "pilot.log").read_text()) == bool(trap)
    assert not psutil.wait_procs(processes, 30)[1]
    client.cancel(job_id)
