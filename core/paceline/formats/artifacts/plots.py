"""Draws a figure's data as a PNG, or as an SVG, whose text its viewer sets with the fonts that it has."""

import base64
import io
import math
import re
import threading
import unicodedata
import warnings

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from numpy.typing import NDArray
from PIL import Image

from paceline.formats.artifacts.fonts import choose_fonts
from paceline.formats.figures import (
    ClassCurves,
    ClassReport,
    Confusion,
    Curves,
    Figure,
    Grid,
    Mistakes,
    Numbers,
    Predictions,
    RateSurvey,
    Residuals,
    Routes,
    Scatter,
)

MAX_PANELS = 12
MAX_LABEL = 24
REPORTED_ROWS = 40

# Labels are users' text, in which a dollar sign starts no formula.
_STYLE: dict[str, object] = {"text.parse_math": False, "font.size": 9}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "svg.fonttype": "none", "svg.hashsalt": "paceline"}
_NO_LETTERS = "The machine that drew this has no font for some of its letters. The .svg shows them."
_NOT_IN_XML = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")
_drawing = threading.Lock()  # matplotlib's settings and its cache of fonts are global


def draw(figure: Figure, title: str, form: str = "png") -> bytes:
    # A letter that the font lacks is drawn as a box, with a warning.
    with _drawing, matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        canvas = Canvas(dpi=120, layout="constrained")
        match figure:
            case Curves():
                _curves(canvas, figure)
            case RateSurvey():
                _survey(canvas, figure)
            case Confusion():
                _confusion(canvas, figure)
            case Mistakes():
                _mistakes(canvas, figure)
            case Predictions():
                _predictions(canvas, figure)
            case Residuals():
                _residuals(canvas, figure)
            case ClassReport():
                _report(canvas, figure)
            case ClassCurves():
                _class_curves(canvas, figure)
            case Grid():
                _grid(canvas, figure)
            case Scatter():
                _scatter(canvas, figure)
            case Routes():
                _routes(canvas, figure)
        canvas.suptitle(title)
        if form == "png" and not choose_fonts(canvas):
            canvas.supxlabel(_NO_LETTERS, fontsize=7, color="0.4")
        canvas.savefig(drawn := io.BytesIO(), format=form, metadata={"Date": None} if form == "svg" else None)
    return drawn.getvalue()


def _short(label: str, most: int = MAX_LABEL) -> str:
    label = _NOT_IN_XML.sub("\ufffd", " ".join(label.split()))
    return label if len(label) <= most else f"{label[: most // 2 - 1]}…{label[-most // 2 :]}"


def _width(label: str) -> int:
    """In Latin letters."""
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in label)


def _floats(numbers: Numbers) -> NDArray[np.float64]:
    return np.array(numbers, dtype=np.float64)  # None becomes NaN


def _pixels(png: str) -> NDArray[np.uint8]:
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(png)), formats=["PNG"]).convert("RGB"))


def _panels(canvas: Canvas, count: int, columns: int, width: float, height: float) -> list[Axes]:
    columns, rows = min(columns, count), math.ceil(count / columns)
    canvas.set_size_inches(max(5, columns * width), rows * height + 0.4)
    return [canvas.add_subplot(rows, columns, index + 1) for index in range(count)]


def _logarithmic(axes: Axes, which: str, decades: float) -> None:
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    if decades < 3:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))  # matplotlib's own labels are formulas
    axis.set_minor_formatter(NullFormatter())


def _curves(canvas: Canvas, curves: Curves) -> None:
    """A panel for each quantity, with a line for each part and each set of rows."""
    panels: dict[str, list[str]] = {"loss": []}
    for name, values in curves.values.items():
        if any(values):
            panels.setdefault(name.rpartition("/")[2].removeprefix("clipped_"), []).append(name)
    order = sorted(panels, key=lambda name: name in ("lr", "grad_norm", "skipped"))[:MAX_PANELS]
    steps = np.array(curves.steps)
    for axes, quantity in zip(_panels(canvas, len(order), 2, 5, 3), order, strict=True):
        lines = {name: _floats(curves.values[name]) for name in sorted(panels[quantity], key=_by_epoch)}
        for name, line in lines.items():
            known = np.isfinite(line)
            marker = "o" if _by_epoch(name) and known.sum() <= 100 else "." if known.sum() < 20 else ""
            axes.plot(steps[known], line[known], marker=marker, markersize=4, linewidth=1, label=_short(name, 40))
        everything = np.concatenate([[np.nan], *lines.values()])
        low, high = np.nanmin(everything), np.nanmax(everything)
        if quantity in ("loss", "grad_norm") and 0 < low * 10 < high:
            _logarithmic(axes, "y", math.log10(high / low))
        axes.set(xlabel="step", title=_short(quantity))
        axes.grid(alpha=0.25)
        axes.legend(frameon=False)


