"""Splits a dataset's rows as the spec's `data.split` asks, and says how."""

import numpy as np

from paceline.formats.streams import DataError
from paceline.spec import JobSpec
from paceline.spec.data import SplitSpec
from paceline_trainers.datasets import splits
from paceline_trainers.datasets.cache import Decoded, NumpyArray
from paceline_trainers.datasets.cells import TEXT_GAPS, spelling
from paceline_trainers.datasets.loading import DataContext
from paceline_trainers.datasets.spellings import code
from paceline_trainers.datasets.tables import Table, row_of_table


def split_column(table: Table, name: str, split: SplitSpec) -> Decoded:
    """Each row's time, or a number for its group."""
    if split.group:
        # Spellings are merged more freely than elsewhere, and all gaps are one group: a larger group cannot leak.
        codes, words = table.words(name)
        keys = [
            "" if word.lower() in TEXT_GAPS else spelling(code(word)).casefold().lstrip("0") + "." for word in words
        ]
        numbers = {key: number for number, key in enumerate(sorted(set(keys)))}
        return Decoded(np.array([numbers[key] for key in keys])[codes], table.origin(name))
    position, column = table.usable(name)
    if column.kind not in ("date", "number"):
        raise DataError(f"{table.origin(name)} is data.split.time, and must hold dates or numbers")
    values = np.array(table.values[:, position])
    if column.kind == "date":
        values = (values * 1e6).round().astype("datetime64[us]")
    return Decoded(values, table.origin(name), place=row_of_table)


def hold_out(
    spec: JobSpec, rows: int, labels: NumpyArray | None, by: Decoded | None, context: DataContext
) -> tuple[NumpyArray, NumpyArray]:
    """The training rows and the validation rows. `by` has each row's group or time."""
    split, fraction = spec.data.split or SplitSpec(), spec.data.validation_fraction or 0.0
    seed = spec.seed if split.seed is None else split.seed
    if by and by.values.shape != (rows,):
        raise DataError(
            f"{by.origin} has the shape {by.values.shape}; data.split needs one value for each of {rows:,} rows"
        )
    if by and split.time:
        held = _latest(by, fraction, context)
    elif by:
        held = _groups(by, split, fraction, seed, labels, context)
    elif split.folds:
        if rows < split.folds:
            raise DataError(f"data.split.folds is {split.folds}, and there are only {rows:,} rows")
        held = splits.folds_of_rows(rows, split.folds, seed, labels) == split.fold
        context.event(f"Held out fold {split.fold} of {split.folds}, counting from 0.")
    else:
        return splits.split_rows(rows, fraction, seed, labels)
    return np.flatnonzero(~held), np.flatnonzero(held)


def _groups(
    by: Decoded, split: SplitSpec, fraction: float, seed: int, labels: NumpyArray | None, context: DataContext
) -> NumpyArray:
    names, groups = np.unique(by.values, return_inverse=True)
    if len(names) < (needed := split.folds or 2):
        raise DataError(f"data.split needs at least {needed} groups, and {by.origin} has {len(names)}")
    if split.folds:
        held = np.asarray(splits.folds_of_groups(groups, split.folds, seed, labels) == split.fold)
    else:
        held = splits.hold_out_groups(groups, fraction, seed, labels)
    fold = f", as fold {split.fold} of {split.folds}, counting from 0" if split.folds else ""
    context.event(f'Held out {len(np.unique(groups[held])):,} of the {len(names):,} groups of "{split.group}"{fold}.')
    return held


def _latest(by: Decoded, fraction: float, context: DataContext) -> NumpyArray:
    times = by.values
    if times.dtype.kind in "US":
        raise DataError(f"{by.origin} is data.split.time, and must hold numbers")
    if (gaps := np.isnan(times)).any():
        where = f"{gaps.sum():,} gaps; the first is in {by.where(int(gaps.argmax()))}"
        raise DataError(f"{by.origin} is data.split.time, and has {where}. Fill them in, or remove those rows")
    if (times == times[0]).all():
        raise DataError(f"{by.origin} is data.split.time, and has only one value, so no row is later than another")
    held = splits.hold_out_latest(times, fraction)
    first = times[held].min()
    shown = np.datetime_as_string(first, "auto") if times.dtype.kind == "M" else f"{first:.15g}"
    context.event(f"Held out the latest {held.sum():,} rows, from {shown} on.")
    return held
