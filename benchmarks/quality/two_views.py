"""`mib` on the example's two instruments, against the raw first view, with one label a class.

Each seed is another table of 2,000 rows. Training sees no label, and 2,000 further rows are asked about.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.preprocessing import StandardScaler

from benchmarks.quality.probes import probe, trained
from examples.representation.make_data import measurements

ROWS = 2000

if __name__ == "__main__":
    torch.set_num_threads(1)
    for seed in range(3):
        first, second, classes = measurements(2 * ROWS, seed)
        with tempfile.TemporaryDirectory() as folder:
            np.savez(path := Path(folder, "views.npz"), first=first[:ROWS], second=second[:ROWS])
            data = {"train": path, "views": ["first", "second"]}
            model = trained({"trainer": {"kind": "multiview"}, "data": data, "epochs": 100}, folder)
        split = first[:ROWS], classes[:ROWS], first[ROWS:], classes[ROWS:]
        before, after = (probe(each, *split, 1) for each in (StandardScaler().fit(split[0]).transform, model.predict))
        print(f"seed {seed}: mib {after:.3f}, the raw view {before:.3f}", flush=True)
