"""Trains each routing method with every default on 20 customers, and scores it on 1,000 fixed instances.

With --instances, also reports its gap to the best known solution of each VRPLIB file that has a .sol beside it.
"""

import argparse
import json
import re
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from paceline.errors import PacelineError
from paceline.formats.instances import Instance, Solution
from paceline_trainers import load, train
from paceline_trainers.families.routing.solver import instances_at


def fixed_instances():
    """Drawn as the papers draw them, and without the trainer's own generator."""
    random = np.random.default_rng(1234)
    places, demands = random.random((1000, 21, 2)), random.integers(1, 10, (1000, 21)) * (np.arange(21) > 0)
    return [Instance("uniform", *each, capacity=30) for each in zip(places, demands, strict=True)]


def gaps(model, folder):
    for file in sorted(folder.glob("*.vrp")):
        try:
            (instance,) = instances_at(file)
        except PacelineError as refusal:
            print(f"refused: {refusal}")
            continue
        text = file.with_suffix(".sol").read_text()
        routes = [list(map(int, stops.split())) for stops in re.findall(r"Route #\d+:(.*)", text)]
        published, ours = float(re.search(r"(?i)cost:? +([\d.]+)", text)[1]), Solution(instance, routes).cost
        costs = {search: model.solve(instance, search).cost for search in ("greedy", "symmetries", "sample")}
        found = ", ".join(f"{search} {cost:g} (+{cost / published - 1:.1%})" for search, cost in costs.items())
        print(f"{instance.name}: the best known costs {ours:g} here and {published:g} as published; {found}")


def measure(method, arguments, out):
    started = time.process_time()
    trainer = {"kind": "routing", "method": method} | arguments.spec.get("trainer", {})
    model = load(train(arguments.spec | {"trainer": trainer}, out, resume=True))
    minutes, instances = (time.process_time() - started) / 60, fixed_instances()
    seen = model.spec.epochs * model.spec.trainer.instances_per_epoch
    print(f"{method}: {seen:,.0f} instances in {minutes:.1f} minutes of CPU")
    for search in ("greedy", "symmetries"):
        print(f"{method}, {search}: {statistics.fmean(model.solve(each, search).cost for each in instances):.3f}")
    if arguments.instances:
        gaps(model, arguments.instances)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=["pomo", "dynamic_attention"])
    parser.add_argument("--instances", type=Path, help="a folder of .vrp and .sol files")
    parser.add_argument("--spec", type=json.loads, default={}, help="fields to set, as JSON")
    parser.add_argument("--out", type=Path, help="a folder in which to keep the checkpoints")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        for method in arguments.methods:
            measure(method, arguments, Path(arguments.out or folder, method))
