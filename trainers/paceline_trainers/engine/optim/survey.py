"""The survey, or learning-rate finder. It steps a throwaway trainer, and so leaves no trace in the job's own."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from paceline.formats.figures import RateSurvey
from paceline.spec import TrainingSpec
from paceline.spec.training.schedules import SurveySpec
from paceline_trainers.engine.reporting.metrics import diverged
from paceline_trainers.engine.reporting.reporter import Reporter
from paceline_trainers.engine.train_state import TrainState

Spec = TypeVar("Spec", bound=TrainingSpec)
Floats = NDArray[np.float64]

WINDOW_SHARE = 0.05
"""The loss is smoothed over this share of the survey's steps."""
LEFT_TO_FALL = 0.05
MAX_BOOST = 4.0
"""A job warms up and decays, and so does best at a higher peak than the rate that ends a short survey's fall."""


def survey_rates(
    new_state: Callable[[TrainingSpec], TrainState], spec: Spec, reporter: Reporter
) -> tuple[Spec, dict[str, float]]:
    """The spec with a number for each `auto` rate, and the suggestions. `survey.only` surveys given rates too."""
    options = spec.survey or SurveySpec()
    if not (options.only or spec.auto_rates()):
        return spec, {}

    def trial_state() -> TrainState:
        # Only an update that is not finite is skipped, and the first of those ends the survey.
        parts = {name: part.replace(skip_norm=None) for name, part in spec.parts.items()}
        return new_state(spec.replace(skip_norm=None, max_skips=2**31, parts=parts))

    state: TrainState | None = trial_state()
    suggestions = {}
    for path, (optimizer, parts) in spec.optimizers(list(state.optimizers) if state else []).items():
        if not (options.only or optimizer.lr == "auto"):
            continue
        curve, state = _sweep(state or trial_state(), parts, options, optimizer.peak), None
        whose = [] if path == "optimizer" else parts
        reporter.figure("-".join(["survey", *whose]), 0, curve)
        found = f"The survey {curve.ending}, after {len(curve.rates)} steps"
        reporter.event("survey", f"{found}. It suggests {path}.lr: {curve.suggested_lr:g}.")
        suggestions["/".join(["survey", *whose, "suggested_lr"])] = curve.suggested_lr
        spec = spec.with_rate(path, curve.suggested_lr)
    return spec.with_rate("optimizer", spec.optimizer.peak), suggestions  # if that is still `auto`, no part uses it


def _sweep(state: TrainState, parts: Sequence[str], options: SurveySpec, fallback: float) -> RateSurvey:
    """Raise the rate of `parts`. Any other part trains at its peak rate."""
    space = np.geomspace if options.spacing == "exponential" else np.linspace
    rates = space(options.min_lr, options.max_lr, options.steps).tolist()
    window = max(3, round(WINDOW_SHARE * options.steps)) | 1
    series, prefixes = state.accumulator.series, state.accumulator.prefixes
    losses: list[float] = []
    weights: list[float] = []
    ending = "reached its highest rate"
    for step, rate in enumerate(rates):
        state.step(dict.fromkeys(parts, rate))
        if state.accumulator.is_skipping():
            ending = "stopped at a loss that was not finite"
            break
        points = [series.at(step, f"{prefixes[name]}loss") for name in parts]
        weights.append(min(weight for _, weight in points))
        losses.append(sum(total / weight for total, weight in points) if weights[-1] else 0.0)
        if _has_blown_up(np.array(losses), np.array(weights), window):
            ending = "stopped when the loss had risen far above its start"
            break
    if not any(weights):
        raise diverged(f"the survey had no finite loss, even at a rate of {options.min_lr:g}")

    smoothed = _smooth(np.array(losses), np.array(weights), window)
    if not (suggested := suggest(np.array(rates[: len(losses)]), smoothed)):
        ending += "; the loss never fell, so the optimizer's usual rate stands"
    unseen = [None] * (step + 1 - len(losses))
    return RateSurvey(
        rates=rates[: step + 1],
        losses=[*(loss if weight else None for loss, weight in zip(losses, weights, strict=True)), *unseen],
        smoothed=[*smoothed.tolist(), *unseen],
        # Two digits are all that a survey knows, and they hide the rounding of another number of ranks.
        suggested_lr=float(f"{suggested or fallback:.2g}"),
        ending=ending,
    )


def _smooth(losses: Floats, weights: Floats, window: int) -> Floats:
    """A centred mean, which does not lag. A short last batch counts by its rows."""
    total, weight = (
        np.convolve(each, np.ones(window))[window // 2 :][: len(losses)] for each in (losses * weights, weights)
    )
    return np.asarray(total / np.where(weight > 0, weight, math.nan))


def _has_blown_up(losses: Floats, weights: Floats, window: int) -> bool:
    """Judged by differences and not by ratios, as a loss may be negative or near zero."""
    if len(losses) <= window or not weights[:window].any():
        return False
    smoothed = _smooth(losses, weights, window)
    start = np.average(losses[:window], weights=weights[:window])
    noise = losses[:window][weights[:window] > 0].std()
    return bool(smoothed[-1] - start > max(abs(start), start - np.nanmin(smoothed), 4 * noise))


def suggest(rates: Floats, smoothed: Floats) -> float | None:
    """The middle of the loss's valley, whose walls are steep where its lowest point is noise. None with no fall."""
    lowest = int(np.nanargmin(smoothed))
    highest = int(np.nanargmax(smoothed[: lowest + 1]))
    if highest == lowest:
        return None
    enough = smoothed[lowest] + LEFT_TO_FALL * (smoothed[highest] - smoothed[lowest])
    fallen = float(rates[highest + np.argmax(smoothed[highest:] <= enough)])
    halfway_back = np.flatnonzero(smoothed[lowest:] > (smoothed[lowest] + smoothed[highest]) / 2)
    risen = rates[lowest + halfway_back[0]] if len(halfway_back) else rates[-1]
    return min(MAX_BOOST * fallen, math.sqrt(fallen * risen))
