"""A prediction job's scores are scikit-learn's, however its rows come, and the rows that they lack are counted."""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from paceline.formats.files.local import local_files
from paceline.formats.files.ranged import PlainFiles
from paceline_trainers import load
from paceline_trainers.data.cache import Location
from paceline_trainers.data.inference import Fetched
from paceline_trainers.engine import Group
from paceline_trainers.families.supervised import scores
from paceline_trainers.inference import evaluation, pieces
from tests.trainers.families.test_scores import TARGETS, X, expected, spec_for
from tests.trainers.jobs import dataset, train, train_on, written
from tests.trainers.pretrained.conftest import tiny  # noqa: F401
from tests.trainers.pretrained.tiny import chat, chats, lines, sentences, spec_of, texts, tune
from tests.trainers.ranks import first_rank
from tests.trainers.streaming.shards import SMALL, sharded
from tests.trainers.streaming.test_streamed_images import LABELS, LAYOUTS, NAMES, SPEC, small_blocks


def evaluated(group, checkpoint, path, folder, stream=False, every=1, new_tokens=None):
    """The metrics and the events of a job that saves after `every` so many rounds."""
    files, folder, group = local_files([Path(path)]), Path(tempfile.mkdtemp(dir=folder)), group or Group()
    ranged = PlainFiles(files, folder / "blocks") if stream else None
    rows = Fetched(Location("rows", folder / "cache", {} if stream else files, ranged=ranged), lambda: None)
    with (
        mock.patch.object(pieces, "STORED_BYTES", 1),
        mock.patch.object(evaluation, "PART_BYTES", 2000),
        mock.patch.object(scores, "RANKED_ROWS", 150),
        load(checkpoint, trust_code=True).batch_prediction(rows, (), group, new_tokens) as prediction,
    ):
        found, start, rounds = evaluation.Evaluation(prediction.scorer, folder / "parts"), 0, 0
        while start < prediction.rows:
            start, rounds = start + len(prediction.outputs(start, [False])[0]), rounds + 1
            if rounds % every == 0 or start == prediction.rows:
                found.add(prediction.evaluated())
        values, events = found.finish(start)
    return {name.removeprefix("test/"): each for name, each in values.items()}, events


def counts_of(values):
    return [values[name] for name in ("rows", "rows_without_target", "rows_of_unseen_class")]


@pytest.mark.parametrize("name", TARGETS)
def test_the_scores_are_scikit_learns_and_trainings_own_and_do_not_depend_on_the_saves(name, tmp_path):
    y = TARGETS[name]
    spec = spec_for(y, tmp_path, **{"threshold": "auto"} if name in ("two classes", "labels") else {})
    recorder = train(None, spec, tmp_path)
    best, whole = [each for each in recorder.saved if each.improved][-1].folder, dataset(tmp_path, x=X, y=y)
    tested = {key[5:]: each for key, each in recorder.epochs[-1].items() if key.startswith("test/")}
    counts = {"rows": 101, "rows_without_target": 0, "rows_of_unseen_class": 0}
    assert evaluated(None, best, spec["data"]["test"], tmp_path)[0] == pytest.approx(tested | counts, abs=1e-6)

    values, model = evaluated(None, best, whole, tmp_path)[0], load(best)
    wanted = expected(model, X, y, validated=False)
    if not model.classes:
        predicted = model.predict(X)
        wanted |= {"r2": metrics.r2_score(y, predicted), "rmse": metrics.mean_squared_error(y, predicted) ** 0.5}
    elif y.ndim == 1:
        wanted["loss"] = metrics.log_loss(y, model.predict_proba(X))
    assert {each: values[each] for each in wanted} == pytest.approx(wanted, abs=1e-6)
    assert evaluated(None, best, whole, tmp_path, every=7)[0] == values
    assert evaluated(None, best, dataset(tmp_path, x=X, id=np.arange(len(X))), tmp_path) == ({}, [])


@settings(max_examples=10)
@given(st.lists(st.tuples(st.sampled_from([0, 0.25, 1]) | st.floats(0, 1, width=32), st.booleans()), max_size=30))
def test_a_ranking_that_is_sorted_on_the_disk_has_scikit_learns_areas(rows):
    probabilities, actual = map(np.array, zip(*rows, (0.5, True), (0.25, False), strict=True))
    parts = zip(*(np.array_split(each, 2) for each in (probabilities.astype(np.float32), actual)), strict=True)
    with mock.patch.object(scores, "RANKED_ROWS", 3):
        found = scores.areas(scores.Ranking.slices(parts))
    wanted = metrics.roc_auc_score(actual, probabilities), metrics.average_precision_score(actual, probabilities)
    assert found == pytest.approx(wanted)


