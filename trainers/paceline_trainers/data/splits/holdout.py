"""Splits a dataset's rows as the spec's `data.split` asks, or else in a way that does not leak, and says how."""

import json
from dataclasses import dataclass

import numpy as np

from paceline.formats.files.streams import DataError
from paceline.spec import JobSpec
from paceline.spec.data import DEFAULT_VALIDATION_FRACTION, SplitSpec
from paceline_trainers.data.cache import Decoded, NumpyArray
from paceline_trainers.data.description import Description, HeldOut, Streamed
from paceline_trainers.data.loading import DataContext
from paceline_trainers.data.splits import fingerprints, methods
from paceline_trainers.data.splits.ties import FEW, Ties
from paceline_trainers.data.tables.categories import code
from paceline_trainers.data.tables.cells import TEXT_GAPS, spelling
from paceline_trainers.data.tables.table import Table

ENOUGH_GROUPS = 20
"""Few groups give an uncertain score, however many rows they have. To get so many, up to a fifth is held out."""
OFTEN = 5
"""Fewer than `ENOUGH_GROUPS` different rows that recur so often on average are all the kinds there are, as of icons."""


def split_column(table: Table, name: str, split: SplitSpec) -> Decoded:
    """Each row's time, or a number for its group."""
    if split.group:
        # Spellings are merged more freely than elsewhere, and all gaps are one group: a larger group cannot leak.
        codes, words = table.words(name)
        keys = [
            "" if word.lower() in TEXT_GAPS else spelling(code(word)).casefold().lstrip("0") + "." for word in words
        ]
        numbers = {key: number for number, key in enumerate(sorted(set(keys)))}
        return Decoded(np.array([numbers[key] for key in keys])[codes], table.origin(name), names=list(numbers))
    position, column = table.usable(name)
    if column.kind not in ("date", "number"):
        raise DataError(f"{table.origin(name)} is data.split.time, and must hold dates or numbers")
    values = np.array(table.values[:, position])
    if column.kind == "date":
        values = (values * 1e6).round().astype("datetime64[us]")
    return Decoded(values, table.origin(name), place=table.place)


def picks_split(spec: JobSpec, context: DataContext) -> bool:
    """Whether the split is left to Paceline. A job that began with a plain shuffle goes on with it."""
    split = spec.data.split or SplitSpec()
    if split.random or split.column or spec.data.rules or not (split.folds or spec.data.validation_fraction):
        return False
    return not context.resumed or context.resumed.held_out is not None


def hold_out(
    spec: JobSpec,
    rows: int,
    labels: NumpyArray | None,
    by: Decoded | None,
    context: DataContext,
    ties: Ties | None = None,
    data: Description | None = None,
) -> tuple[NumpyArray, NumpyArray]:
    """The training rows and the validation rows. `data` gets a record of how they were picked.

    `by` has each row's group or time, if the spec names one. `ties` are for a job that `picks_split`.
    """
    split, fraction = spec.data.split or SplitSpec(), spec.data.validation_fraction or 0.0
    if by and by.values.shape != (rows,):
        raise DataError(
            f"{by.origin} has the shape {by.values.shape}; data.split needs one value for each of {rows:,} rows"
        )
    if not by and split.folds and rows < split.folds:
        raise DataError(f"data.split.folds is {split.folds}, and there are only {rows:,} rows")
    if not (split.folds or fraction):
        return np.arange(rows), np.arange(0)
    holder = _Holder(split, fraction, spec.seed if split.seed is None else split.seed, rows, labels, context)
    if by:
        held = holder.latest(by) if split.time else holder.groups(by)
    else:
        held = holder.picked(ties) if ties and not holder.follows_a_shuffle else holder.shuffled()
    holder.check_warm_start(data.streamed if data else None)
    if data:
        data.held_out = holder.record
    return np.flatnonzero(~held), np.flatnonzero(held)


