"""The default CNN on Fashion-MNIST, 3 epochs on 2 ranks, embedded and on PostgreSQL + Redis + S3."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.setting import FASHION, cluster, embedded, fashion
from tests.harness.processes import clean_environment
from tests.harness.results import result_of, train
from tests.harness.services import paceline

SPEC = {
    "trainer": {"kind": "supervised", "network": {"name": "cnn"}},
    "data": {"train": "fashion-train", "validation": "fashion-test"},
    "epochs": 3,
    "resources": {"devices": 2},
}


def measure(label, client):
    client.upload(FASHION / "train-*", "fashion-train")
    client.upload(FASHION / "t10k-*", "fashion-test")
    job = train(client, SPEC, seconds=1800)
    with tempfile.TemporaryDirectory() as folder:
        client.download(job["id"], folder, "latest")
        out = Path(folder, "predictions.csv")
        paceline(
            "predict", folder, FASHION / "t10k-images-idx3-ubyte.gz", "--out", out, environment=clean_environment()
        )
        predicted = (np.loadtxt(out, delimiter=",", skiprows=1, usecols=0) == fashion("t10k")[1]).mean()
    print(f"{label}: reported accuracy {job['metrics']['val/accuracy']:.4f}, predicted {predicted:.4f}")
    return result_of(client, job["id"])


if __name__ == "__main__":
    with embedded() as service:
        first = measure("embedded", service.client)
    with cluster() as service:
        second = measure("PostgreSQL + Redis + S3", service.client)
    print("the two runs have", "the same bits" if first == second else "DIFFERENT BITS")
