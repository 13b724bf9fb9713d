"""Compares the threads that a job chooses with one and with two, on an idle machine and on a busy one.

It starts its own load, a spinning process for each core, so run nothing else meanwhile. It takes about five minutes on
two cores, and exits with 1 if the default misses a target.
"""

import argparse
import contextlib
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import make_classification

import paceline_trainers
from benchmarks.setting import embedded, threads_of
from tests.harness.results import train

CHOICES = {"default": {}, "1": {"max_threads": 1}, "2": {"max_threads": 2}}
TARGETS = {"idle": 1.15, "busy": 1.5}
"""The default's time, as a multiple of the better choice's. On an idle machine, they are to be level but for noise."""
SPIN = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(100_000))"


def workloads(folder):
    x, y = make_classification(400, 12, random_state=0)
    header = ",".join([*(f"x{column}" for column in range(12)), "label"])
    np.savetxt(folder / "table.csv", np.c_[x, y], "%.5g", ",", header=header, comments="")

    def images(network, rows, side, epochs, **more):
        chance, path = np.random.default_rng(0), folder / f"{rows}-{side}.npz"
        np.savez(path, x=chance.integers(256, size=(rows, side, side), dtype=np.uint8), y=np.arange(rows) % 10)
        trainer = {"kind": "supervised", "network": network}
        return {"trainer": trainer, "data": {"train": path}, "epochs": epochs, "compile": False} | more

    mlp = {"name": "mlp", "hidden": [256, 128]}
    table = {"train": folder / "table.csv", "target": "label"}
    return {
        "400-row table": {"trainer": {"kind": "supervised"}, "data": table, "epochs": 20},
        "small compiled MLP": images(mlp, 20_000, 8, 6, compile=True),
        "784-256-128 MLP": images(mlp, 6_000, 28, 5),
        "784-512-128 MLP": images(mlp | {"hidden": [512, 128]}, 4_000, 28, 5),
        "784-1024-128 MLP": images(mlp | {"hidden": [1024, 128]}, 2_500, 28, 5),
        "CNN": images({"name": "cnn"}, 570, 28, 5),
    }


def through_a_worker(client, spec):
    """The threads, and the seconds of a usual epoch."""
    job_id = train(client, spec, 600)["id"]
    return threads_of(client, job_id), statistics.median(each["seconds"] for each in client.metrics(job_id)[1:])


class EpochClock(io.StringIO):
    """Notes the time and the threads at each epoch's line."""

    def __init__(self):
        super().__init__()
        self.times = []

    def write(self, text):
        if text.startswith("epoch "):
            self.times.append(time.perf_counter())
            self.threads = torch.get_num_threads()
        return len(text)


def in_this_process(spec):
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(EpochClock()) as clock:
        paceline_trainers.train(spec, out)
    return clock.threads, statistics.median(np.diff(clock.times))


@contextlib.contextmanager
def spinning(count):
    processes = [subprocess.Popen([sys.executable, "-c", SPIN, str(os.getpid())]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=2, help="train() gets one, as it spends seconds on its plots")
    parser.add_argument("--only", default="", help="just the rows that have this in their names")
    arguments, missed = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder, embedded("--accelerator", "cpu", "--devices", 1) as service:
        specs = workloads(Path(folder))
        rows = {name: (lambda spec: through_a_worker(service.client, spec), spec) for name, spec in specs.items()}
        rows |= {f"{name}, by train()": (in_this_process, specs[name]) for name in ("400-row table", "CNN")}
        rows = {name: row for name, row in rows.items() if arguments.only in name}
        for run, spec in rows.values():  # this decodes the data, and compiles a step for each number of threads
            for choice in CHOICES if spec.get("compile") else ["default"]:
                run(spec | {"epochs": 2, "resources": CHOICES[choice] | {"accelerator": "cpu"}})
        print(f"{service.client.workers()[0]['platform']}; the median epoch, in ms")
        print(f"{'':4} {'':26} {'chooses':>7} {'default':>8} {'1 thread':>9} {'2 threads':>9}  default / best")
        for load, target in TARGETS.items():
            with spinning(len(os.sched_getaffinity(0)) if load == "busy" else 0):
                for name, (run, spec) in rows.items():
                    runs = {choice: [] for choice in CHOICES}
                    for choice in [*CHOICES] * (arguments.turns if name in specs else 1):
                        runs[choice].append(run(spec | {"resources": CHOICES[choice] | {"accelerator": "cpu"}}))
                    ours, one, two = (1000 * statistics.median(s for _, s in each) for each in runs.values())
                    ratio, chosen = ours / min(one, two), runs["default"][0][0]
                    # Where it chose the faster of the two, the ratio is only noise.
                    is_met = ratio <= target or chosen == (1 if one < two else 2)
                    missed += [] if is_met else [f"{name}, {load}"]
                    print(f"{load} {name:26} {chosen:7} {ours:8.1f} {one:9.1f} {two:9.1f}  {ratio:.2f}", flush=True)
    sys.exit(f"missed: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
