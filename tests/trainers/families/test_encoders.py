"""Contrastive and multi-view jobs as their users meet them."""

import io

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.linear_model import Ridge

from paceline.formats.artifacts.rendering import render
from paceline.spec import SpecError
from paceline.spec.families.representation import ViewSpec
from paceline_trainers import export, load
from paceline_trainers.engine import TrainingError
from paceline_trainers.families.representation.views import ViewMaker
from tests.harness.results import largest_difference
from tests.trainers.jobs import dataset, train, written, zipped

RANDOM = np.random.default_rng(0)
CLASSES = np.arange(120) % 3
LEFT = np.eye(3)[CLASSES] * 9 + RANDOM.normal(size=(120, 3))
RIGHT = (np.eye(3)[CLASSES] @ RANDOM.normal(size=(3, 5)) + RANDOM.normal(0, 0.1, (120, 5))) * 1000
KNOWN = np.arange(120) < 90
SMALL = {"network": {"hidden": [32]}}
every_kind = pytest.mark.parametrize("kind", ["contrastive", "multiview"])


def job(folder, kind, data, trainer=None, **more):
    return train(None, {"trainer": SMALL | {"kind": kind} | (trainer or {}), "data": data, "epochs": 2} | more, folder)


def table(folder, labels=None):
    names = np.array(["cat", "dog", "eel"])[CLASSES] if labels is None else labels
    rows = [",".join(map(str, [*left, *right, name])) for left, right, name in zip(LEFT, RIGHT, names, strict=True)]
    return written({"t.csv": "\n".join(["a_1,a_2,a_3,b_1,b_2,b_3,b_4,b_5,label", *rows])}, folder)


@pytest.mark.parametrize(
    "y",
    [
        np.where(KNOWN, CLASSES, -1),
        np.where(KNOWN, CLASSES, np.nan),
        np.where(KNOWN, CLASSES.astype(str), ""),
        np.eye(3)[CLASSES] * KNOWN[:, None],
    ],
    ids=["minus one", "NaN", "empty words", "one-hot"],
)
def test_an_array_may_be_labelled_in_part(y, tmp_path):
    recorder = job(tmp_path, "contrastive", dataset(tmp_path, x=LEFT, y=y))
    assert '90 rows are labelled by "y", into 3 classes: 0 (30), 1 (30), 2 (30).' in " ".join(recorder.events)
    assert recorder.epochs[-1]["val/probe_accuracy"] == 1


def test_minus_one_and_one_are_two_classes(tmp_path):
    recorder = job(tmp_path, "contrastive", dataset(tmp_path, x=LEFT, y=np.where(CLASSES, 1, -1)))
    assert "2 classes: -1 (40), 1 (80)" in " ".join(recorder.events)


@every_kind
def test_a_table_may_be_labelled_in_part_and_labels_never_change_the_model(kind, tmp_path):
    names = np.array(["cat", "dog", "eel"])[CLASSES]
    tables = (np.where(KNOWN, names, ""), RANDOM.permutation(names), [""] * 120, RANDOM.normal(size=120))
    some, shuffled, none, quantities = (job(tmp_path, kind, table(tmp_path, each)) for each in tables)
    assert some.epochs[-1]["val/probe_accuracy"] == 1 > shuffled.epochs[-1]["val/probe_accuracy"]
    for other in (none, quantities):
        assert "val/probe_accuracy" not in other.epochs[-1]
        assert not any(saved.improved for saved in other.saved)
    assert [largest_difference(some.weights, other.weights) for other in (shuffled, none, quantities)] == [0, 0, 0]


