"""From `kill -9` of a compiled job's worker to its next step, on a worker with only a token and an empty disk."""

import argparse
import random
import signal
import time

from benchmarks.setting import cluster, spread
from tests.e2e.specs import digits
from tests.harness.processes import until
from tests.harness.services import joined, token_worker

ENDLESS = digits(2, epochs=100_000, compile=True, early_stopping=False, checkpoint={"every_seconds": 1}, chunk_size=12)

pauses = random.Random(0)


def join(service, token, name):
    service.workers[name] = worker = token_worker(service.apis[0].url, token, service.folder, name, "--devices", 2)
    joined(service.client, worker, name)


def has_stepped(client, job_id, attempt):
    last = client.attempts(job_id)[attempt - 1 :]
    return last and last[0]["started_at"] and last[0]["last_step"] > last[0]["first_step"]


def curve(client, job_id):
    return [each["values"] for each in client.metrics(job_id)]


def main(kills, lease):
    with cluster(workers=0, PACELINE_LEASE_SECONDS=str(lease)) as service:
        client, times = service.client, []
        token = client.create_worker_token("lab")["token"]
        join(service, token, "worker-0")
        job_id = client.submit(ENDLESS)["id"]
        until(lambda: client.checkpoints(job_id), 300)
        for number in range(1, kills + 1):
            join(service, token, f"worker-{number}")
            time.sleep(pauses.random())  # so that the kill falls anywhere between two heartbeats
            began = time.monotonic()
            service.workers[f"worker-{number - 1}"].stop(signal.SIGKILL)
            until(lambda attempt=number + 1: has_stepped(client, job_id, attempt), 300, pause=0.03)
            times.append(time.monotonic() - began)
        epochs = len(curve(client, job_id)) + 2
        until(lambda: len(curve(client, job_id)) >= epochs)
        client.wait(client.cancel(job_id)["id"])
        print(*(each["message"] for each in client.events(job_id) if each["kind"] == "compile"), sep="\n")
        print(f"kill -9 to the next step on a new worker, lease {lease:g} s: {spread(times)}", flush=True)
        undisturbed = client.submit(ENDLESS)["id"]
        until(lambda: len(curve(client, undisturbed)) >= epochs, 300)
        assert curve(client, undisturbed)[:epochs] == curve(client, job_id)[:epochs]
        print(f"all metrics of {epochs} epochs have the bits of an undisturbed job")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=4)
    parser.add_argument("--lease", type=float, default=15)
    main(**vars(parser.parse_args()))