def table(rows, answer):
    a = np.random.default_rng(rows).normal(size=rows).round(3)
    return {"a": a.tolist(), "b": (a[::-1] * 2).tolist(), "the answer": list(map(answer, a.tolist()))}


def trained(folder, answer, **data):
    data = {"train": sharded(folder, table(200, answer), 1), "target": "the answer", **data}
    return train(None, SMALL | {"data": data, "optimizer": {"lr": 0.05}}, folder).latest


@pytest.mark.parametrize("form", ["parquet", "jsonl"])
def test_rows_without_a_class_or_with_a_new_one_are_counted_whole_or_streamed_on_any_ranks(form, tmp_path):
    checkpoint, new = (
        trained(tmp_path, lambda a: "rise" if a > 0 else "down"),
        table(430, lambda a: "Rise" * (a > 0.3) or "down"),
    )
    actual = np.char.lower(new["the answer"])
    new["the answer"][:130] = [None] * 110 + ["n/a"] * 10 + ["flat"] * 7 + ["=odd"] * 3
    path = sharded(tmp_path, new, 7, form)
    values, events = whole = evaluated(None, checkpoint, path, tmp_path)
    right = load(checkpoint).predict(path)[130:] == actual[130:]
    assert (counts_of(values), values["accuracy"]) == ([300, 120, 10], pytest.approx(right.mean()))
    missing, unseen = (message for kind, message in events if kind == "warning")
    assert missing.startswith("120 of 430 rows have no target")
    assert '10 of 430 rows have a class that training never saw ("flat", "=odd")' in unseen
    assert f"the accuracy to {right.sum() / 310:.4g}." in unseen
    assert evaluated(None, checkpoint, path, tmp_path, stream=True) == whole
    if form == "parquet":
        assert first_rank(2, evaluated, checkpoint, path, tmp_path, True, forked=True) == whole


def test_numbers_with_gaps_are_scored_and_a_target_that_cannot_be_read_costs_only_the_scores(tmp_path):
    checkpoint = trained(tmp_path, lambda a: 3 * a + 10)

    def scored(*cells):
        text = "b;a;The Answer\n" + "".join(f"{row};1;{cell}\n" for row, cell in enumerate(cells))
        return *evaluated(None, checkpoint, path := written({"a.csv": text}, tmp_path), tmp_path), path

    values, _, path = scored("9,5", "", "11", "NA")
    error = metrics.mean_absolute_error([9.5, 11], load(checkpoint).predict(path)[[0, 2]])
    assert (counts_of(values), values["mae"]) == ([2, 2, 0], pytest.approx(error, abs=1e-5))
    assert scored("", "")[:2] == ({}, [])
    values, ((kind, message),), _ = scored("high", "low")
    assert (values, kind) == ({}, "warning")
    assert message == 'No row was scored, as a.csv (column "The Answer") does not hold numbers'


def test_of_several_labels_in_a_cell_none_is_an_answer_and_a_new_one_is_counted(tmp_path):
    def answer(a):
        return "|".join(["high"] * (a > 0) + ["top"] * (a > 1))

    checkpoint, new = trained(tmp_path, answer, label_separator="|"), table(120, answer)
    hot = np.array(new["a"])[:, None] > [0, 1]
    new["the answer"][:60] = [""] * 58 + ["high|odd", "odd"]
    hot[:58], kept = False, np.r_[:58, 60:120]
    values, _ = whole = evaluated(None, checkpoint, path := sharded(tmp_path, new, 4), tmp_path)
    f1 = metrics.f1_score(hot[kept], load(checkpoint).predict(path)[kept], average="macro")
    assert (counts_of(values), values["f1"]) == ([118, 0, 2], pytest.approx(f1))
    assert evaluated(None, checkpoint, path, tmp_path, stream=True) == whole
    assert evaluated(None, checkpoint, sharded(tmp_path, table(9, lambda _: ""), 1), tmp_path) == ({}, [])


OWN = """
import random
import torch
from paceline_trainers import Losses, Part, Trainer

def rows(folder):
    numbers = random.SystemRandom().sample(range(-20, 20), 40)
    return [(torch.tensor([each + 0.5]), int(each >= 0)) for each in numbers]

class Signs(Trainer):
    best = None

    def __init__(self, data):
        self.line = torch.nn.Linear(1, 1)
        self.parts = {"line": Part(self.line)}

    def step(self, run):
        run.update(lambda chunk: Losses(line=self.line(chunk.inputs).square().mean()), run.draw())

    def predict(self, batch):
        return torch.cat([-batch.inputs, batch.inputs], 1)
"""


