"""What the service adds to a tiny job, from POST to `succeeded`."""

import time

from benchmarks.setting import cluster, embedded, spread
from tests.e2e.specs import WINE
from tests.harness.results import train


def timed(client):
    began = time.perf_counter()
    train(client, WINE)
    return time.perf_counter() - began


if __name__ == "__main__":
    for label, setting in (("embedded", embedded), ("PostgreSQL + Redis + S3", cluster)):
        with setting() as service:
            first, *warm = (timed(service.client) for _ in range(21))
        print(f"wine, POST to succeeded, {label}: first job {first:.2f} s; then {spread(warm)}")
