"""`lr: auto` against a grid of seven rates on Fashion-MNIST, and what the survey costs."""

import argparse
from datetime import datetime

from benchmarks.setting import FASHION, embedded
from tests.harness.results import train

GRIDS = {"Adam": (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1), "SGD": (1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1)}
EPOCHS = {"mlp": 10, "cnn": 2}


def spec(network, optimizer, rate, **more):
    return {
        "trainer": {"kind": "supervised", "network": network},
        "data": {"train": f"{FASHION}/train-*", "validation": f"{FASHION}/t10k-*"},
        "optimizer": {"name": optimizer, "lr": rate},
        "epochs": EPOCHS[network],
        **more,
    }


def accuracy(job):
    """A job that diverged counts as 0. Any other failure is the benchmark's."""
    assert job["state"] == "succeeded" or job["error"]["kind"] == "diverged", job["error"]
    return job["metrics"]["val/accuracy"] if job["state"] == "succeeded" else 0.0


def quality(client, network, optimizer):
    queued = [client.submit(spec(network, optimizer, rate)) for rate in ("auto", *GRIDS[optimizer])]
    auto, *grid = (client.wait(job["id"], 7200) for job in queued)
    cells = ", ".join(f"{job['spec']['optimizer']['lr']:g}: {accuracy(job):.4f}" for job in grid)
    chosen, gap = auto["spec"]["optimizer"]["lr"], accuracy(auto) - max(map(accuracy, grid))
    print(f"{network}, {optimizer}: auto, {chosen:g}: {accuracy(auto):.4f} ({gap:+.4f}); grid {cells}", flush=True)


def seconds(job):
    return (datetime.fromisoformat(job["finished_at"]) - datetime.fromisoformat(job["created_at"])).total_seconds()


def cost(client, network):
    """Each from POST to `succeeded`, alone on the machine."""
    train(client, spec(network, "Adam", 1e-3, epochs=0.01))  # decodes the data into the worker's cache
    surveys = [seconds(train(client, spec(network, name, "auto", survey={"only": True}))) for name in GRIDS]
    job = seconds(train(client, spec(network, "SGD", 0.01, epochs=10), 3600))  # SGD is the quicker
    print(f"{network}: the longer survey {max(surveys):.1f} s, ten epochs {job:.1f} s: {max(surveys) / job:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["quality", "cost"])
    measure = parser.parse_args().measure
    with embedded() as service:
        for network in EPOCHS:
            if measure == "cost":
                cost(service.client, network)
            for optimizer in GRIDS if measure == "quality" else ():
                quality(service.client, network, optimizer)
