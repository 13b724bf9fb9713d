"""Ray Tune with ASHA. Ray's own start is not counted, as our worker's is not. It is run in namespaces of its own."""

import json
import subprocess
import sys
import time

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler

ARGUMENTS = sys.argv[:2]
options = json.loads(ARGUMENTS[1])


def trial(config):
    sys.argv = ARGUMENTS
    from benchmarks.speed.race.peers.tuning import accuracies

    for accuracy in accuracies(**config):
        tune.report({"accuracy": accuracy})


subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=f"{options['data']}/r")
began = time.perf_counter()
results = tune.Tuner(
    trial,
    param_space={"lr": tune.loguniform(1e-5, 1e-1), "batch_size": tune.choice([64, 128, 256])},
    tune_config=tune.TuneConfig(
        metric="accuracy",
        mode="max",
        num_samples=options["trials"],
        reuse_actors=True,  # or each trial would start a process, and import torch
        scheduler=ASHAScheduler(max_t=options["epochs"], grace_period=1, reduction_factor=3),
    ),
    run_config=tune.RunConfig(storage_path=f"{options['data']}/tune", verbose=0),
).fit()
seconds, epochs = time.perf_counter() - began, sum(each.metrics["training_iteration"] for each in results)
best = results.get_best_result().metrics["accuracy"]
print(f"\nresult {json.dumps({'seconds': seconds, 'epochs': epochs, 'best': best})}")
