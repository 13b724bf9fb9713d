"""1,000 tiny jobs, posted at once by 20 clients to two API replicas: each must succeed exactly once."""

import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks.setting import cluster
from paceline import Client
from tests.e2e.specs import WINE, kinds
from tests.harness.processes import until

CLIENTS, EACH = 20, 50


def main():
    with cluster(workers=3, apis=2) as service:

        def post(number):
            with Client(service.apis[number % 2].url, service.token) as client:
                return [client.submit(WINE)["id"] for _ in range(EACH)]

        client, began = service.client, time.monotonic()
        with ThreadPoolExecutor(CLIENTS) as pool:
            ids = [job_id for some in pool.map(post, range(CLIENTS)) for job_id in some]
        posted = time.monotonic() - began
        until(lambda: not any(client.jobs(state=state, limit=1) for state in ("queued", "running")), 3600, pause=1)
        print(f"posted {len(set(ids))} jobs in {posted:.0f} s; all had ended after {time.monotonic() - began:.0f} s")

        jobs = client.jobs()
        fates = Counter()
        for job in jobs:
            events = kinds(client, job["id"])
            counts = events.count("started"), events.count("succeeded"), len(client.checkpoints(job["id"]))
            fates["once" if (job["state"], counts) == ("succeeded", (1, 1, 1)) else (job["state"], counts)] += 1
        print(
            f"started, succeeded and checkpointed: {dict(fates)}; attempts: {dict(Counter(j['attempt'] for j in jobs))}"
        )
        return fates != {"once": CLIENTS * EACH}


if __name__ == "__main__":
    sys.exit(main())
