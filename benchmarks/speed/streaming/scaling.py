"""How a streamed job grows with ten times the data: the time to its first step, the time to resume, and its memory.

Each is of a new rank with an empty cache of blocks, once the dataset has been indexed. Every job takes as many steps as
an epoch of the smaller table has, is paused, and resumes. Run nothing else meanwhile.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.setting import embedded, memory
from tests.harness.processes import until
from tests.harness.scripts import Script
from tests.harness.services import HOOKS

FILE_ROWS, GROUP_ROWS, BATCH_SIZE, MOST_GROWTH = 250_000, 12_500, 2048, 1.5


def write_table(folder, files):
    """20 columns of numbers, one of categories and the class. The files are sorted by class."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for number in range(files):
        label = (number * FILE_ROWS + np.arange(FILE_ROWS)) * 10 // (files * FILE_ROWS)
        columns = {f"x{at}": random.standard_normal(FILE_ROWS, np.float32) + (label == at) for at in range(20)}
        columns |= {"kind": pa.array(list("abcdefgh")).take(random.integers(8, size=FILE_ROWS)), "label": label}
        pq.write_table(
            pa.table(columns), folder / f"part-{number}.parquet", GROUP_ROWS, use_dictionary=["kind", "label"]
        )
    return folder


def first_step_after(script, call):
    """The seconds from `call` until a step is complete, which is when the next begins."""
    before, began = len(script.steps()), time.perf_counter()
    result = call()
    until(lambda: len(script.steps()) > before + 1, 600)
    return time.perf_counter() - began, result


def measure(client, dataset, seed, steps, folder):
    """A seed of its own gives each job another sample, so that it finds nothing decoded."""
    script = Script(folder, action="hold", at=steps)
    spec = {"name": script.name, "trainer": {"kind": "supervised", "network": {"name": "mlp", "hidden": [32]}}}
    spec |= {"data": {"train": dataset, "stream": True}, "batch_size": BATCH_SIZE, "seed": seed, "compile": False}
    first, job = first_step_after(script, lambda: client.submit(spec | {"epochs": 5})["id"])
    megabytes = memory(script.await_hold(600), "VmHWM")
    client.pause(job)
    until(lambda: client.job(job)["state"] == "paused")
    resumed, _ = first_step_after(script, lambda: client.resume(job))
    client.wait(client.cancel(job)["id"])
    return first, resumed, megabytes


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--files", type=int, default=8, help=f"of the smaller table, each of {FILE_ROWS:,} rows")
parser.add_argument("--repeats", type=int, default=3)
arguments = parser.parse_args()
medians, steps = [], arguments.files * FILE_ROWS // BATCH_SIZE
with (
    tempfile.TemporaryDirectory() as folder,
    embedded("--accelerator", "cpu", "--devices", 1, PYTHONPATH=HOOKS, PACELINE_DATA_ROOTS=folder) as service,
):
    for files in (arguments.files, 10 * arguments.files):
        dataset = service.client.register(str(write_table(Path(folder, str(files)), files)), f"files-{files}")
        runs = [measure(service.client, dataset["id"], seed, steps, folder) for seed in range(arguments.repeats + 1)]
        medians.append(found := [statistics.median(each) for each in zip(*runs[1:], strict=True)])
        print(
            f"{files * FILE_ROWS:,} rows, {dataset['size'] / 1e6:,.0f} MB: first step in {found[0]:.2f} s "
            f"({runs[0][0]:.2f} s with indexing), resumed in {found[1]:.2f} s, peak of {found[2]:,.0f} MB",
            flush=True,
        )
growth = np.divide(*medians[::-1])
print(
    "ten times the data: {:.2f} times the time to the first step, {:.2f} to resume, {:.2f} the memory".format(*growth)
)
sys.exit(f"missed: each may be up to {MOST_GROWTH}" if (growth >= MOST_GROWTH).any() else 0)
