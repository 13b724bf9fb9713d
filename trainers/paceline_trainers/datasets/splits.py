"""Holds out validation rows."""

import numpy as np

from paceline_trainers.datasets.cache import NumpyArray
from paceline_trainers.engine.randomness import permutation


def split_rows(rows: int, fraction: float, seed: int, labels: NumpyArray | None) -> tuple[NumpyArray, NumpyArray]:
    """Training and validation rows, shuffled. With `labels`, each class gives its share and keeps a row."""
    order = permutation(rows, seed, "split").numpy()
    classes = np.zeros(rows, int) if labels is None else np.unique(labels, return_inverse=True)[1]
    order = order[np.argsort(classes[order], kind="stable")]
    # Taking every n-th row of that order gives each class its share, to within one row.
    held = np.diff(np.floor(np.arange(rows + 1) * fraction + 0.5)) > 0
    starts = np.flatnonzero(np.diff(classes[order], prepend=-1))
    held[starts[np.logical_and.reduceat(held, starts)]] = False
    return np.sort(order[~held]), np.sort(order[held])
