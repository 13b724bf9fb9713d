"""Holds out validation rows: at random, by fold, by group or by time."""

import heapq

import numpy as np

from paceline_trainers.datasets.cache import NumpyArray
from paceline_trainers.engine.randomness import permutation


def _shuffled_by_class(rows: int, seed: int, labels: NumpyArray | None) -> tuple[NumpyArray, NumpyArray]:
    order = permutation(rows, seed, "split").numpy()
    classes = np.zeros(rows, int) if labels is None else np.unique(labels, return_inverse=True)[1]
    return order[np.argsort(classes[order], kind="stable")], classes


def split_rows(rows: int, fraction: float, seed: int, labels: NumpyArray | None) -> tuple[NumpyArray, NumpyArray]:
    """Training and validation rows, shuffled. With `labels`, each class gives its share and keeps a row."""
    order, classes = _shuffled_by_class(rows, seed, labels)
    # Taking every n-th row of that order gives each class its share, to within one row.
    held = np.diff(np.floor(np.arange(rows + 1) * fraction + 0.5)) > 0
    starts = np.flatnonzero(np.diff(classes[order], prepend=-1))
    held[starts[np.logical_and.reduceat(held, starts)]] = False
    return np.sort(order[~held]), np.sort(order[held])


def folds_of_rows(rows: int, folds: int, seed: int, labels: NumpyArray | None) -> NumpyArray:
    """Each row's fold. The folds differ by at most one row, in all and of each class."""
    order, _ = _shuffled_by_class(rows, seed, labels)
    return np.asarray(np.argsort(order) % folds)


def _groups_in_order(groups: NumpyArray, seed: int, labels: NumpyArray | None) -> tuple[NumpyArray, NumpyArray]:
    """The groups, shuffled within their classes, and their sizes. A group has the class of its rarest row."""
    sizes = np.bincount(groups)
    rarest = np.zeros(len(sizes), int)
    if labels is not None:
        _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
        rarest += len(counts)
        np.minimum.at(rarest, groups, np.argsort(np.argsort(counts, kind="stable"))[classes])
    return _shuffled_by_class(len(sizes), seed, rarest)[0], sizes


def hold_out_groups(groups: NumpyArray, fraction: float, seed: int, labels: NumpyArray | None) -> NumpyArray:
    """Whether each row is held out. `groups` numbers two or more groups from 0, and each side gets at least one."""
    order, sizes = _groups_in_order(groups, seed, labels)
    held, owed = np.zeros(len(sizes), bool), 0.0
    most = 1.5 * fraction * len(groups)  # one large group would take far more than was asked for
    for group, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        owed += fraction * size
        if size <= most and owed >= size / 2:
            held[group], owed = True, owed - size
    if not held.any():
        held[order[sizes[order].argmin()]] = True
    if held.all():
        held[order[sizes[order].argmax()]] = False
    return np.asarray(held[groups])


def folds_of_groups(groups: NumpyArray, folds: int, seed: int, labels: NumpyArray | None) -> NumpyArray:
    """Each row's fold. A group goes to the fold with the fewest rows so far, and the large groups go first."""
    order, sizes = _groups_in_order(groups, seed, labels)
    order = order[np.argsort(-(sizes[order] * 4 * folds // len(groups)), kind="stable")]
    chosen, filled = np.zeros(len(sizes), int), [(0, fold) for fold in range(folds)]
    for group, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        rows, chosen[group] = filled[0]
        heapq.heapreplace(filled, (rows + size, filled[0][1]))
    return np.asarray(chosen[groups])


def hold_out_latest(times: NumpyArray, fraction: float) -> NumpyArray:
    """Whether each row is held out. `times` has two or more values, and rows of the same time stay together."""
    distinct, counts = np.unique(times, return_counts=True)
    later = len(times) - np.cumsum(counts)[:-1]
    return np.asarray(times > distinct[np.abs(later - fraction * len(times)).argmin()])
