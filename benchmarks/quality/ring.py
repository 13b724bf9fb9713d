"""Each GAN and energy method, with every default, on a ring of eight Gaussians. 60 epochs on 20,000 points."""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import torch

from paceline_trainers import load, train

METHODS = {"non_saturating": "gan", "wgan_gp": "gan", "contrastive_divergence": "energy", "score_matching": "energy"}
CENTRES = 2 * np.stack([np.cos(np.arange(8) * np.pi / 4), np.sin(np.arange(8) * np.pi / 4)], 1)
UNITS = [((1, 1), (0, 0)), ((1000, 1000), (50_000, -3000)), ((0.001, 20), (0, 100))]
"""For each seed, the two columns' scales and offsets."""


def ring(rows, spread, seed):
    random = np.random.default_rng(seed)
    return CENTRES[random.integers(8, size=rows)] + random.normal(0, spread, (rows, 2))


def judge(points, spread):
    """The share within three standard deviations of a mode, the rarest mode's share, and the spread about a mode."""
    distances = np.linalg.norm(points[:, None] - CENTRES, axis=2)
    nearest, mode = distances.min(1), distances.argmin(1)
    near = nearest < 3 * spread
    # The median distance of a 2-D Gaussian is sqrt(2 ln 2) standard deviations.
    ratio = np.median(nearest) / np.sqrt(2 * np.log(2)) / spread
    return near.mean(), np.bincount(mode[near], minlength=8).min() / len(points), ratio


def measure(method, seed, spread, more):
    scale, offset = UNITS[seed % len(UNITS)]
    with tempfile.TemporaryDirectory() as folder:
        table, out = Path(folder, "ring.csv"), Path(folder, "out")
        np.savetxt(table, ring(20_000, spread, seed) * scale + offset, "%.12f", ",", header="u,v", comments="")
        trainer = {"kind": METHODS[method], "method": method} | more.get("trainer", {})
        with contextlib.redirect_stdout(io.StringIO()):
            train({"data": table, "epochs": 60, "seed": seed} | more | {"trainer": trainer}, out)
        for which in ("best", "latest"):
            rows = (model := load(out / which)).sample(5000)
            near, rarest, ratio = judge((np.column_stack([rows["u"], rows["v"]]) - offset) / scale, spread)
            found = f"{near:.1%} near a mode, the rarest has {rarest:.1%}, {ratio:.2f} of the data's spread"
            print(f"{method}, seed {seed}, {which} (epoch {model.manifest.epoch}): {found}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=list(METHODS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--spread", type=float, default=0.05, help="of each Gaussian; the ring's radius is 2")
    parser.add_argument("--spec", type=json.loads, default={}, help="fields to set, as JSON")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for method in arguments.methods:
        for seed in arguments.seeds:
            measure(method, seed, arguments.spread, arguments.spec)
