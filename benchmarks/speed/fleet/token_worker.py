"""A worker that has only a token, beside one that has the servers' addresses, on one cluster.

It may take 1.5 times as long from submit to the first step, and must move a checkpoint at 0.8 of the speed.
"""

import argparse
import os
import re
import statistics
import sys
import time
from collections import defaultdict
from datetime import datetime

from benchmarks.setting import cluster, peak_growth, spread
from tests.e2e.specs import WINE
from tests.harness.processes import free_port, until
from tests.harness.results import succeed
from tests.harness.services import http_client

DIRECT, LINKED, RELAYED = "worker-0", "presigned", "through-the-api"


def only(client, name):
    for each in client.workers():
        client.undrain(name) if each["name"] == name else client.drain(each["name"])


def first_step(client):
    """Seconds from before the submit until the service has recorded that training starts."""
    began = time.time()
    job_id = succeed(client, client.submit(WINE)["id"])["id"]
    return datetime.fromisoformat(client.attempts(job_id)[0]["started_at"]).timestamp() - began


def store_and_fetch(service, name, source):
    """The seconds that each takes, and how much the worker's and the API's memory grow meanwhile."""
    client, api = service.client, service.apis[0]

    def uploads():
        with http_client(api.url, service.token) as http:
            found = re.search(r"^paceline_checkpoint_upload_seconds_sum (.*)", http.get("/metrics").text, re.MULTILINE)
        return float(found[1])

    def move():
        before = uploads()
        spec = {"command": f"cp {source} weights; echo copied; exec sleep 600", "resume_command": "exec sleep 600"}
        job_id = client.submit(spec)["id"]
        until(lambda: client.logs(job_id), 300, pause=0.2)
        assert client.wait(client.pause(job_id)["id"], 300)["state"] == "paused"
        assert [each["size"] for each in client.checkpoints(job_id)] == [source.stat().st_size]
        stored = uploads() - before
        client.resume(job_id)
        second = until(lambda: [each for each in client.attempts(job_id)[1:] if each["started_at"]], 300, pause=0.2)[0]
        fetched = datetime.fromisoformat(second["started_at"]) - datetime.fromisoformat(second["placed_at"])
        client.delete(client.wait(client.cancel(job_id)["id"])["id"])
        until(lambda: not service.objects(f"jobs/{job_id}"), pause=0.2)
        return stored, fetched.total_seconds()

    in_api, (in_worker, seconds) = peak_growth(
        api.popen.pid, lambda: peak_growth(service.workers[name].popen.pid, move)
    )
    return (*seconds, in_worker, in_api)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--jobs", type=int, default=15)
    options = parser.parse_args()
    starts, moves = defaultdict(list), defaultdict(list)
    with cluster(PACELINE_ALLOW_USER_CODE=True) as service:
        client = service.client
        service.add_token_worker(LINKED, 2)
        # Its way to S3 leads to a port that nothing listens on. Loopback's API is never reached through a proxy.
        service.add_token_worker(RELAYED, 2, HTTP_PROXY=f"http://127.0.0.1:{free_port()}")
        service.await_workers()
        for _ in range(options.jobs + 1):
            for name in (DIRECT, LINKED):
                only(client, name)
                time.sleep(0.3)
                starts[name].append(first_step(client))
        for name, (_, *warm) in starts.items():
            print(f"{name}: submit to first step {spread(warm, 3)} s", flush=True)

        block, source = os.urandom(1_000_000), service.folder / "weights"
        source.write_bytes(block * 40)
        only(client, DIRECT)
        store_and_fetch(service, DIRECT, source)  # SeaweedFS makes its volumes at the first large upload
        with source.open("wb") as file:
            file.writelines([block] * options.megabytes)
        for name in (DIRECT, LINKED, RELAYED) * options.rounds:
            only(client, name)
            os.sync()
            moves[name].append(store_and_fetch(service, name, source))
            print(
                f"{name}: stored, fetched, worker's MB, API's MB: {[round(each, 1) for each in moves[name][-1]]}",
                flush=True,
            )

    slower = statistics.median(starts[LINKED][1:]) / statistics.median(starts[DIRECT][1:])
    print(f"with a token, the first step takes {slower:.2f} times as long")
    seconds = {
        name: [statistics.median(each) for each in list(zip(*rows, strict=True))[:2]] for name, rows in moves.items()
    }
    shares = {name: [a / b for a, b in zip(seconds[DIRECT], each, strict=True)] for name, each in seconds.items()}
    for name, (stored, fetched) in seconds.items():
        speeds = f"stored at {options.megabytes / stored:.0f} MB/s, fetched at {options.megabytes / fetched:.0f} MB/s"
        print(f"{name}: {speeds}; {shares[name][0]:.2f} and {shares[name][1]:.2f} of the first worker's speed")
    return slower > 1.5 or min(shares[LINKED]) < 0.8


if __name__ == "__main__":
    sys.exit(main())
