"""What `deterministic` costs: the time of a job's last epoch, against that with the defaults."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.setting import embedded, spread
from benchmarks.speed.race.throughput import CNN, MLP, RESNET_18, classifier
from benchmarks.speed.race.track import Track
from tests.harness.results import train

NETWORKS = {"cpu": ((MLP, 38_400), (CNN, 2_304)), "cuda": ((MLP, 60_000), (RESNET_18, 20_000))}
"""With the rows for an epoch of about a second."""
SWITCHES = {"defaults": {}, "deterministic: false": {"deterministic": False}}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=9)
    turns = parser.parse_args().turns
    with tempfile.TemporaryDirectory() as folder, embedded() as service:
        client, accelerator = service.client, service.client.workers()[0]["accelerator"]
        track = Track(service, Path(folder), 0, noise=accelerator == "cuda")
        for network, rows in NETWORKS[accelerator]:
            spec, epochs = classifier(network, data=track.write_images(rows), epochs=2), defaultdict(list)
            for _ in range(turns):
                for name, switch in SWITCHES.items():
                    job = train(client, spec | switch, 600)
                    epochs[name].append([each["seconds"] for each in client.metrics(job["id"])])
            defaults = epochs.pop("defaults")
            for name, jobs in epochs.items():
                ratios = [job[-1] / default[-1] for job, default in zip(jobs, defaults, strict=True)]
                print(f"{network['name']}, {name}: {spread(ratios)} times as long")
