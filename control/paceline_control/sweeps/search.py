"""Chooses each trial's parameters, as a function of the spec, the trial's number and a fixed set of earlier results."""

import math
import random
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from paceline.spec.sweep import RangeSpec, SweepSpec

if TYPE_CHECKING:  # Optuna is imported by the first sweep, so that an idle API is no larger
    from optuna import Study
    from optuna.distributions import BaseDistribution
    from optuna.samplers import BaseSampler

Result = tuple[Mapping[str, Any], float | None]
"""A trial's parameters and its value at the first rung; None if it failed."""

SIGNIFICANT_DIGITS = 4


def informed_by(sweep: SweepSpec, number: int) -> int:
    """How many trials, from the first, this one is chosen from. Those that may be running beside it are left out."""
    at_random = min(10, max(2, (sweep.trials or 0) // 3))
    return (
        max(0, number - sweep.parallel + 1) if sweep.search == "tpe" and number >= at_random + sweep.parallel - 1 else 0
    )


def suggest(sweep: SweepSpec, number: int, earlier: Sequence[Result]) -> dict[str, Any]:
    if sweep.search == "grid" or not sweep.parameters:
        return _grid_point(sweep, number)
    from optuna.samplers import RandomSampler, TPESampler

    seed = random.Random(f"{sweep.seed} {number}").getrandbits(32)
    worst = -math.inf if sweep.mode == "max" else math.inf
    results = [(parameters, worst if value is None else value) for parameters, value in earlier]
    study = _study(sweep, results, TPESampler(seed=seed, n_startup_trials=0) if results else RandomSampler(seed))
    point = study.ask(_distributions(sweep)).params
    return {path: _value(parameter, point[path]) for path, parameter in sweep.parameters.items()}


def importances(sweep: SweepSpec, results: Sequence[Result]) -> dict[str, float]:
    """Each parameter's share, by PED-ANOVA, of what sets the best trials apart. Empty while there are too few."""
    from optuna.importance import PedAnovaImportanceEvaluator, get_param_importances
    from optuna.samplers import RandomSampler

    known = [(parameters, value) for parameters, value in results if value is not None]
    if len({value for _, value in known}) < 4 or not sweep.parameters:
        return {}
    with warnings.catch_warnings(action="ignore"):
        evaluator = PedAnovaImportanceEvaluator(target_quantile=0.25)
        shares = get_param_importances(_study(sweep, known, RandomSampler(0)), evaluator=evaluator)
    return {path: float(share) for path, share in shares.items()}


def _grid_point(sweep: SweepSpec, number: int) -> dict[str, Any]:
    """In a shuffled order, so that the first few trials, or a part of the grid, do not all share one value."""
    sizes = {path: int(size) for path, size in sweep.sizes().items()}
    random.Random(sweep.seed).shuffle(order := list(range(math.prod(sizes.values()))))
    rest, point = order[number % len(order)], {}
    for path, parameter in sweep.parameters.items():
        rest, index = divmod(rest, sizes[path])
        point[path] = parameter.value(index) if isinstance(parameter, RangeSpec) else parameter[index]
    return point


def _distributions(sweep: SweepSpec) -> dict[str, "BaseDistribution"]:
    """A choice is known by its place in the list, as it may be a whole section, and so is a step of a range."""
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    def of(parameter: RangeSpec | list[Any]) -> "BaseDistribution":
        if isinstance(parameter, list):
            return CategoricalDistribution(range(len(parameter)))
        if parameter.step:
            return IntDistribution(0, int(parameter.count) - 1)
        if parameter.type == "int":
            return IntDistribution(int(parameter.min), int(parameter.max), log=parameter.log)
        return FloatDistribution(parameter.min, parameter.max, log=parameter.log)

    return {path: of(parameter) for path, parameter in sweep.parameters.items()}


def _value(parameter: RangeSpec | list[Any], drawn: Any) -> Any:
    if isinstance(parameter, list):
        return parameter[drawn]
    if parameter.step:
        return parameter.value(drawn)
    if parameter.type == "int":
        return int(drawn)
    # Short enough to read, with more digits in a range that is narrow for its size.
    narrowness = max(
        0, round(math.log10(max(abs(parameter.min), abs(parameter.max)) / (parameter.max - parameter.min)))
    )
    return float(min(max(float(f"{drawn:.{SIGNIFICANT_DIGITS + narrowness}g}"), parameter.min), parameter.max))


def _drawn(parameter: RangeSpec | list[Any], value: Any) -> Any:
    if isinstance(parameter, list):
        return parameter.index(value)
    return round((value - parameter.min) / parameter.step) if parameter.step else value


def _study(sweep: SweepSpec, results: Sequence[tuple[Mapping[str, Any], float]], sampler: "BaseSampler") -> "Study":
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=sampler, direction="maximize" if sweep.mode == "max" else "minimize")
    distributions = _distributions(sweep)
    for parameters, value in results:
        point = {path: _drawn(parameter, parameters[path]) for path, parameter in sweep.parameters.items()}
        study.add_trial(optuna.trial.create_trial(params=point, distributions=distributions, value=value))
    return study