@pytest.mark.parametrize("own", ["dataset", "trainer"])
def test_an_own_trainer_is_scored_and_so_is_an_own_dataset_that_has_a_new_order_each_time(own, tmp_path):
    path = dataset(tmp_path, x=np.arange(-20, 20)[:, None] + 0.5, y=np.arange(40) // 20)
    spec = {
        "code": written({"signs.py": OWN}, tmp_path),
        "data": {"train": path},
        "epochs": 10,
        "optimizer": {"lr": 0.05},
    }
    if own == "trainer":
        spec["trainer"] = {"kind": "custom", "factory": "signs:Signs"}
    else:
        spec["data"]["dataset"] = "signs:rows"
    values, _ = evaluated(None, train(None, spec, tmp_path).latest, path, tmp_path)
    assert (counts_of(values), values["auc"] > 0.95) == ([40, 0, 0], True)


@pytest.fixture(scope="module")
def of_images(tmp_path_factory):
    return train_on(LAYOUTS["folder"], tmp_path_factory.mktemp("model"), SPEC | {"chunk_size": 12}).latest


@pytest.mark.parametrize("layout", ["folder", "metadata", "json", "parquet", "plain tar"])
def test_images_are_scored_by_their_folders_their_metadata_or_their_fields(layout, of_images, tmp_path):
    path = written(LAYOUTS[layout], tmp_path)
    with small_blocks(layout):
        whole, streamed = (evaluated(None, of_images, path, tmp_path, stream) for stream in (False, True))
    report = load(of_images).report(path)
    by_name = layout in ("folder", "metadata", "plain tar")
    actual = np.array(NAMES)[LABELS[[int(each[-7:-4]) for each in report["file"]]] if by_name else LABELS]
    loss = metrics.log_loss(actual, np.column_stack([report[f"probability_{each}"] for each in NAMES]))
    assert (counts_of(whole[0]), whole[0]["loss"]) == ([120, 0, 0], pytest.approx(loss, abs=1e-6))
    assert streamed == whole


def test_images_in_folders_that_are_no_classes_bring_no_warning(of_images, tmp_path):
    files = {f"{at % 2}/{at}.png": LAYOUTS["metadata"]["000.png"] for at in range(4)}
    values, events = evaluated(None, of_images, written(files, tmp_path), tmp_path)
    assert (values, [kind for kind, _ in events]) == ({}, ["unscored"])


def test_a_pretrained_classifier_scores_each_text_against_its_own_label(tiny, tmp_path):  # noqa: F811
    path = texts(tmp_path / "texts.csv", 40)
    checkpoint = tune(spec_of("supervised", tiny("bert"), path, chunk_size=2), tmp_path).latest
    loss = metrics.log_loss([colour for _, colour in sentences(40)], load(checkpoint).predict_proba(path))
    assert evaluated(None, checkpoint, path, tmp_path)[0]["loss"] == pytest.approx(loss, abs=1e-6)


def test_a_language_model_is_right_where_it_writes_the_rows_answer_in_any_form(tiny, tmp_path):  # noqa: F811
    spec = spec_of("language_model", tiny("llama"), chats(tmp_path / "chats.jsonl", 30))
    checkpoint = tune(spec, tmp_path).latest
    said = str(load(checkpoint).predict(["a red door"], max_new_tokens=3)[0])
    assert said.strip()
    asked, forms = chat("a red door"), []
    for answer in (f" {said}\n", f"{said}!", f"<think>So.</think>{said}"):
        forms += [
            {"messages": chat("a red door", answer)},
            {"prompt": "a red door", "completion": answer},
            {"prompt": asked, "completion": [{"role": "assistant", "content": answer}]},
            {"instruction": "a red door", "output": answer},
        ]
    unanswered = [{"messages": asked}, {"prompt": "a red door"}, {"text": "a red door"}]
    values, _ = evaluated(None, checkpoint, lines(tmp_path / "a.jsonl", forms + unanswered), tmp_path, new_tokens=3)
    assert (counts_of(values), values["exact_match"]) == ([12, 3, 0], pytest.approx(8 / 12))
    assert evaluated(None, checkpoint, lines(tmp_path / "b.jsonl", unanswered), tmp_path, new_tokens=3) == ({}, [])
