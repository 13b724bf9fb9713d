"""What the service adds to a tiny job, and how it answers beside a job that reports hundreds of epochs a second."""

import time
from itertools import chain

from benchmarks.setting import cluster, embedded, spread
from tests.e2e.specs import WINE
from tests.harness.processes import until
from tests.harness.results import train

FAST = WINE | {"epochs": 50_000, "compile": False}


def timed(act):
    began = time.perf_counter()
    act()
    return time.perf_counter() - began


def beside_a_fast_job(client):
    """The seconds of ten submits, and of the pause that follows them."""
    job_id, submits = client.submit(FAST)["id"], []
    until(lambda: client.job(job_id)["progress"]["step"])
    for _ in range(10):
        time.sleep(2)
        # It needs more devices than there are, so it takes no core from the fast job.
        submits.append(timed(lambda: client.submit(WINE | {"resources": {"devices": 8}})))
    pause = timed(lambda: client.wait(client.pause(job_id)["id"]))
    job = client.job(job_id)
    epochs = job["progress"]["epoch"]
    assert (job["state"], len(client.metrics(job_id)) in (epochs - 1, epochs)) == ("paused", True)
    return submits, pause, epochs


if __name__ == "__main__":
    for label, setting in (("embedded", embedded), ("PostgreSQL + Redis + S3", cluster)):
        with setting() as service:
            first, *warm = (timed(lambda: train(service.client, WINE)) for _ in range(21))
            submits, pauses, epochs = zip(*(beside_a_fast_job(service.client) for _ in range(3)), strict=True)
        print(f"wine, POST to succeeded, {label}: first job {first:.2f} s; then {spread(warm)}")
        print(f"  beside a fast job of {min(epochs):,} epochs or more: a submit {spread(list(chain(*submits)))}")
        print(f"  its pause, until paused: {spread(pauses)}", flush=True)
