"""The split that Paceline picks keeps together what would leak, and keeps a row on its side when rows are added."""

import io
import json
from datetime import date, timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from paceline.spec import DataSpec, SpecError, validate
from paceline_trainers import jobs
from paceline_trainers.data.splits import methods
from tests.trainers.jobs import dataset, train, written

CHANCE = np.random.default_rng(0)
NOISE = CHANCE.normal(size=(300, 3)).round(3)
COINS = CHANCE.integers(2, size=300)
DAYS = [date(2022, 1, 1) + timedelta(days=each) for each in range(200)]


@pytest.fixture
def split(tmp_path, monkeypatch):
    """Trains a step, and gives the held-out rows, counting from 0, the event that tells of them, and the recorder."""
    sources, loop = [], jobs.Loop
    monkeypatch.setattr(jobs, "Loop", lambda *given, **more: sources.append(given[2]) or loop(*given, **more))

    def run(train_set, spec=None, resume=None, **data):
        is_table = isinstance(train_set, dict)
        if is_table:
            lines = [train_set, *zip(*train_set.values(), strict=True)]
            train_set = written({"t.csv": "".join(",".join(map(str, line)) + "\n" for line in lines)}, tmp_path)
        small = {"epochs": 1, "batch_size": 400, "data": {"train": train_set, **data}}
        recorder = train(None, small | (spec or {}), tmp_path, resume)
        names = map(sources[-1].validation.name_of, range(len(sources[-1].validation)))
        held = {int("".join(filter(str.isdigit, name.split("(")[0]))) - is_table for name in names}
        return held, " ".join(each for each in recorder.events if each.startswith("Held out")), recorder

    return run


def noise(rows, **more):
    return {"a": NOISE[rows, 0], "b": NOISE[rows, 1], "c": NOISE[rows, 2], "label": COINS[rows]} | more


def are_apart(held, ties):
    return bool(held) and not {ties[row] for row in held} & {ties[row] for row in set(range(len(ties))) - held}


def png(row):
    Image.fromarray(np.random.default_rng(row).integers(256, size=(4, 4), dtype=np.uint8)).save(
        file := io.BytesIO(), "png"
    )
    return file.getvalue()


@pytest.mark.parametrize("form", ["table", "array", "images", "texts"])
@pytest.mark.parametrize("way", [{}, {"split": {"folds": 3, "fold": 1}}])
def test_equal_rows_stay_on_one_side(form, way, split, tmp_path):
    rows = np.arange(120) % 30
    if form == "table":  # each copy has an id of its own, which is no input
        held, event, _ = split(noise(rows, id=range(120)), **way)
    elif form == "texts":
        words = [f"word{row} {'AND' if at % 7 else 'and'} more" for at, row in enumerate(rows)]
        held, event, _ = split({"note": words, "label": COINS[rows]}, text="note", **way)
    elif form == "array":
        held, event, _ = split(dataset(tmp_path, x=NOISE[rows], y=COINS[rows]), **way)
    else:
        files = {f"{'ab'[COINS[row]]}/{at}.png": png(row) for at, row in enumerate(rows)}
        held, event, _ = split(written(files, tmp_path), **way)
    assert (are_apart(held, rows), len(held)) == (True, 40 if way else 24)
    assert "Equal rows stay on one side, and 90 repeat" in event


def test_being_right_about_a_few_groups_may_be_luck_however_many_rows_they_have(split):
    ids = np.arange(300) // 25
    table = {"patient_id": ids, "x": ids % 2 + NOISE[:, 0] / 10, "label": ids % 2}
    grouped, shuffled = (split(table, {"epochs": 20}, **data)[2] for data in ({}, {"split": "random"}))
    assert grouped.epochs[-1]["val/accuracy"] == shuffled.epochs[-1]["val/accuracy"] == 1
    assert ("no_better_than_baseline" in grouped.kinds, "baseline" in shuffled.kinds) == (True, True)


def test_rows_of_a_few_categories_are_equal_by_nature_and_every_kind_is_trained_on(split):
    cabin, deck = np.arange(240) % 4, np.arange(240) // 4 % 3
    held, event, _ = split({"cabin": [f"c{each}" for each in cabin], "deck": deck, "label": COINS[:240]})
    assert event == "Held out 24 rows at random."
    assert len({(cabin[row], deck[row]) for row in set(range(240)) - held}) == 12


def test_a_dozen_icons_that_recur_are_all_trained_on_and_the_job_says_what_its_scores_mean(split, tmp_path):
    icons = np.arange(84) % 12
    held, event, _ = split(
        written({f"{'ab'[icon % 2]}/{at}.png": png(icon) for at, icon in enumerate(icons)}, tmp_path)
    )
    assert len({icons[row] for row in set(range(84)) - held}) == 12
    assert "only 12 different rows, so the scores are for rows that training has seen" in event


