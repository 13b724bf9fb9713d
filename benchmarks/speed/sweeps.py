"""Sweeps: what halving saves and loses, what faults change, and a thousand trials."""

import argparse
import random
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.setting import embedded, fashion, memory
from tests.e2e.specs import WINE, digits
from tests.harness.processes import until
from tests.harness.results import result_of, train

CPU = ("--accelerator", "cpu")
SPACE = {"optimizer.lr": {"min": 1e-5, "max": 1e-1, "log": True}, "batch_size": [64, 128, 256]}
PLAIN = {"early_stopping": False, "ema_decay": None, "optimizer": {"args": {"weight_decay": 0.01}}}
"""A table's trial trains as one on images does, so that only halving saves epochs."""


def finished(client, sweep_id):
    sweep = client.wait(sweep_id, 3600)
    assert sweep["state"] == "succeeded", sweep["error"]
    return sweep


def epochs_of(client, sweep):
    return sum(len(client.metrics(job)) for trial in sweep["trials"] for job in trial["jobs"])


def halving(arguments):
    """Random search, so that both sweeps have the same 27 trials."""
    with tempfile.TemporaryDirectory() as folder, embedded(*CPU) as service:
        for name in arguments.data:
            spec, metric = {"trainer": {"kind": "supervised"}, "epochs": 9}, "val/accuracy"
            if name == "fashion":
                pixels, labels = fashion("train")
                np.savez(path := Path(folder, "fashion.npz"), x=pixels[: arguments.rows], y=labels[: arguments.rows])
                spec |= {"trainer": {"kind": "supervised", "network": "mlp"}, "data": {"train": path}}
            else:
                path, target, metric = name.split(":")
                spec["data"] = {"train": Path(path).resolve(), "target": target}
                spec |= PLAIN
            spec["data"]["validation_fraction"] = 0.2
            options = {"parameters": SPACE, "trials": 27, "search": "random", "metric": metric}
            for more in ({"halving": {"min_epochs": 1, "factor": 3}}, {}):
                sweep = finished(service.client, service.client.submit(spec | {"sweep": options | more})["id"])
                epochs = epochs_of(service.client, sweep)
                result = f"{epochs} epochs; trial {sweep['best_trial']} has {sweep['best_value']:.4f}"
                print(f"{Path(name).name}, {'halving' if more else 'in full'}: {result}", flush=True)


def faults(arguments):
    spec = digits(epochs=9) | {"sweep": {"parameters": SPACE, "trials": 27, "halving": True}}
    outcomes, chance = {}, random.Random(0)
    for label, devices, kills in (
        ("one device", 1, ()),
        ("two devices", 2, ()),
        ("killed three times", 2, (5, 20, 27)),
    ):
        with embedded(*CPU, "--devices", devices) as service:
            sweep_id = service.client.submit(spec)["id"]
            for count in kills:
                until(lambda count=count, of=sweep_id: len(service.client.sweep(of)["trials"]) >= count, 600)
                time.sleep(chance.uniform(0, 0.5))
                service.process.kill()
                service.start()
            sweep = finished(client := service.client, sweep_id)
            bits = result_of(client, sweep["best_job"])
            again = result_of(client, train(client, client.job(sweep["best_job"])["spec"])["id"])
            lost = sum(each["outcome"] == "vanished" for job in client.jobs() for each in client.attempts(job["id"]))
        outcomes[label] = [(each["parameters"], each["values"], each["state"]) for each in sweep["trials"]], bits
        same = outcomes[label] == outcomes["one device"]
        print(f"{label}: trial {sweep['best_trial']} wins; {lost} attempts lost; the same as on one device: {same}")
        print(f"  its spec as a plain job gives its bits: {again == bits}", flush=True)


def thousand(arguments):
    spec = WINE | {"trainer": {"kind": "supervised", "network": {"name": "mlp", "hidden": [4]}}}
    with embedded(*CPU) as service:
        client, began = service.client, time.monotonic()
        sweep_id = client.submit(spec | {"sweep": {"parameters": SPACE, "trials": 1000}})["id"]
        for count in (100, 250, 500, 750, 1000):
            until(lambda count=count: client.sweeps()[0]["counts"].get("succeeded", 0) >= count, 1800, pause=1)
            megabytes = memory(service.process.popen.pid, "VmRSS")
            print(f"{count} trials: {time.monotonic() - began:.0f} s, {megabytes:.0f} MB", flush=True)
        trials, jobs = finished(client, sweep_id)["trials"], client.jobs()
        assert sorted(job for trial in trials for job in trial["jobs"]) == sorted(job["id"] for job in jobs)
        print(f"{len(trials)} trials, {len(jobs)} jobs, {sum(job['attempt'] for job in jobs)} attempts")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=["halving", "faults", "thousand"])
    parser.add_argument("data", nargs="*", default=["fashion"], help="for halving: fashion, or FILE:TARGET:METRIC")
    parser.add_argument("--rows", type=int, default=60_000, help="of Fashion-MNIST")
    given = parser.parse_args()
    globals()[given.row](given)
