"""Splits by group, time and fold do not leak."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline_trainers import jobs
from paceline_trainers.data.splits import methods
from paceline_trainers.engine import TrainingError
from tests.trainers.jobs import dataset, train, written

VALUES = st.lists(st.integers(0, 12), min_size=5, max_size=60).filter(lambda values: len(set(values)) >= 3)
FRACTIONS, SEEDS = st.floats(0.01, 0.9), st.integers(0, 99)


@given(VALUES, FRACTIONS, SEEDS)
def test_no_group_is_on_both_sides_or_in_two_folds(values, fraction, seed):
    groups, labels = np.unique(values, return_inverse=True)[1], np.arange(len(values)) % 3 == 0
    held = methods.hold_out_groups(groups, fraction, seed, labels)
    assert 0 < held.sum() < len(held)
    assert not set(groups[held]) & set(groups[~held])
    folds = methods.folds_of_groups(groups, 3, seed, labels)
    assert set(folds) == {0, 1, 2}
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))


@given(VALUES, FRACTIONS)
def test_every_held_out_row_is_later_than_every_training_row(values, fraction):
    held = methods.hold_out_latest(times := np.array(values), fraction)
    assert times[held].min() > times[~held].max()


@given(VALUES, st.integers(2, 5), SEEDS)
def test_folds_share_out_each_class_evenly(labels, count, seed):
    folds = methods.folds_of_rows(len(labels), count, seed, labels := np.array(labels))
    for rows in [folds, *(folds[labels == each] for each in set(labels))]:
        assert np.ptp(np.bincount(rows, minlength=count)) <= 1


class Loaded(Exception):
    pass


@pytest.fixture
def sides(tmp_path, monkeypatch):
    """The rows that a job would train on and hold out, by the numbers that its messages give them."""

    def stop(build, spec, sources, *_, **__):
        both = (sources.train, sources.validation)
        raise Loaded(*({int(each.name_of(at).split()[1]) for at in range(len(each))} for each in both))

    def run(data, job_seed=0, **split):
        with pytest.raises(Loaded) as caught:
            train(None, {"data": {"train": data, "split": split}, "seed": job_seed}, tmp_path)
        return caught.value.args

    monkeypatch.setattr(jobs, "Loop", stop)
    return run


SHOPS = {row: f"shop {row * 7 % 20}" for row in range(1, 101)}
DAYS = {row: row * 13 % 28 + 1 for row in SHOPS}
GAPS = {5, 50}
TABLE = "shop,day,x,label\n" + "".join(
    f"{SHOPS[row].upper() if row % 3 else SHOPS[row]},{DAYS[row]}/02/2024,{row}.5,{'' if row in GAPS else row % 2}\n"
    for row in SHOPS
)


def test_a_job_splits_its_table_by_group_by_time_and_by_fold(sides, tmp_path):
    data = written({"t.csv": TABLE}, tmp_path)
    training, held = sides(data, group="Shop")
    assert (training | held, 8 <= len(held) <= 12) == (SHOPS.keys() - GAPS, True)
    assert not {SHOPS[row] for row in training} & {SHOPS[row] for row in held}
    training, held = sides(data, time="day")
    assert (min(map(DAYS.get, held)) > max(map(DAYS.get, training)), 8 <= len(held) <= 12) == (True, True)
    folds = [sides(data, group="shop", folds=3, fold=fold)[1] for fold in range(3)]
    assert sorted(row for fold in folds for row in fold) == sorted(SHOPS.keys() - GAPS)
    with pytest.raises(TrainingError, match=r'column "shop"\) is data.split.time, and must hold dates or numbers'):
        sides(data, time="shop")


def test_the_splits_own_seed_keeps_its_rows_whatever_the_jobs_seed(sides, tmp_path):
    rows = np.arange(60)
    data = dataset(tmp_path, x=np.c_[rows, rows], y=rows % 2, patient=rows // 3)

    first, second, other = (sides(data, job, group="patient", seed=own)[1] for job, own in [(1, 7), (2, 7), (1, 8)])
    assert first == second != other
    assert (len(first), len({row // 3 for row in first})) == (6, 2)
