"""What `deterministic` costs: the time of a job's last epoch, against that with the defaults."""

import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.setting import embedded, spread
from benchmarks.speed.race.throughput import CNN, MLP, classifier
from benchmarks.speed.race.track import Track
from tests.harness.results import train

NETWORKS = ((MLP, 38_400), (CNN, 2_304))
"""With the rows for an epoch of about a second."""
SWITCHES = {"defaults": {}, "deterministic: false": {"deterministic": False}}
TURNS = 9

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, embedded() as service:
        client, track = service.client, Track(service, Path(folder), 0, noise=False)
        for network, rows in NETWORKS:
            spec, epochs = classifier(network, data=track.write_images(rows), epochs=2), defaultdict(list)
            for _ in range(TURNS):
                for name, switch in SWITCHES.items():
                    job = train(client, spec | switch, 600)
                    epochs[name].append([each["seconds"] for each in client.metrics(job["id"])])
            defaults = epochs.pop("defaults")
            for name, jobs in epochs.items():
                ratios = [job[-1] / default[-1] for job, default in zip(jobs, defaults, strict=True)]
                print(f"{network['name']}, {name}: {spread(ratios)} times as long")
