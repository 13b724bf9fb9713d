"""What the service costs: a tiny job's latency, and an MLP job against a plain DataLoader loop."""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.setting import FASHION, cluster, embedded, fashion, spread
from tests.e2e.specs import WINE
from tests.harness.results import train

EPOCHS = 3
TURNS = 5
MLP = {
    "trainer": {"kind": "supervised", "network": {"name": "mlp"}},
    "data": {"train": f"{FASHION}/train-*", "validation": f"{FASHION}/t10k-*"},
    "epochs": EPOCHS,
    "schedule": "constant",
    "resources": {"accelerator": "cpu"},
}


def timed(call, *arguments):
    began = time.perf_counter()
    result = call(*arguments)
    return time.perf_counter() - began, result


def plain_loop(training, validation):
    """The same network, batch, optimizer and validation. Its data is scaled and in memory before the clock starts."""
    network = nn.Sequential(
        nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    optimizer = torch.optim.AdamW(network.parameters(), lr=0.002)
    for _ in range(EPOCHS):
        for images, labels in DataLoader(training, batch_size=128, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images), labels).backward()
            optimizer.step()
        with torch.no_grad():
            batches = DataLoader(validation, batch_size=128)
            correct = sum((network(images).argmax(1) == labels).sum().item() for images, labels in batches)
    return correct / len(validation)


def latency(label, client):
    first, *warm = (timed(train, client, WINE)[0] for _ in range(21))
    print(f"wine, POST to succeeded, {label}: first job {first:.2f} s; then {spread(warm)}")


def throughput(client):
    torch.set_num_threads(client.workers()[0]["threads"])
    sets = [
        TensorDataset((torch.tensor(x) - 73.0) / 90, torch.tensor(y).long()) for x, y in map(fashion, ("train", "t10k"))
    ]
    spec = client.dry_run(MLP)
    train(client, spec | {"epochs": 0.1})  # decodes the data into the worker's cache
    ours, theirs = [], []
    for _ in range(TURNS):
        seconds, job = timed(train, client, spec)
        ours.append(EPOCHS * 60_000 / seconds)
        seconds, accuracy = timed(plain_loop, *sets)
        theirs.append(EPOCHS * 60_000 / seconds)
    print(f"MLP job, POST to succeeded, rows/s: {spread(ours, 0)}; accuracy {job['metrics']['val/accuracy']:.3f}")
    print(f"plain DataLoader loop, rows/s: {spread(theirs, 0)}; accuracy {accuracy:.3f}")
    print(f"ratio: {spread([a / b for a, b in zip(ours, theirs, strict=True)])}")


if __name__ == "__main__":
    with embedded() as service:
        latency("embedded", service.client)
        throughput(service.client)
    with cluster() as service:
        latency("PostgreSQL + Redis + S3", service.client)
