"""How soon the cluster reacts to a kill, a pause, a cancel and an urgent job. All settings are the defaults."""

import random
import signal
import time

from benchmarks.setting import cluster, spread
from tests.e2e.specs import WINE, digits
from tests.harness.processes import until
from tests.harness.results import succeed

TURNS = 10
KILLS = 5
ENDLESS = digits(2, epochs=100_000, compile=False, checkpoint={"every_seconds": 2})

pauses = random.Random(0)


def seconds_until(act, condition):
    time.sleep(pauses.random())  # so that the act falls anywhere between two heartbeats
    began = time.monotonic()
    result = act()
    until(lambda: condition(result), pause=0.03)
    return time.monotonic() - began


def training(client, job_id, attempt=1):
    attempts = client.attempts(job_id)
    return len(attempts) >= attempt and attempts[-1]["started_at"] and not attempts[-1]["ended_at"]


def start(client):
    job_id = client.submit(ENDLESS)["id"]
    until(lambda: client.checkpoints(job_id))
    return job_id


def turn(client):
    """On a worker that one job fills."""

    def free(_):
        return client.workers()[0]["free_devices"] == 2

    job_id = start(client)
    urgent = WINE | {"priority": 1, "resources": {"devices": 2}}
    times = {
        "POST of an urgent job to its first step": seconds_until(
            lambda: client.submit(urgent)["id"], lambda new: any(each["started_at"] for each in client.attempts(new))
        )
    }
    succeed(client, client.jobs(limit=1)[0]["id"])
    until(lambda: training(client, job_id, 2))
    times["pause to free devices"] = seconds_until(lambda: client.pause(job_id), free)
    client.resume(job_id)
    until(lambda: training(client, job_id, 3))
    times["cancel to free devices"] = seconds_until(lambda: client.cancel(job_id), free)
    first, second, third = client.attempts(job_id)
    assert (second["first_step"], third["first_step"]) == (first["last_step"], second["last_step"]), "steps repeated"
    return times


def kill(service):
    service.await_workers()
    client = service.client
    job_id = start(client)
    worker = service.workers[client.job(job_id)["workers"][0]]
    seconds = seconds_until(lambda: worker.stop(signal.SIGKILL), lambda _: training(client, job_id, 2))
    client.wait(client.cancel(job_id)["id"])
    return seconds


if __name__ == "__main__":
    with cluster() as service:
        turns = [turn(service.client) for _ in range(TURNS)]
        for name in turns[0]:
            print(f"{name}, s: {spread([each[name] for each in turns])}", flush=True)
        service.add_worker("spare", devices=2)
        print(f"kill -9 of a worker to training again, lease 15 s: {spread([kill(service) for _ in range(KILLS)])}")
