"""The series by step, and the artifacts' data and plots."""

import base64
import io
import math
from xml.etree import ElementTree

import numpy as np
import pytest
import sklearn.datasets
import sklearn.metrics
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.font_manager import findSystemFonts
from PIL import Image

from paceline.formats.artifacts.rendering import render
from paceline.formats.figures import Confusion, Curves, Mistakes, RateSurvey, files_of
from paceline_trainers import load
from paceline_trainers.engine.reporting.series import Series
from tests.harness.compose import NotInstalledError
from tests.trainers.jobs import dataset, train, written
from tests.trainers.toys import Line, fit, points


def picture(figure):
    image = Image.open(io.BytesIO(render("any.png", 1, figure)))
    assert len(image.convert("L").getcolors()) > 10
    return image


def test_a_confusion_matrix_of_many_classes_in_any_script_has_each_name_and_count_as_text():
    names = ["東京", "서울", "กรุงเทพ", "<b>&amp;", "bell\a", *(f"class {at}" for at in range(35))]
    figure = Confusion(classes=names, counts=np.diag(range(1000, 1040)).tolist())
    texts = [each.text for each in ElementTree.fromstring(render("any.svg", 1, figure)).iterfind(".//{*}text")]
    assert [texts.count(each.replace("\a", "\ufffd")) for each in names] == [2] * 40
    assert set(texts) >= set(map(str, range(1000, 1040)))


@pytest.mark.parametrize("names", ["猫犬", "ねこ", "서울"])
def test_a_png_draws_letters_that_only_one_of_the_machines_fonts_has(names):
    if not any("wqy-microhei" in path for path in findSystemFonts()):
        raise NotInstalledError("no font has these letters: apt-get install fonts-wqy-microhei")
    one, other = (picture(Confusion(classes=[name, "a"], counts=[[1, 0], [0, 1]])) for name in names)
    assert one.tobytes() != other.tobytes()  # the boxes that stand for missing letters of one script are all alike


@settings(max_examples=25)
@given(st.integers(1, 9000), st.integers(0, 9000))
def test_a_series_is_bounded_and_each_point_is_the_mean_of_its_steps_also_across_a_resume(steps, cut):
    series = Series()
    for step in range(steps):
        if step == cut:
            state, series = series.state_dict(), Series()
            series.load_state_dict(state)
        series.add(step, "x", math.sin(step), 1 + step % 3)
    curves = series.curves()
    assert min(steps, 512) <= len(curves.steps) <= 1024
    assert curves.steps[-1] == steps
    spans = [np.arange(first, end) for first, end in zip([0, *curves.steps], curves.steps, strict=False)]
    assert curves.values["x"] == pytest.approx([np.average(np.sin(each), weights=1 + each % 3) for each in spans])


def test_the_series_has_each_steps_loss_and_norm_and_a_validation_batch_so_often(tmp_path):
    spec, data = {"batch_size": 10, "epochs": 6, "validate_every_steps": 2}, points(10)
    values = fit(None, Line, spec, tmp_path, validation=data).figures["curves"].values
    x, y, weight, losses, norms = data["x"].numpy(), data["y"].numpy(), np.zeros(3), [], []
    for _ in range(7):
        gradient = 2 * (x @ weight - y) @ x / 10
        losses.append(np.mean((x @ weight - y) ** 2))
        norms.append(np.linalg.norm(gradient))
        weight -= 0.1 * gradient
    assert values["train/loss"] == pytest.approx(losses[:6], rel=1e-5)
    assert values["train/grad_norm"] == pytest.approx(norms[:6], rel=1e-5)
    assert values["val_batch/loss"][::2] == [None] * 3
    assert values["val_batch/loss"][1::2] == pytest.approx(losses[2::2], rel=1e-5)