def _by_epoch(name: str) -> bool:
    return name.startswith(("val/", "test/"))


def _survey(canvas: Canvas, survey: RateSurvey) -> None:
    (axes,) = _panels(canvas, 1, 1, 7, 4)
    smoothed = _floats(survey.smoothed)
    axes.plot(survey.rates, _floats(survey.losses), color="C0", alpha=0.3, linewidth=1, label="each step")
    axes.plot(survey.rates, smoothed, color="C0", label="smoothed")
    axes.axvline(survey.suggested_lr, color="C1", linestyle="--", label=f"suggested: {survey.suggested_lr:g}")
    if np.isfinite(smoothed[0]):  # the blow-up at the end would flatten all the rest
        low, high = np.nanmin(smoothed), np.nanmax(smoothed[: np.nanargmin(smoothed) + 1])
        span = high - low or abs(high) or 1
        axes.set_ylim(low - 0.15 * span, high + 0.5 * span)
    _logarithmic(axes, "x", math.log10(survey.rates[-1] / survey.rates[0]))
    axes.set(xlabel="learning rate", ylabel="training loss", title=f"The survey {survey.ending}.")
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)


def _confusion(canvas: Canvas, confusion: Confusion) -> None:
    counts, labels = np.array(confusion.counts), [_short(label) for label in confusion.classes]
    cell, margin = max(0.26, 0.07 * len(str(counts.max())) + 0.08), 0.08 * max(map(_width, labels))  # in inches
    side = max(3, cell * len(labels)) + margin + 0.7
    (axes,) = _panels(canvas, 1, 1, side + 1, side)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    canvas.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the actual class", shrink=0.7)
    axes.set_xticks(range(len(labels)), labels, rotation=90 if max(map(_width, labels)) > 3 else 0)
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel="predicted", ylabel="actual")
    for row, column in np.argwhere(counts):
        color = "white" if shares[row, column] > 0.6 else "black"
        axes.text(
            column, row, str(counts[row, column]), ha="center", va="center", color=color, fontsize=8, in_layout=False
        )


def _mistakes(canvas: Canvas, mistakes: Mistakes) -> None:
    items = mistakes.items
    cells = [
        [_short(each.row), _short(each.actual), _short(each.predicted), f"{each.probability or 0:.0%}"]
        for each in items
    ]
    if items and items[0].image:
        for axes, each, cell in zip(_panels(canvas, len(items), 6, 1.8, 2.1), items, cells, strict=True):
            axes.imshow(_pixels(each.image or ""), interpolation="nearest")
            axes.set_title("{}\nis {}\ntaken for {} ({})".format(*cell), fontsize=8)
            axes.set_axis_off()
        return
    axes = _table(canvas, ["where", "actual", "predicted", "with probability"], cells, 7)
    if not items:
        axes.text(0.5, 0.5, "There are no mistakes.", ha="center", va="center")


def _predictions(canvas: Canvas, figure: Predictions) -> None:
    outputs = len(figure.actual)
    for index, axes in enumerate(_panels(canvas, outputs, 2, 4.5, 4.2)):
        actual, predicted = _floats(figure.actual[index]), _floats(figure.predicted[index])
        axes.scatter(actual, predicted, s=12, alpha=0.8 if len(actual) < 200 else 0.3, linewidths=0)
        axes.axline((actual[0], actual[0]), slope=1, color="0.4", linewidth=1)
        name = _output_name(figure, index)
        axes.set(xlabel=f"actual {name}", ylabel=f"predicted {name}")
        axes.grid(alpha=0.25)


def _output_name(figure: Predictions | Residuals, index: int) -> str:
    if figure.names:
        return _short(figure.names[index])
    return _short(figure.target) + (f" {index}" if len(figure.predicted) > 1 else "")


def _residuals(canvas: Canvas, figure: Residuals) -> None:
    for index, axes in enumerate(_panels(canvas, len(figure.predicted), 2, 5, 3.8)):
        predicted, residuals = _floats(figure.predicted[index]), _floats(figure.residuals[index])
        axes.scatter(predicted, residuals, s=12, alpha=0.8 if len(predicted) < 200 else 0.3, linewidths=0)
        axes.axhline(0, color="0.4", linewidth=1)
        axes.set(xlabel=f"predicted {_output_name(figure, index)}", ylabel="actual less predicted")
        axes.grid(alpha=0.25)


