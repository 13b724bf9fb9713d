"""Fashion-MNIST in WebDataset shards that are sorted by class: streamed, and shuffled whole in memory."""

import argparse
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.quality.training import trained
from benchmarks.setting import fashion, spread
from benchmarks.speed.streaming.files import tar_shards
from paceline_trainers.data.streaming.image_formats import FOLDER
from tests.trainers.shards import png

NARROW = 16
"""The usual window holds all of so small a set. This one holds an eighth, as if the set were far larger."""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
parser.add_argument("--network", default="cnn")
parser.add_argument("--epochs", type=int, default=3)
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as scratch:
    for split, shards in (("train", 20), ("t10k", 2)):
        (images, labels), folder = fashion(split), Path(scratch, split)
        folder.mkdir()
        order = np.argsort(labels, kind="stable")
        for name, content in tar_shards("png", list(map(png, images[order])), labels[order], shards):
            (folder / name).write_bytes(content)
    ways = {"in memory": None, "streamed": FOLDER.lanes, f"streamed in windows of {NARROW} blocks": NARROW}
    for way, lanes in ways.items():
        scores = []
        for seed in arguments.seeds:
            data = {"train": Path(scratch, "train"), "validation": Path(scratch, "t10k"), "stream": bool(lanes)}
            trainer = {"kind": "supervised", "network": arguments.network}
            spec = {"trainer": trainer, "data": data, "epochs": arguments.epochs, "seed": seed}
            with mock.patch.dict(vars(FOLDER), lanes=lanes):
                done = trained(spec, Path(scratch, f"{seed}-{lanes}"), "latest")
            scores.append((done.model.predict(data["validation"]) == np.sort(labels)).mean())
        print(*(line for line in done.printed.splitlines() if line.startswith("Streaming")))
        print(f"accuracy {way}: {spread(scores, 4)}", flush=True)