@pytest.mark.parametrize(
    ("name", "each", "spelling", "decides"),
    [
        ("patient_id", 8, "P{:03}", True),
        ("subject", 20, "{}", False),
        ("OrderID", 4, "{}", False),
        ("customer_id", 2, "x{}y", False),
        ("scan", 8, "s-{}", True),
    ],
)
def test_a_repeating_id_keeps_its_rows_on_one_side(name, each, spelling, decides, split):
    ids = np.random.default_rng(1).permutation(
        np.minimum(np.arange(240), np.arange(240) // each * each + (each == 2) * (np.arange(240) % 8 == 1))
    )
    table = noise(np.arange(240), **{name: list(map(spelling.format, ids))}) | (
        {"label": COINS[ids]} if decides else {}
    )
    held, event, _ = split(table)
    assert (are_apart(held, ids), f'groups of "{name}"' in event) == (True, True)
    assert are_apart(split(table, split={"folds": 4})[0], ids)


@pytest.mark.parametrize(
    ("name", "count", "spelling", "data"),
    [
        ("store_id", 10, "{}", {}),
        ("user_id", 4, "u{}", {}),
        ("category_id", 40, "{}", {}),
        ("city", 26, "{:c}ville", {}),
        ("patient_id", 40, "P{}", {"categories": "patient_id"}),
        ("patient_id", 40, "P{}", {"split": "random"}),
    ],
)
def test_an_ordinary_category_is_no_group(name, count, spelling, data, split):
    values = np.arange(240) % count
    table = noise(np.arange(240), **{name: [spelling.format(97 + each) for each in values]})
    table["label"] = NOISE[:240, 0] + values if name == "store_id" else COINS[values]
    assert split(table, **data)[1] == "Held out 24 rows at random."


@pytest.mark.parametrize(
    ("times", "latest"),
    [
        ({"date": DAYS}, range(180, 200)),
        ({"date": DAYS[::-1]}, range(20)),
        ({"date": DAYS[:100] * 2}, [*range(90, 100), *range(190, 200)]),
        ({"year": np.arange(200) // 40 + 2000, "month": np.arange(200) // 4 % 10 + 1}, range(180, 200)),
    ],
    ids=["forwards", "backwards", "two shops", "year and month"],
)
def test_the_latest_rows_of_a_series_are_held_out(times, latest, split):
    held, event, _ = split(times | {"x": NOISE[:200, 0], "target": NOISE[:200, 1].cumsum()})
    assert (held, f'in the order of "{next(iter(times))}"' in event) == (set(latest), True)


def test_the_folds_of_a_series_are_stretches_of_time(split):
    table = {"date": DAYS, "target": NOISE[:200, 1].cumsum()}
    assert split(table, split={"folds": 4, "fold": 1})[0] == set(range(50, 100))


@pytest.mark.parametrize("times", [{"date": CHANCE.permutation(DAYS)}, {"born": DAYS}, {"month": np.arange(200) % 12}])
def test_times_that_the_rows_do_not_follow_make_no_series(times, split):
    assert split(noise(np.arange(200), **times))[1] == "Held out 20 rows at random."


@pytest.mark.parametrize("data", [{}, {"split": {"group": "site"}}])
def test_a_warm_start_keeps_each_row_on_its_side_when_rows_are_added(data, split):
    order = np.random.default_rng(2).permutation(300)
    before, _, earlier = split(noise(np.arange(200), site=np.arange(200) // 2 + 0.5), **data)
    more, spec = noise(order, site=order // 2 + 0.5), {"warm_start": str(earlier.latest), "seed": 5}
    after, _, later = split(more, spec, **data)
    assert {order[row] for row in after if order[row] < 200} == before
    assert len(after) > len(before)
    assert split(more, spec | {"epochs": 2}, later.latest, **data)[0] == after


def test_a_warm_start_that_cannot_keep_the_sides_says_so(split):
    held, _, earlier = split(noise(np.arange(200)), split="random")
    warm = {"warm_start": str(earlier.latest)}
    assert split(noise(np.arange(200)), warm)[0] == held
    assert "validation scores flatter" in " ".join(split(noise(np.arange(300)), warm)[2].events)


def test_a_job_that_began_with_a_shuffle_resumes_with_it(split):
    table = noise(np.arange(120) % 30)
    held, _, began = split(table, split="random")
    assert held == set(methods.split_rows(120, 0.1, 0, table["label"])[1])
    assert "held_out" not in json.loads((began.latest / "manifest.json").read_text())["data"]  # as in earlier releases
    assert split(table, {"epochs": 2}, began.latest)[0] == held


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(0, 40), min_size=2, max_size=80), st.floats(0.05, 0.8), st.integers(0, 9))
def test_lots_keep_keys_together_and_classes_in_training_in_any_order(values, fraction, seed):
    keys = np.array(values, np.uint64)
    lottery, backwards = (methods.Lottery(each, fraction, seed, each % 3) for each in (keys, keys[::-1]))
    held = lottery.held(lottery.cutoffs())
    assert not set(keys[held]) & set(keys[~held])
    assert set(keys[~held] % 3) == set(keys % 3)
    assert backwards.held(backwards.cutoffs())[::-1].tolist() == held.tolist()


@pytest.mark.parametrize("way", ["shuffled", {"random": True, "group": "shop"}])
def test_a_split_that_is_neither_random_nor_a_section_is_refused(way):
    with pytest.raises(SpecError, match=r"^split.*random"):
        validate(DataSpec, {"train": "t", "split": way})
