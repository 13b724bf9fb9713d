"""The rows that compare what is spent beside the steps. Each yields a name, ratios, a target and its direction."""

import time
from datetime import datetime

import psutil

from benchmarks.setting import cluster, spread
from benchmarks.speed.race.throughput import MLP, TWO, classifier
from benchmarks.speed.sweeps import SPACE, epochs_of, finished
from tests.e2e.commands import log
from tests.harness.compose import ROOT
from tests.harness.results import train


def start(name, track, turns, changes):
    """Our clock stops when the database knows that the ranks are ready, and theirs as soon as they are."""
    spec = classifier(MLP, data="builtin:wine", epochs=1, resources=TWO) | changes
    track.ours(spec)
    ours, torchrun = [], []
    for _ in range(3 * turns):
        time.sleep(1)
        job, run = track.ours(spec), track.theirs("first_step", ranks=2)
        ours.append(datetime.fromisoformat(job["first"]["started_at"]).timestamp() - job["posted"])
        torchrun.append(run["at"] - run["launched"])
    print(f"{name}: seconds {spread(ours, 3)}\n  torchrun: {spread(torchrun)}")
    yield f"{name}: torchrun / ours", [b / a for a, b in zip(ours, torchrun, strict=True)], 20, 1


def script_start(name, track, turns, changes):
    """From the submit to a script's first line. Ours also checks its code folder. The first job of each is left out."""
    arguments = ["-c", """import time; print('result {"at":', time.time())"""]
    spec, ours = {"command": ["python", *arguments], "code": ROOT / "examples/scripts/plain"} | changes, []
    for _ in range(3 * turns + 1):
        time.sleep(1)
        began = time.time()
        ours.append(float(log(track.client, train(track.client, spec)["id"])[0].split()[-1]) - began)
    theirs = track.theirs("with_ray", arguments=arguments, jobs=3 * turns + 1)["each"]
    print(f"{name}: seconds {spread(ours[1:], 3)}\n  Ray Jobs: {spread(theirs[1:])}")
    yield f"{name}: seconds", ours[1:], 0.5, -1


def sweep(name, track, turns, changes, rows=12_000, trials=27, epochs=9):
    """Random search with halving by 3, two trials at a time, from the POST to the end."""
    options = {"parameters": SPACE, "trials": trials, "search": "random", "halving": True, "metric": "val/accuracy"}
    spec = classifier(MLP, data=track.write_images(rows), epochs=epochs, sweep=options) | changes
    shared, ratios = {"network": MLP, "trials": trials, "epochs": epochs}, []
    for _ in range(turns):
        began = time.time()
        ended = finished(track.client, track.client.submit(spec)["id"])
        runs = {
            "ours": {
                "seconds": time.time() - began,
                "epochs": epochs_of(track.client, ended),
                "best": ended["best_value"],
            }
        }
        runs["Ray Tune"] = track.theirs("with_tune", **shared)
        runs["Optuna in one process"] = track.theirs("bare_optuna", **shared)
        for who, run in runs.items():
            print(f"{name}: {who}: {run['seconds']:.1f} s, {run['epochs']} epochs, best {run['best']:.4f}", flush=True)
        ratios.append(runs["Ray Tune"]["seconds"] / runs["ours"]["seconds"])
    yield f"{name}: Ray Tune / ours", ratios, 1, 1


def checkpoint(name, track, turns, changes, saves=3):
    """The time for which the loop stands still. Ten steps leave the thread time to write."""
    network = {"name": "mlp", "hidden": [9610, 9610]}
    data = {"train": track.write_images(10_000)["train"], "validation_fraction": 0}
    spec = classifier(network, data=data, batch_size=100, epochs=saves / 10, checkpoint={"every_steps": 10}) | changes
    ours, theirs = [], []
    for _ in range(turns):
        ours.append((job := track.ours(spec))["progress"]["seconds"]["checkpoints"] / saves)
        theirs.append(track.theirs("saving", network=network, saves=saves)["seconds"])
    print(f"{name}: seconds {spread(ours)}; {job['parameters']:,} parameters\n  torch.save: {spread(theirs)}")
    yield f"{name} / torch.save", [a / b for a, b in zip(ours, theirs, strict=True)], 0.3, -1


def _mebibytes(*started):
    """The proportional set size, which counts shared pages once."""
    processes = [each for one in started for each in (psutil.Process(one.popen.pid), *one.descendants())]
    return sum(each.memory_full_info().pss for each in processes) / 2**20


def ray(name, track, turns, changes):
    track.service.process.kill()  # it would be charged with half of torch's pages
    ours, runs = [], []
    with cluster() as service:
        for _ in range(turns):
            runs.append(track.theirs("with_ray"))
            ours.append(_mebibytes(*service.apis, *service.workers.values()))
    theirs = [run["memory"] / 2**20 for run in runs]
    print(f"idle MiB: an API and a worker {spread(ours, 0)}")
    print(f"  Ray's head node: {spread(theirs, 0)}")
    print(f"  Ray Jobs with Ray Train, seconds to the first step: {spread([run['seconds'] for run in runs])}")
    yield "idle memory / Ray", [a / b for a, b in zip(ours, theirs, strict=True)], 1, -1


ROWS = {"start": start, "script-start": script_start, "sweep": sweep, "checkpoint": checkpoint, "ray": ray}
