"""All that training and prediction need to know about one kind of trainer."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from paceline.spec import JobSpec
from paceline.spec.decisions import Deciding
from paceline_trainers.data.description import Description
from paceline_trainers.data.loading import Loader
from paceline_trainers.data.rows import RowLoader
from paceline_trainers.engine import Trainer
from paceline_trainers.families.predictor import Predictor


@dataclass(frozen=True)
class Family:
    """Its functions take `options`, the spec's `trainer` section, as an instance of the family's own spec class."""

    build: Callable[[Any, Description], Trainer]
    """`build(options, data)` makes the trainer, for a job or from a checkpoint. The options are resolved."""
    resolve: Callable[[JobSpec, Any, Description], JobSpec] = lambda spec, options, data: spec
    """`resolve(spec, options, data)` returns a spec with the `auto` options decided. It changes no argument."""
    loader: type[Loader] = RowLoader
    predictor: type[Predictor] = Predictor
    backbone: str | None = None
    """The prefix of its network's weights. Families that have one can warm-start from each other."""
    defaults: Callable[[Deciding[JobSpec], Description], None] = lambda job, data: None
    """Before `resolve`, decides the job's own `auto` fields, such as `epochs`. The rest get the general defaults."""


def family_of(spec: JobSpec) -> Family:
    family: Family = resolve_name(spec.trainer.chosen_family)
    return family