def test_images_outside_a_class_folder_are_unlabelled_and_their_views_are_shown(tmp_path):
    files = {}
    for number, folder in enumerate(["dark/", "light/", "", "Unlabeled/"] * 6):
        Image.new("RGB", (20, 16), (250 * (folder == "light/"), number, 9)).save(png := io.BytesIO(), "PNG")
        files[f"{folder}{number}.png"] = png.getvalue()
    data = {"train": written({"photos.zip": zipped(files)}, tmp_path), "validation_fraction": 0}
    recorder = job(tmp_path, "contrastive", data, {"network": "auto", "probe_labels": 2})
    assert "Read 24 training" in recorder.events[0]
    assert "dark (6), light (6)." in recorder.events[0]
    assert recorder.epochs[-1]["train/probe_accuracy"] == 1
    points = recorder.figures["embeddings"].points
    assert {name: len(xs) for name, (xs, _) in points.items()} == {"(no label)": 12, "dark": 6, "light": 6}
    assert set(points) - set(recorder.figures["embeddings"].grey) == {"dark", "light"}
    assert recorder.figures["views"].rows[:2] == ["first view", "second view"]
    assert all(render(f"{name}.png", 1, recorder.figures[name])[1:4] == b"PNG" for name in ("views", "embeddings"))


@pytest.mark.parametrize("form", ["arrays", "table"])
def test_a_validation_set_needs_no_labels(form, tmp_path):
    if form == "arrays":
        data = {"train": dataset(tmp_path, a=LEFT, b=RIGHT, y=CLASSES), "views": ["a", "b"]}
        data["validation"] = dataset(tmp_path, a=LEFT, b=RIGHT)
    else:
        text = "a_1,a_2,a_3,b_1,b_2,b_3,b_4,b_5\n" + "\n".join(",".join(map(str, row)) for row in np.c_[LEFT, RIGHT])
        data = {"train": table(tmp_path), "views": ["a_*", "b_*"], "validation": written({"v.csv": text}, tmp_path)}
    scored = [name for name in job(tmp_path, "multiview", data).epochs[-1] if name.startswith("val/")]
    assert scored == ["val/spread"]


def test_views_as_arrays_and_as_columns_give_one_model_whatever_their_units(tmp_path):
    arrays = job(tmp_path, "multiview", {"train": dataset(tmp_path, a=LEFT, b=RIGHT / 1024), "views": ["a", "b"]})
    columns = job(tmp_path, "multiview", {"train": table(tmp_path), "views": [["A_1", "a_2", "a_3"], "b_*"]})
    assert largest_difference(arrays.weights, columns.weights) < 1e-4
    first_only = {f"a_{at + 1}": LEFT[:, at] for at in range(3)}
    np.testing.assert_allclose(load(columns.latest).predict(first_only), load(arrays.latest).predict(LEFT), atol=1e-3)
    again = train(None, columns.spec, tmp_path)
    assert largest_difference(again.weights, columns.weights) == 0


def test_one_view_may_be_images_and_the_other_numbers(tmp_path):
    data = {"train": dataset(tmp_path, a=RANDOM.integers(0, 255, (120, 9, 9), "u1"), b=RIGHT), "views": ["a", "b"]}
    trainer = job(tmp_path, "multiview", data, {"method": "dvib", "network": "cnn"}).spec["trainer"]
    assert (trainer["network"]["name"], trainer["second_network"]["name"]) == ("cnn", "mlp")


