"""How much the API's memory grows while a 2 GB dataset goes in, and a checkpoint file of over 2 GB comes out."""

import os
import tempfile

from benchmarks.setting import cluster, embedded, peak_growth
from tests.e2e.specs import WINE
from tests.harness.results import train

# 269 million weights, for each of which AdamW keeps two more numbers.
HUGE = WINE | {"trainer": {"kind": "supervised", "network": {"hidden": [16_384, 16_384]}}, "optimizer": {"lr": 1e-6}}


def measure(label, client, pid, file):
    megabytes, dataset = peak_growth(pid, lambda: client.upload(file))
    print(f"{label}: {dataset['size'] / 1e9:.2f} GB in, the API grew by {megabytes:.0f} MB", flush=True)
    job = train(client, HUGE, seconds=900)
    with tempfile.TemporaryDirectory() as folder:
        megabytes, checkpoint = peak_growth(pid, lambda: client.download(job["id"], folder))
    largest = checkpoint["files"]["state.pt"]["size"] / 1e9
    print(
        f"{label}: {checkpoint['size'] / 1e9:.2f} GB out, {largest:.2f} in one file, the API grew by {megabytes:.0f} MB"
    )


if __name__ == "__main__":
    with tempfile.NamedTemporaryFile() as large:
        block = os.urandom(1 << 24)
        large.writelines(block for _ in range(128))
        large.flush()
        with embedded() as service:
            measure("a folder", service.client, service.process.popen.pid, large.name)
        with cluster() as service:
            measure("S3", service.client, service.apis[0].popen.pid, large.name)
