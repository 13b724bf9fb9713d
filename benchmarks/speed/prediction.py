"""A prediction job for a million rows of 50 columns: its time and memory, and its values when it is killed half way."""

import os
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.setting import embedded, memory
from benchmarks.speed.large_data import write_table
from tests.harness.processes import until
from tests.harness.results import succeed, train
from tests.harness.services import paceline, ranks_of

ROWS = 1_000_000


def predict(service, spec, folder, kill):
    client, began, peak = service.client, time.monotonic(), 0
    job_id = client.submit(spec)["id"]
    if kill:
        until(lambda: any(each["step"] > ROWS / 2 for each in client.checkpoints(job_id)), 600)
        (rank,) = ranks_of(service.process)
        peak = memory(rank.pid, "VmHWM")
        os.kill(rank.pid, signal.SIGKILL)
    peak = max(peak, succeed(client, job_id, 600)["progress"]["peak_memory_bytes"]["host"] / 1e6)
    starts = [each["first_step"] for each in client.attempts(job_id)]
    print(f"{time.monotonic() - began:.0f} s, at most {peak:.0f} MB, attempts from the rows {starts}", flush=True)
    return pl.concat(pl.read_parquet(folder / name) for name in sorted(client.download(job_id, folder)["files"]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, embedded("--accelerator", "cpu") as service:
        folder, client = Path(name), service.client
        model = train(client, {"trainer": "supervised", "data": write_table(folder / "few.csv", 5000), "epochs": 1})
        client.download(model["id"], folder / "model")
        spec = {"predict": {"job": model["id"], "data": client.upload(write_table(folder / "all.csv", ROWS))["id"]}}
        spec["predict"]["keep"] = ["number_0"]
        results = [predict(service, spec, folder / str(kill), kill) for kill in (False, True)]
        command = ("predict", "model", "all.csv", "--keep", "number_0", "--out", "expected.csv")
        paceline(*command, cwd=folder, environment=service.environment)
        for result in results:
            expected = pl.read_csv(folder / "expected.csv", schema=result.schema)
            largest = max(np.abs(result[each].to_numpy() - expected[each].to_numpy()).max() for each in result.columns)
            print(f"{len(result):,} rows; the largest difference from `paceline predict` is {largest}")
