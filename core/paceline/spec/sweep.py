"""The `sweep` section of a spec, and the job that each of its trials runs."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import reduce
from itertools import product
from operator import getitem
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidatorFunctionWrapHandler, WrapValidator, model_validator

from paceline.spec.fields import ANY_CASE, NOT_BOOLEAN, Count, Name, Positive, Section, is_auto
from paceline.spec.labels import LABELS
from paceline.spec.overrides import overridden
from paceline.spec.problems import SpecError, validate
from paceline.spec.training.watches import BestSpec, Mode, infer_mode, missing_mode
from paceline.spec.workload import WorkloadSpec
from paceline.spec.workloads import parse_job, parse_new_job

MAX_TRIALS = 10_000
MAX_PARAMETERS = 50
MAX_CHOICES = 1000
"""Over all parameters, as each is checked at submit."""
DEFAULT_TRIALS = 20
MAX_SHOWN_SECTIONS = 24

Document = dict[str, Any]
Number = Annotated[int | float, Field(ge=-1e30, le=1e30), NOT_BOOLEAN]


class RangeSpec(Section):
    min: Number
    max: Number
    log: bool = False
    step: Positive | None = None
    type: Annotated[Literal["int", "float"], ANY_CASE] | None = Field(None, description="By default, as the field's.")

    @model_validator(mode="after")
    def _has_values(self) -> Self:
        if not self.min < self.max:
            raise ValueError(
                f"min ({self.min:g}) must be below max ({self.max:g}); for one value, write [{self.min:g}]"
            )
        if self.log and (self.min <= 0 or self.step):
            raise ValueError("with log, min must be above 0, and there is no step")
        if self.type == "int" and any(each % 1 for each in (self.min, self.max, self.step or 1)):
            raise ValueError("with type int, min, max and step must be whole numbers")
        return self

    @property
    def count(self) -> float:
        """Of its values."""
        step = self.step or (1 if self.type == "int" and not self.log else None)
        return math.floor(min((self.max - self.min) / step, 1e18) + 1e-9) + 1 if step else math.inf

    def value(self, index: int) -> float:
        value = self.min + index * (self.step or 1)
        return round(value) if self.type == "int" else float(f"{value:.12g}")


def _range_or_choices(value: Any, _: ValidatorFunctionWrapHandler) -> RangeSpec | list[Any]:
    if isinstance(value, Mapping | RangeSpec):
        return RangeSpec.model_validate(value)
    if not isinstance(value, list) or not value:
        raise ValueError("must be a list of one or more values, or a range such as {min: 1e-5, max: 0.1, log: true}")
    return value


def _flattened(value: Any, prefix: str = "") -> Any:
    """`optimizer: {lr: […]}` is `optimizer.lr: […]`."""
    if not isinstance(value, dict):
        return {} if value is None else value
    flat: dict[str, Any] = {}
    for key, each in value.items():
        is_section = isinstance(each, dict) and each and all(isinstance(one, dict | list) for one in each.values())
        flat |= _flattened(each, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": each}
    return flat


Parameter = Annotated[RangeSpec | list[Any], WrapValidator(_range_or_choices)]


class HalvingSpec(Section):
    min_epochs: Count = Field(1, description="The first rung.")
    factor: Annotated[Count, Field(ge=2)] = Field(
        3, description="One in so many trials goes on, for so many times as long."
    )
    max_epochs: Positive | None = Field(None, description="No rung is this late. By default, the job's `epochs`.")


class SweepSpec(Section):
    parameters: Annotated[dict[Name, Parameter], BeforeValidator(_flattened)] = Field({}, max_length=MAX_PARAMETERS)
    trials: Annotated[Count, Field(le=MAX_TRIALS)] | None = Field(None, description="By default 20, or the whole grid.")
    search: Annotated[Literal["tpe", "random", "grid"], ANY_CASE] = "tpe"
    parallel: Annotated[Count, Field(le=1000)] = Field(2, description="Trials at once.")
    halving: Annotated[
        HalvingSpec | None, BeforeValidator(lambda value: {} if value is True else None if value is False else value)
    ] = None
    folds: Annotated[Count, Field(ge=2, le=100)] | None = Field(
        None, description="A trial is the mean of so many jobs."
    )
    metric: Name | None = Field(None, description="By default, the job's `best`.")
    mode: Mode | None = None
    seed: Annotated[int, Field(ge=0, le=2**63 - 1), NOT_BOOLEAN] = 0

    @property
    def rungs(self) -> list[int]:
        """The epochs at which trials are compared. After the last, those that are left run to their end."""
        if not (halving := self.halving):
            return []
        rungs: list[int] = []
        while halving.factor ** (len(rungs) + 1) <= max(self.trials or 0, halving.factor):
            rungs.append(halving.min_epochs * halving.factor ** len(rungs))
        return [epoch for epoch in rungs if epoch < (halving.max_epochs or math.inf)]

    def sizes(self) -> dict[str, float]:
        return {
            path: each.count if isinstance(each, RangeSpec) else len(each) for path, each in self.parameters.items()
        }


class SweepSection(Section):
    """A job's spec, with this section added."""

    model_config = Section.model_config | {"extra": "allow"}

    sweep: SweepSpec


