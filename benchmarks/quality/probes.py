"""Each contrastive and multi-view method against raw pixels and its untrained encoder, with ten labels a class.

Training sees no label, and the last checkpoint is judged: by scikit-learn's logistic regression on held-out rows, as
the mean over twenty draws of the labels.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import sklearn.datasets
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

from benchmarks.quality.training import trained
from benchmarks.setting import fashion
from paceline_trainers.families import FAMILIES

METHODS = dict.fromkeys(["simclr", "moco", "byol", "simsiam", "barlow"], "contrastive")
METHODS |= dict.fromkeys(["mib", "infomax", "dvib"], "multiview")
DRAWS = 20


def digits():
    data = sklearn.datasets.load_digits()
    x, x_test, y, y_test = train_test_split(data.images.astype(np.uint8), data.target, test_size=0.3, random_state=0)
    return x, y, x_test, y_test


def fashion_mnist():
    return (*fashion("train"), *fashion("t10k"))


def probe(embed, x, y, x_test, y_test, labels=10):
    """The features are scaled as a whole, so that raw rows and embeddings of any size meet the same penalty."""
    random, asked, scores = np.random.default_rng(0), embed(x_test), []
    for _ in range(DRAWS):
        rows = np.concatenate([random.choice(np.flatnonzero(y == each), labels, False) for each in np.unique(y)])
        taught = embed(x[rows])
        centre, scale = taught.mean(0), (taught - taught.mean(0)).std()
        classifier = LogisticRegression(max_iter=1000).fit((taught - centre) / scale, y[rows])
        scores.append(classifier.score((asked - centre) / scale, y_test))
    return np.mean(scores)


def raw(rows):
    return rows.reshape(len(rows), -1).astype(np.float32)


def measure(method, data, more):
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "x.npy"), data[0])
        trainer = {"kind": METHODS[method], "method": method} | more.get("trainer", {})
        spec = {"data": {"train": path, "validation_fraction": 0}} | more | {"trainer": trainer}
        model, _, seconds = trained(spec, Path(folder, "out"), "latest")
    minutes, after = seconds / 60, probe(model.predict, *data)
    torch.manual_seed(0)
    model.trainer = FAMILIES[trainer["kind"]].build(model.spec.trainer, model.data)
    before = probe(model.predict, *data)
    print(f"{method}: {after:.3f}, untrained {before:.3f}; {minutes:.1f} minutes of CPU {more or ''}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=["digits", "fashion"])
    parser.add_argument("methods", nargs="*", default=list(METHODS))
    parser.add_argument("--spec", type=json.loads, default={}, help="fields to set, as JSON")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    chosen = digits() if arguments.data == "digits" else fashion_mnist()
    print(f"raw pixels: {probe(raw, *chosen):.3f}", flush=True)
    for name in arguments.methods:
        measure(name, chosen, arguments.spec)
