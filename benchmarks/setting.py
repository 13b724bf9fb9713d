"""The services that the benchmarks measure, and how they report."""

import gzip
import statistics
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tests.harness.compose import Compose
from tests.harness.services import Cluster, Embedded

FASHION = Path("/usr/share/datasets/fashion-mnist")


def fashion(split):
    """The images and labels of `train` or `t10k`, read without Paceline's code."""
    images, labels = (gzip.decompress(path.read_bytes()) for path in sorted(FASHION.glob(f"{split}-*")))
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28), np.frombuffer(labels, np.uint8, offset=8)


@contextmanager
def embedded(*arguments, **settings):
    with tempfile.TemporaryDirectory() as folder, Embedded(Path(folder), *arguments, **settings) as service:
        yield service


@contextmanager
def cluster(workers=1, apis=1, **settings):
    """PostgreSQL, Redis and S3, with workers of two devices."""
    with Compose() as compose, Cluster(compose, compose.folder, **settings) as started:
        for index in range(workers):
            started.add_worker(f"worker-{index}", devices=2)
        for _ in range(apis):
            started.add_api()
        started.await_workers()
        yield started


def threads_of(client, job_id):
    """Those that a trainer's ranks computed on, as its log says."""
    return next(int(each["line"].split()[1]) for each in client.logs(job_id) if each["line"].startswith("threads "))


def peak_growth(pid, call):
    """The kernel's own record of the peak resident memory during `call`, less what was resident before. In MB."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    before = memory(pid, "VmRSS")
    result = call()
    return memory(pid, "VmHWM") - before, result


def memory(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def spread(values, digits=2):
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"median {middle:,.{digits}f}, from {low:,.{digits}f} to {high:,.{digits}f} (n = {len(values)})"