@pytest.mark.parametrize(
    ("trainer", "more", "message"),
    [
        ({"kind": "multiview"}, {"views": ["a", "bb"]}, r'data.views: no array "bb".*a, b, short'),
        ({"kind": "multiview"}, {"views": ["a", "short"]}, r"data.views: .*same number of rows.*\(120, 3\).*\(7, 5\)"),
        ({"kind": "multiview"}, {"views": ["a", "a"]}, "same view twice"),
        ({"kind": "multiview"}, {"views": ["a"]}, "data.views: .*at least 2"),
        ({"kind": "multiview"}, {"views": ["a", "b"], "target": "b"}, '"b" is also the target'),
        ({"kind": "multiview"}, {"views": ["a", "b"], "features": "a"}, "not both"),
        ({"kind": "multiview", "second_network": "mlp"}, {}, "needs data.views"),
        ({"kind": "multiview", "method": "infomax", "beta": 1}, {}, "applies only to mib and dvib"),
        ({"kind": "contrastive"}, {"views": ["a", "b"]}, "only to a multiview"),
        ({"kind": "contrastive"}, {"augment": {"flip": True}}, "move this to trainer.augment"),
        ({"kind": "contrastive", "augment": {"flip": True}}, {"features": "a"}, "flip need images"),
        ({"kind": "contrastive", "method": "moco", "queue_size": 127}, {}, "queue_size: .*one batch, which is 128"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(trainer, more, message, tmp_path):
    data = {"train": dataset(tmp_path, a=LEFT, b=RIGHT, short=RIGHT[:7])} | more
    with pytest.raises((SpecError, TrainingError), match=message):
        train(None, {"trainer": trainer, "data": data}, tmp_path)


@every_kind
def test_too_few_rows_to_compare_are_refused(kind, tmp_path):
    with pytest.raises(SpecError, match=r"batch_size: must be at least \d, as \w+ compares"):
        job(tmp_path, kind, "builtin:wine", batch_size=1)
    with pytest.raises(TrainingError, match="only one to train on"):
        job(tmp_path, kind, dataset(tmp_path, x=LEFT[:1]))


@pytest.mark.parametrize("method", ["simclr", "barlow", "mib"])
def test_a_last_batch_of_one_row_is_passed_over(method, tmp_path):
    data = {"train": dataset(tmp_path, x=LEFT[:17]), "validation_fraction": 0}
    kind = "multiview" if method == "mib" else "contrastive"
    recorder = job(tmp_path, kind, data, {"method": method}, batch_size=8, epochs=3)
    assert [epoch["step"] for epoch in recorder.epochs] == [2, 4, 6]
    assert {value for epoch in recorder.epochs for name, value in epoch.items() if name.endswith("skipped")} == {0}


def test_collapse_is_an_event_once(tmp_path):
    trainer = {"beta": 1e4, "beta_start": 1e4, "augment": {"swap": 1}, "min_steps_per_epoch": 60}
    collapsed = job(tmp_path, "multiview", "builtin:wine", trainer, epochs=4, optimizer={"lr": 0.02})
    (advice,) = (each for each in collapsed.events if "collapsed" in each)
    assert "lower trainer.beta" in advice
    assert not any("collapsed" in each for each in job(tmp_path, "multiview", "builtin:wine").events)


def test_a_target_follows_the_model_and_the_queue_holds_its_latest_keys(tmp_path):
    options = {"method": "moco", "momentum": 0.75, "queue_size": 300}
    spec = {"data": {"train": dataset(tmp_path, x=LEFT), "validation_fraction": 0}, "schedule": "constant"}
    one, two, three = (job(tmp_path, "contrastive", trainer=options, epochs=each, **spec) for each in (1, 2, 3))
    before, after = (torch.load(each.latest / "state.pt", weights_only=True)["trainer"] for each in (two, three))
    for key, followed in two.weights.items():
        name = key.removeprefix("model.")
        torch.testing.assert_close(after["target"][name], 0.75 * before["target"][name] + 0.25 * followed)
    assert largest_difference(one.weights, two.weights) > 0
    changed = (before["queue"]["points"] != after["queue"]["points"]).any(1)
    assert changed.nonzero().flatten().tolist() == [*range(60), *range(240, 300)]


def test_beta_rises_in_equal_ratios_over_the_whole_run(tmp_path):
    recorder = job(tmp_path, "multiview", dataset(tmp_path, x=LEFT), {"beta_start": 0.01, "beta": 10}, epochs=4)
    betas = [
        (each["train/encoder/loss"] + each["train/mutual_information"])
        / ((each["train/kl_first"] + each["train/kl_second"]) / 2)
        for each in recorder.epochs
    ]
    assert betas == pytest.approx([0.01, 0.1, 1, 10], rel=1e-3)


def test_a_swap_moves_a_whole_cell_from_another_row(tmp_path):
    text = "size,colour\n" + "\n".join(f"{'' if at % 5 == 0 else at + 0.5},c{at % 4}" for at in range(2000))
    model = load(job(tmp_path, "contrastive", data := written({"t.csv": text}, tmp_path), epochs=0.1).latest)
    rows = model.data.inputs.encoder()(torch.from_numpy(model.inputs(data)))
    torch.manual_seed(0)
    view = ViewMaker(ViewSpec(swap=0.4), model.data.inputs)(rows)  # size, its gap's flag, and four colours
    assert {tuple(each) for each in view[:, :2].tolist()} <= {tuple(each) for each in rows[:, :2].tolist()}
    assert view[:, 2:].sum(1).unique().tolist() == [1]
    assert (view[:, 2:] != rows[:, 2:]).any(1).float().mean() == pytest.approx(0.4 * 3 / 4, abs=0.03)


@pytest.mark.slow
@every_kind
def test_predict_and_onnx_give_the_same_embeddings(kind, tmp_path):
    model, images = load(job(tmp_path, kind, "builtin:digits", {"network": "auto"}, epochs=0.2).latest), load_digits()
    embeddings = model.predict_dataset("builtin:digits")
    assert embeddings.shape == (1797, 256 if kind == "contrastive" else 64)
    export(model, tmp_path / "m.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"input": images.images.astype("u1")})
    np.testing.assert_allclose(found, embeddings, atol=1e-4)


@pytest.mark.parametrize(("kind", "prefix"), [("contrastive", "model.encoder."), ("multiview", "encoder.first.")])
@pytest.mark.parametrize("frozen", [True, False])
def test_a_supervised_job_starts_from_the_encoder(kind, prefix, frozen, tmp_path):
    earlier = job(tmp_path, kind, data := dataset(tmp_path, x=LEFT, y=CLASSES))
    optimizer = {"lr": 0.1, "groups": [{"match": "body", **({"frozen": True} if frozen else {"lr": 1e-4})}]}
    later = train(None, {"data": data, "warm_start": str(earlier.latest), "optimizer": optimizer}, tmp_path)
    moved = (later.weights["model.body.1.weight"] - earlier.weights[f"{prefix}body.1.weight"]).abs().max()
    assert moved == 0 if frozen else 0 < moved < 0.01
    assert later.epochs[-1]["val/accuracy"] == 1


@pytest.mark.slow
def test_the_estimate_of_mutual_information_rises_with_the_true_value(tmp_path):
    estimates, (one, noise) = [], RANDOM.normal(size=(2, 4000, 2))
    for correlation in (0, 0.5, 0.8, 0.95):
        data = dataset(tmp_path, a=one, b=correlation * one + np.sqrt(1 - correlation**2) * noise)
        trainer = {"method": "infomax", "augment": {}, "width": 8}
        recorder = job(tmp_path, "multiview", {"train": data, "views": ["a", "b"]}, trainer, epochs=4)
        estimates.append(recorder.epochs[-1]["train/mutual_information"])
    assert estimates[0] == pytest.approx(-2 * np.log(2), abs=0.01)
    assert np.diff(estimates).min() > 0.05


@pytest.mark.thorough
def test_dvib_parts_the_shared_factor_from_the_private_one(tmp_path):
    random = np.random.default_rng(1)
    shared, ours, theirs = random.normal(size=(3, 2000, 2))
    a, b = (np.c_[shared, own] @ random.normal(size=(4, width)) for own, width in ((ours, 12), (theirs, 20)))
    data = {"train": dataset(tmp_path, a=a, b=b), "views": ["a", "b"]}
    codes = load(job(tmp_path, "multiview", data, {"method": "dvib", "width": 2}, epochs=30).latest).predict(a)

    def recovered(code, factor):
        return Ridge().fit(code[:1000], factor[:1000]).score(code[1000:], factor[1000:])

    assert recovered(codes[:, :2], shared) > recovered(codes[:, 2:], shared) + 0.5
    assert recovered(codes[:, 2:], ours) > recovered(codes[:, :2], ours) + 0.5