def trial_document(job: Document, sweep: SweepSpec, parameters: Mapping[str, Any], fold: int = 0) -> Document:
    changes, resources = dict(parameters), job.get("resources")
    # Rounding depends on the threads, and one is the only number that every worker has for each device.
    if "command" not in job and not (isinstance(resources, Mapping) and resources.keys() & {"max_threads", "cpus"}):
        changes.setdefault("resources.max_threads", 1)
    if sweep.folds:
        names = ("env.FOLDS", "env.FOLD") if "command" in job else ("data.split.folds", "data.split.fold")
        changes |= dict(zip(names, (sweep.folds, fold), strict=True))
    return overridden(job, changes)


Check = Callable[[WorkloadSpec], WorkloadSpec]


def parse_sweep(document: object, check: Check = lambda spec: spec) -> tuple[Document, SweepSpec, WorkloadSpec]:
    """The job's own document, the sweep with its defaults decided, and one trial's spec as `check` returns it.

    Each choice and each end of a range is tried in the spec, so that what its field would refuse is refused now.
    """
    sweep = validate(SweepSection, document).sweep
    job = {key: value for key, value in dict(document).items() if key != "sweep"}  # type: ignore[call-overload]
    if not (sweep.parameters or sweep.folds):
        raise SpecError({"sweep.parameters": "is required, unless the sweep has `folds`"})
    if sum(len(each) for each in sweep.parameters.values() if isinstance(each, list)) > MAX_CHOICES:
        raise SpecError({"sweep.parameters": f"may list {MAX_CHOICES:,} values in all; give a range"})
    if labels := [path for path in sweep.parameters if path.partition(".")[0] in {"name", "metrics", *LABELS}]:
        raise SpecError({f"sweep.parameters.{labels[0]}": "belongs to the whole sweep, and cannot vary"})
    first = {path: next(_ends(each)) for path, each in sweep.parameters.items()}

    def attempt(changed: Mapping[str, Any]) -> WorkloadSpec:
        try:
            return check(parse_new_job(trial_document(job, sweep, first | dict(changed))))
        except SpecError as error:
            problems = dict(_blamed(*each, first, changed) for each in error.problems.items())
            remedy = next(filter(None, (_as_sections(field, job, sweep) for field in error.problems)), "")
            raise SpecError({path: text + remedy for path, text in problems.items()}) from None

    example = attempt({})
    for path, parameter in sweep.parameters.items():
        if isinstance(parameter, RangeSpec):
            parameter.type = parameter.type or _type_of(path, parameter, attempt)
        for value in _ends(parameter):
            attempt({path: value})
    sweep = sweep.replace(trials=_trials(sweep), **_objective(sweep, example))
    if (
        sweep.halving
        and "epochs" not in sweep.parameters
        and isinstance(epochs := getattr(example, "epochs", None), float)
    ):
        sweep = sweep.replace(halving=sweep.halving.fill(max_epochs=epochs))
    if sweep.halving and not sweep.rungs:
        raise SpecError(
            {"sweep.halving.min_epochs": f"must be below the {sweep.halving.max_epochs:g} epochs of a trial"}
        )
    return _keeping_the_best(job, sweep, first), sweep, example


def _ends(parameter: RangeSpec | list[Any]) -> Iterator[Any]:
    if isinstance(parameter, list):
        yield from parameter
    else:
        yield from (
            parameter.min,
            parameter.max,
            *([parameter.value(1)] if parameter.step and parameter.count > 1 else []),
        )


def _blamed(field: str, text: str, first: Mapping[str, Any], changed: Mapping[str, Any]) -> tuple[str, str]:
    related = [path for path in first if f"{path}.".startswith(f"{field}.") or f"{field}.".startswith(f"{path}.")]
    if not (path := next(iter([*changed, *related]), None)):
        return field, text
    return f"sweep.parameters.{path}", f"with {(dict(first) | dict(changed))[path]!r:.100}, {field}: {text}"