def _report(canvas: Canvas, report: ClassReport) -> None:
    shown = report.classes
    if len(shown) > REPORTED_ROWS:
        shown = sorted(shown, key=lambda each: 1 if each.f1 is None else each.f1)[:REPORTED_ROWS]
    scores = {
        "precision": "precision",
        "recall": "recall",
        "f1": "F1",
        "auc": "AUC",
        "average_precision": "av. precision",
    }
    scores |= {"threshold": "threshold"} if any(each.threshold is not None for each in shown) else {}
    cells = [
        [_short(each.label), f"{each.rows:,}", f"{each.predicted:,}"]
        + ["\u2013" if (value := getattr(each, name)) is None else f"{value:.3f}" for name in scores]
        for each in shown
    ]
    axes = _table(canvas, ["class", "rows", "predicted", *scores.values()], cells, 8)
    if len(shown) < (total := len(report.classes) + report.left_out):
        axes.set_title(f"The {len(shown)} classes with the lowest F1, of {total:,}")


def _table(canvas: Canvas, header: list[str], cells: list[list[str]], width: float) -> Axes:
    (axes,) = _panels(canvas, 1, 1, width, 0.3 + 0.24 * len(cells))
    axes.set_axis_off()
    if cells:
        colours = ["0.9"] * len(header)
        table = axes.table(cells, colLabels=header, cellLoc="center", colColours=colours, bbox=[0, 0, 1, 1])  # type: ignore[arg-type]
        table.auto_set_column_width(range(len(header)))
    return axes


def _class_curves(canvas: Canvas, figure: ClassCurves) -> None:
    is_roc = figure.plot == "roc"
    (axes,) = _panels(canvas, 1, 1, 6.5, 4.6 + 0.1 * len(figure.curves))
    for index, curve in enumerate(figure.curves):
        label = f"{_short(curve.label)} ({'AUC' if is_roc else 'AP'} {curve.area:.3f})"
        axes.plot(
            curve.x, curve.y, color=f"C{index}", label=f" {label}", drawstyle="default" if is_roc else "steps-pre"
        )
        axes.plot(*_floats(list(curve.point)), "o", color=f"C{index}")
    axes.plot([], [], "o", color="0.4", label="the model's predictions")
    if is_roc or len(figure.curves) == 1:
        axes.plot(
            [0, 1], [0, 1] if is_roc else [figure.curves[0].share] * 2, "--", color="0.6", linewidth=1, label="chance"
        )
    names = ("false positive rate", "true positive rate (recall)") if is_roc else ("recall", "precision")
    axes.set(xlabel=names[0], ylabel=names[1], xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    axes.grid(alpha=0.25)
    canvas.legend(frameon=False, loc="outside lower center", ncols=2)


def _grid(canvas: Canvas, grid: Grid) -> None:
    pixels = _pixels(grid.image)
    height, width, _ = pixels.shape
    (axes,) = _panels(canvas, 1, 1, 6.5, min(max(6 * height / width, 1), 10))
    axes.imshow(pixels, interpolation="nearest")
    middles = (np.arange(len(grid.rows)) + 0.5) * height / max(1, len(grid.rows))
    axes.set_yticks(middles, [_short(each) for each in grid.rows])
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _scatter(canvas: Canvas, scatter: Scatter) -> None:
    (axes,) = _panels(canvas, 1, 1, 5.5, 5)
    for name, (xs, ys) in scatter.points.items():
        colour = ("0.8", "0.65")[scatter.grey.index(name) % 2] if name in scatter.grey else None
        axes.scatter(_floats(xs), _floats(ys), s=14, color=colour, alpha=0.7, linewidths=0, label=_short(name))
    axes.set(xlabel=_short(scatter.axes[0], 40), ylabel=_short(scatter.axes[1], 40))
    axes.grid(alpha=0.25)
    canvas.legend(frameon=False, loc="outside lower center", ncols=4, markerscale=2)


def _routes(canvas: Canvas, figure: Routes) -> None:
    for axes, plan in zip(_panels(canvas, len(figure.plans), 3, 3.6, 3.7), figure.plans, strict=True):
        for index, stops in enumerate(plan.routes):
            path, colour = np.array([plan.depot, *stops, plan.depot]).T, f"C{index % 10}"
            axes.plot(*path, color=colour, linewidth=0.8, linestyle="--", alpha=0.5)
            axes.plot(*path[:, 1:-1], color=colour, linewidth=1.4, marker="o", markersize=3.5)
        axes.plot(*plan.depot, color="black", marker="s", markersize=7)
        cost = f"{plan.cost:,.0f}" if plan.cost >= 100 else f"{plan.cost:.2f}"
        axes.set_title(f"{_short(plan.name)}\ncost {cost}, {len(plan.routes)} route{'s' * (len(plan.routes) > 1)}")
        axes.set_aspect("equal", adjustable="datalim")