def test_the_confusion_matrix_and_the_worst_mistakes_are_those_of_the_best_checkpoint(tmp_path):
    digits = sklearn.datasets.load_digits()
    x, y = (digits.images * 15).astype(np.uint8), digits.target + 10
    data = {"train": dataset(tmp_path, x=x[:300], y=y[:300]), "validation": dataset(tmp_path, x=x[300:], y=y[300:])}
    recorder = train(None, {"data": data, "epochs": 3, "best": {"metric": "val/loss", "mode": "max"}}, tmp_path)
    best, x, y = recorder.saved[0], x[300:], y[300:]
    assert [saved.improved for saved in recorder.saved] == [True, False]
    report = load(best.folder).report(data["validation"])
    confusion, mistakes = recorder.figures["val-confusion"], recorder.figures["val-mistakes"]
    assert confusion.classes == [str(label) for label in range(10, 20)]
    assert confusion.counts == sklearn.metrics.confusion_matrix(y, report["prediction"]).tolist()

    wrong = np.flatnonzero(report["prediction"] != y)
    worst = sorted(wrong, key=lambda row: report[f"probability_{y[row]}"][row])[:24]
    expected = [(f"row {row}", str(y[row]), str(report["prediction"][row])) for row in worst]
    assert [(each.row, each.actual, each.predicted) for each in mistakes.items] == expected
    shown = np.asarray(Image.open(io.BytesIO(base64.b64decode(mistakes.items[0].image))))
    np.testing.assert_allclose(shown, x[worst[0]] * (255 / 240), atol=1)
    for figure in recorder.figures.values():
        picture(figure)


def test_a_mistake_among_held_out_images_is_named_by_its_file(tmp_path):
    Image.new("RGB", (200, 120), (200, 30, 30)).save(png := io.BytesIO(), "PNG")
    files = {f"{label}/{number}.png": png.getvalue() for label in ("cat", "dog") for number in range(4)}
    data = {"train": written(files, tmp_path), "validation_fraction": 0.5}
    mistakes = train(None, {"data": data, "epochs": 1}, tmp_path).figures["val-mistakes"].items
    assert len(mistakes) == 2  # all look the same, so one class is always wrong
    assert all(each.row in files and each.row.startswith(each.actual) for each in mistakes)


def test_of_many_classes_the_matrix_keeps_those_in_the_most_mistakes(tmp_path):
    y = np.arange(300).repeat(3)
    rows = dataset(tmp_path, x=np.random.default_rng(0).normal(size=(900, 4)), y=y)
    recorder = train(None, {"data": {"train": rows, "validation": rows}, "epochs": 1}, tmp_path)
    confusion = recorder.figures["val-confusion"]
    assert (len(confusion.classes), confusion.classes[-1], np.sum(confusion.counts)) == (40, "(261 others)", 900)
    assert str(np.bincount(load(recorder.latest).predict_dataset(rows)).argmax()) in confusion.classes
    picture(confusion)
    picture(recorder.figures["val-mistakes"])


def test_regression_plots_predicted_against_actual_in_the_users_units(tmp_path):
    x, y = sklearn.datasets.load_diabetes(return_X_y=True)
    data = {"train": "builtin:diabetes", "test": dataset(tmp_path, x=x[:50], y=y[:50]), "validation_fraction": 0}
    recorder = train(None, {"data": data, "epochs": 1}, tmp_path)
    figure = recorder.figures["test-predictions"]
    assert figure.actual[0] == pytest.approx(y[:50], rel=1e-5)
    assert figure.predicted[0] == pytest.approx(load(recorder.latest).predict(x[:50]), rel=1e-5)
    picture(figure)


@pytest.mark.parametrize(
    "figure",
    [
        Confusion(classes=[r"$\frac{$", "$5 to $10", "猫\n" * 99], counts=[[0, 0, 0], [1, 2, 0], [0, 0, 1]]),
        Mistakes(items=[]),
        Curves(steps=[1], values={"train/loss": [None], "train/skipped": [1]}),
        Curves(steps=[1, 2, 3], values={"train/loss": [-1, 0, 1e38], "train/grad_norm": [1e-30, 1, 1e38]}),
        RateSurvey(rates=[1, 2], losses=[0, None], smoothed=[0, None], suggested_lr=0.1, ending="ended"),
    ],
    ids=lambda figure: figure.kind,
)
def test_awkward_labels_and_numbers_are_drawn(figure):
    assert picture(figure).width >= 600


def test_a_figures_name_never_becomes_a_path():
    assert list(files_of("../a b/\r\n")) == ["___a_b___.png", "___a_b___.json"]