def _as_sections(field: str, job: Document, sweep: SweepSpec) -> str:
    """If `field` suits only some of the kinds that are swept, how to list whole sections that say the same."""
    for path, kinds in sweep.parameters.items():
        section, _, key = path.rpartition(".")
        if key not in ("name", "kind", "method") or not isinstance(kinds, list):
            continue
        inner = [each for each in sweep.parameters if each.startswith(f"{section}.")]
        options = {each: list(_ends(sweep.parameters[each])) for each in inner if each != path}
        if field not in options:
            continue
        if len(kinds) * math.prod(map(len, options.values())) > MAX_SHOWN_SECTIONS:
            return f"\nTo give each {key} its own options, sweep {section} itself, as a list of whole sections."
        others = {each: next(_ends(values)) for each, values in sweep.parameters.items() if each not in inner}
        sections, suited = [], set()
        for kind, *values in product(kinds, *options.values()):
            suiting = {path: kind}
            for each, value in zip(options, values, strict=True):
                with suppress(SpecError):
                    parse_job(trial_document(job, sweep, others | suiting | {each: value}))
                    suiting[each] = value
                    suited.add((each, repr(value)))
            if (whole := reduce(getitem, section.split("."), overridden(job, suiting))) not in sections:
                sections.append(whole)
        if all((each, repr(value)) in suited for each, values in options.items() for value in values):
            listed = json.dumps(sections, ensure_ascii=False, default=str)
            return (
                f"\nTo give each {key} its own options, sweep this in place of {', '.join(inner)}:\n{section}: {listed}"
            )
    return ""


def _type_of(
    path: str, parameter: RangeSpec, attempt: Callable[[Mapping[str, Any]], WorkloadSpec]
) -> Literal["int", "float"]:
    """Ends that are whole mean whole numbers, unless the field takes fractions, as a rate of dropout does."""
    whole = not any(each % 1 for each in (parameter.min, parameter.max, parameter.step or 1))
    written_whole = isinstance(parameter.min, int) and isinstance(parameter.max, int)
    if whole and written_whole and (path == "epochs" or _is_untyped(path)):
        return "int"
    try:
        attempt({path: parameter.min + (parameter.max - parameter.min) / math.pi})
    except SpecError:
        if whole:
            return "int"
        raise
    return "float"


def _is_untyped(path: str) -> bool:
    return path.startswith(("env.", "command.")) or ("args." in path and "optimizer." not in path)


def _trials(sweep: SweepSpec) -> int:
    sizes = sweep.sizes()
    if sweep.search != "grid":
        return sweep.trials or (DEFAULT_TRIALS if sizes else 1)
    if endless := [path for path, size in sizes.items() if size == math.inf]:
        raise SpecError({f"sweep.parameters.{endless[0]}": "for a grid, give a list of values, or a range with a step"})
    if (total := math.prod(sizes.values())) > MAX_TRIALS:
        most = max(sizes, key=sizes.__getitem__)
        limit = f"the grid has {total:,} points, and may have {MAX_TRIALS:,}; use fewer, or `search: random`"
        raise SpecError({f"sweep.parameters.{most}": f"has {sizes[most]:,} values, so {limit}"})
    return int(min(sweep.trials or total, total))


def _objective(sweep: SweepSpec, example: WorkloadSpec) -> dict[str, Any]:
    """What is left out here, the first trial decides."""
    best = watch if isinstance(watch := getattr(example, "best", None), BestSpec) else None
    printed = list(getattr(example, "metrics", ()))
    metric = sweep.metric or (best.metric if best else printed[0] if len(printed) == 1 else None)
    if not metric:
        if not hasattr(example, "trainer"):
            raise SpecError({"sweep.metric": f"is required for a {example.kind}"})
        return {}
    mode = sweep.mode or (best.mode if best and best.metric == metric else None) or infer_mode(metric)
    if not mode and not _is_unknown(example, metric):
        raise SpecError({"sweep.mode": missing_mode(metric)})
    return {"metric": metric, "mode": mode or "min"}


def _is_unknown(example: WorkloadSpec, metric: str) -> bool:
    """A name that the trainer surely lacks needs no mode: the first trial will list those that it has."""
    names = example.trainer.metric_names() if hasattr(example, "trainer") else []
    return bool(names) and metric not in names


def _keeping_the_best(job: Document, sweep: SweepSpec, first: Mapping[str, Any]) -> Document:
    """The winner's best checkpoint should be that of the epoch that it won with."""
    has_own = job.get("best") and not is_auto(job["best"])
    if not sweep.metric or has_own or any(path.partition(".")[0] == "best" for path in first):
        return job
    changed = job | {"best": {"metric": sweep.metric, "mode": sweep.mode}}
    try:
        parse_job(trial_document(changed, sweep, first))
    except SpecError:  # a test score must not pick the checkpoint
        return job
    return changed
