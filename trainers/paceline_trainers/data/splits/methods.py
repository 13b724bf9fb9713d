"""Holds out validation rows: at random, by lot, by fold, by group or by time."""

import heapq
import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.splits.fingerprints import mixed
from paceline_trainers.engine.randomness import derive_seed, permutation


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


def _classes_of_groups(
    groups: NumpyArray, labels: NumpyArray | None, earlier: Sequence[str] = ()
) -> tuple[NumpyArray, list[str]]:
    """Each group's class, which is that of its rarest row, and the classes from the rarest. Those `earlier` lead."""
    if labels is None:
        return np.zeros(groups.max() + 1, int), [""]
    names, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    places = {name: at for at, name in enumerate(earlier)}
    order = np.lexsort([counts, np.array([places.get(str(name), len(places)) for name in names])])
    rarest = np.full(groups.max() + 1, len(counts))
    np.minimum.at(rarest, groups, np.argsort(order)[classes])
    return rarest, list(map(str, names[order]))


def _groups_in_order(groups: NumpyArray, seed: int, labels: NumpyArray | None) -> tuple[NumpyArray, NumpyArray]:
    """The groups, shuffled within their classes, and their sizes."""
    sizes = np.bincount(groups)
    return _shuffled_by_class(len(sizes), seed, _classes_of_groups(groups, labels)[0])[0], sizes


class Lottery:
    """Rows with one key draw one lot, between 0 and 1, from the key and the seed. A class's lowest lots are held out.

    So a row's side does not depend on its place, and with the same cutoffs it does not depend on the other rows.
    """

    def __init__(
        self, keys: NumpyArray, fraction: float, seed: int, labels: NumpyArray | None, earlier: Sequence[str] = ()
    ) -> None:
        """`earlier` are the classes of earlier cutoffs, whose order keeps a group of several in the same one."""
        distinct, self._groups, self._sizes = np.unique(keys, return_inverse=True, return_counts=True)
        self._fraction, self._lots = fraction, (mixed(distinct ^ np.uint64(derive_seed(seed, "split"))) >> 11) / 2**53
        classes, names = _classes_of_groups(self._groups, labels, earlier)
        order = np.lexsort([self._lots, classes])
        starts = np.flatnonzero(np.diff(classes[order], prepend=-1)).tolist()
        self._by_class = {names[classes[order[at]]]: order[at:end] for at, end in pairwise([*starts, len(order)])}
        self._free = self._sizes <= max(
            1, 1.5 * fraction * len(keys)
        )  # a larger group would be far more than was asked

    def _candidates(self, groups: NumpyArray) -> NumpyArray:
        """Each class keeps a group to train on."""
        return groups[self._free[groups]][: len(groups) - 1]

    def cutoffs(self) -> dict[str, float]:
        """Those that hold out each class's share of the rows, as nearly as the sizes of the groups allow."""
        cutoffs, seen, taken = {}, 0, 0
        for name, groups in self._by_class.items():
            seen += int(self._sizes[groups].sum())
            candidates = self._candidates(groups)
            sizes, owed = self._sizes[candidates], math.floor(seen * self._fraction + 0.5) - taken
            held = candidates[np.cumsum(sizes) - sizes / 2 <= owed]
            taken += int(self._sizes[held].sum())
            # Any cutoff between the two sides gives this split. The one nearest the fraction suits rows that are added.
            low, high = (
                self._lots[held].max(initial=-1.0),
                self._lots[groups[self._free[groups]][len(held) :]].min(initial=1.0),
            )
            cutoffs[name] = float(np.clip(self._fraction, np.nextafter(low, 1), high))
        return cutoffs

    def held(self, cutoffs: Mapping[str, float]) -> NumpyArray:
        """Whether each row is held out."""
        held = np.zeros(len(self._lots), bool)
        for name, groups in self._by_class.items():
            candidates = self._candidates(groups)
            held[candidates] = self._lots[candidates] < cutoffs[name]
        return np.asarray(held[self._groups])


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


def folds_of_times(times: NumpyArray, folds: int) -> NumpyArray:
    """Each row's fold, which is a stretch of time. Rows of the same time stay together."""
    return np.asarray(np.searchsorted(np.sort(times), times) * folds // len(times))