@dataclass
class _Holder:
    """Each way to split gives whether each row is held out."""

    split: SplitSpec
    fraction: float
    seed: int
    rows: int
    labels: NumpyArray | None
    context: DataContext
    record: HeldOut | None = None
    keeps_lots: bool = False

    @property
    def follows_a_shuffle(self) -> bool:
        """Whether this is a warm start from a job that shuffled what seem to be the same rows, and so does so too."""
        if not (warm := self.context.warm) or warm.held_out:
            return False
        return warm.validation_rows > 0 and warm.train_rows + warm.validation_rows == self.rows

    def shuffled(self) -> NumpyArray:
        if folds := self.split.folds:
            held = methods.folds_of_rows(self.rows, folds, self.seed, self.labels) == self.split.fold
        else:
            held = np.isin(
                np.arange(self.rows), methods.split_rows(self.rows, self.fraction, self.seed, self.labels)[1]
            )
        self._tell(f"{held.sum():,} rows at random")
        return np.asarray(held)

    def groups(self, by: Decoded) -> NumpyArray:
        names, groups = np.unique(by.values, return_inverse=True)
        if len(names) < (needed := self.split.folds or 2):
            raise DataError(f"data.split needs at least {needed} groups, and {by.origin} has {len(names)}")
        keys = fingerprints.of_words(by.names[each] if by.names else str(each) for each in names.tolist())[groups]
        if self.split.folds:
            held = methods.folds_of_groups(groups, self.split.folds, self.seed, self.labels) == self.split.fold
        else:
            resumed = self.context.resumed
            plain = self.context.asked_rules or self.follows_a_shuffle or (resumed and not resumed.held_out)
            drawn = None if plain else self._by_lot(keys, f"group {self.split.group}".casefold())
            held = methods.hold_out_groups(groups, self.fraction, self.seed, self.labels) if drawn is None else drawn
        count = len(np.unique(groups[held]))
        self.record = self.record and self.record.model_copy(update={"groups": count})
        self._tell(f'{count:,} of the {len(names):,} groups of "{self.split.group}"')
        return np.asarray(held)

    def latest(self, by: Decoded) -> NumpyArray:
        times = by.values
        if times.dtype.kind in "US":
            raise DataError(f"{by.origin} is data.split.time, and must hold numbers")
        if (gaps := np.isnan(times)).any():
            where = f"{gaps.sum():,} gaps; the first is in {by.where(int(gaps.argmax()))}"
            raise DataError(f"{by.origin} is data.split.time, and has {where}. Fill them in, or remove those rows")
        if (times == times[0]).all():
            raise DataError(f"{by.origin} is data.split.time, and has only one value, so no row is later than another")
        held = methods.hold_out_latest(times, self.fraction)
        self._tell(f"the latest {held.sum():,} rows, from {_shown(times[held].min())} on")
        self.record = HeldOut(by="time", seed=self.seed, fraction=self.fraction)
        return held

    def picked(self, ties: Ties) -> NumpyArray:
        """The first way that the rows allow: by time, by what ties them, or each row by itself."""
        if ties.times and (held := self._stretch(ties.times.values)) is not None:
            which = "a stretch of" if self.split.folds else "the latest"
            why = f'The rows are a series in the order of "{ties.time_columns[0]}". If the model is not for later times'
            self._tell(f"{which} {held.sum():,} rows", f" {why}, set data.split: random.")
            return held
        distinct, groups = np.unique(ties.keys, return_inverse=True)
        by = f"group {ties.group}".casefold() if ties.group else "rows"
        are_kinds = not ties.group and len(distinct) < ENOUGH_GROUPS and OFTEN * len(distinct) <= self.rows
        are_tied = ties.together and not are_kinds and FEW <= len(distinct) < self.rows
        if are_tied and (held := self._together(ties.keys, groups, by)) is not None:
            assert self.record
            self.record.groups = len(np.unique(groups[held]))
            if ties.group:
                name = json.dumps(ties.group, ensure_ascii=False)
                advice = (
                    " It is an id that repeats, so the scores are for new ones. For known ones, set data.split: random."
                )
                self._tell(f"{self.record.groups:,} of the {len(distinct):,} groups of {name}", advice)
            else:
                copies = f" Equal rows stay on one side, and {self.rows - len(distinct):,} repeat an earlier one."
                self._tell(f"{held.sum():,} rows at random", f"{copies} For a plain shuffle, set data.split: random.")
            return held
        order = np.argsort(groups, kind="stable")
        earlier_copies = (np.arange(self.rows) - np.searchsorted(groups[order], groups[order]))[np.argsort(order)]
        keys = ties.keys + earlier_copies.astype(np.uint64)
        if self.split.folds or (held := self._by_lot(keys, "single rows" if are_tied else "rows")) is None:
            return self.shuffled()
        seen = f" There are only {len(distinct)} different rows, so the scores are for rows that training has seen."
        self._tell(f"{held.sum():,} rows at random", seen * (are_kinds and ties.together))
        return held

    def _stretch(self, times: NumpyArray) -> NumpyArray | None:
        """None if the times are too coarse, or if some class would have no row to train on."""
        if (times == times[0]).all():
            return None
        if folds := self.split.folds:
            numbers = methods.folds_of_times(times, folds)
            sides = [numbers == fold for fold in range(folds)]  # all are checked, so that all split alike
        else:
            sides = [methods.hold_out_latest(times, self.fraction)]
        most = min(self.rows - 1, 2.5 * self.rows * (1 / folds if folds else self.fraction))
        classes = np.zeros(self.rows, int) if self.labels is None else np.unique(self.labels, return_inverse=True)[1]
        counts = np.bincount(classes)
        for held in sides:
            lost = np.bincount(classes[~held], minlength=len(counts)) == 0
            if not 0 < held.sum() <= most or counts[lost].sum() > held.sum() / 4 or (~lost).sum() < min(2, len(counts)):
                return None
        self.record = HeldOut(by="folds of time" if folds else "time", seed=self.seed, fraction=self.fraction)
        return np.asarray(sides[self.split.fold or 0])

    def _together(self, keys: NumpyArray, groups: NumpyArray, by: str) -> NumpyArray | None:
        if not (folds := self.split.folds):
            distinct = groups.max() + 1
            if self.fraction == DEFAULT_VALIDATION_FRACTION and 2 * distinct <= self.rows:
                self.fraction = float(np.clip(ENOUGH_GROUPS / distinct, self.fraction, 2 * self.fraction))
            return self._by_lot(keys, by)
        if groups.max() + 1 < folds:
            return None
        self.record = HeldOut(by=f"folds of {by}", seed=self.seed, fraction=1 / folds)
        return np.asarray(methods.folds_of_groups(groups, folds, self.seed, self.labels) == self.split.fold)

    def _by_lot(self, keys: NumpyArray, by: str) -> NumpyArray | None:
        """None if that holds out no row. Weights that exist already keep their lots, and so their training rows."""
        earlier = (start := self.context.resumed or self.context.warm) and start.held_out
        for kept in (earlier, None) if earlier and earlier.by == by else (None,):
            seed, old = (kept.seed, dict(kept.cutoffs)) if kept else (self.seed, {})
            lottery = methods.Lottery(keys, self.fraction, seed, self.labels, list(old))
            cutoffs = lottery.cutoffs()
            # If only the earlier job had classes, none of its training rows is below its lowest cutoff.
            other = old.get("", min(old.values(), default=None) if "" in cutoffs else None)
            for name, own in cutoffs.items():
                if kept and (before := old.get(name, other)) is not None:
                    cutoffs[name] = min(before, own) if self.fraction < kept.fraction else before
            if (held := lottery.held(cutoffs)).any():
                self.record = HeldOut(by=by, seed=seed, fraction=self.fraction, cutoffs=list(cutoffs.items()))
                self.keeps_lots = kept is not None
                return held
        return None

    def check_warm_start(self, streamed: Streamed | None) -> None:
        if not (warm := self.context.warm) or not warm.train_rows or (self.follows_a_shuffle and not self.record):
            return
        before, now = warm.held_out, self.record
        # A streamed job holds out rows of its sample alone, and trains on the others whatever their lots.
        same_rows = not warm.streamed or warm.streamed == streamed
        if same_rows and (self.keeps_lots or (before and now and before.by == now.by == "time")):
            self.context.event("The split goes on from the earlier job's, so its training rows are not held out.")
        else:
            self.context.event(
                "The earlier job was split in another way. If it trained on some of these rows, the validation scores "
                "flatter this job; give rows that neither has seen in data.validation or data.test."
            )

    def _tell(self, what: str, more: str = "") -> None:
        fold = f", as fold {self.split.fold} of {self.split.folds}, counting from 0" if self.split.folds else ""
        self.context.event(f"Held out {what}{fold}.{more}")


def _shown(time: np.generic) -> str:
    return str(np.datetime_as_string(time, "auto")) if isinstance(time, np.datetime64) else f"{time:.15g}"
