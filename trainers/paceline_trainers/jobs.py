"""Trains a job spec on one rank: reads its data, decides what is `auto`, and runs the loop."""

from collections.abc import Mapping
from pathlib import Path

from paceline.formats.arrays import DataError
from paceline.formats.checkpoint import read_manifest
from paceline.spec import JobSpec, SpecError
from paceline.spec.fields import unknown
from paceline_trainers.datasets.decoding import Location
from paceline_trainers.datasets.loading import Description, load_data
from paceline_trainers.engine import Ending, Group, Loop, Reporter, TrainingError
from paceline_trainers.engine.loop import resolve_precision
from paceline_trainers.families import FAMILIES


def train_job(
    spec: JobSpec,
    locations: Mapping[str, Location],
    folder: Path,
    *,
    resume: Path | None = None,
    group: Group | None = None,
    reporter: Reporter | None = None,
) -> Ending:
    """`locations` is keyed by the fields of `spec.data`. Checkpoints go below `folder`."""
    group, reporter = group or Group(), reporter or Reporter()
    known = Description.model_validate(read_manifest(resume, needed=()).data) if resume else None
    try:
        splits, data = load_data(spec, locations, known, reporter.alive)
    except (DataError, SpecError) as error:
        raise TrainingError("data", str(error)) from error
    if not resume:
        reporter.event("data", data.summary())

    family = FAMILIES[spec.trainer.kind]
    resolved = spec.model_copy(deep=True)
    family.resolve(resolved, data)
    resolve_precision(resolved, group.device)
    resolved.resources.accelerator = "cuda" if group.device.type == "cuda" else "cpu"
    resolved.data.features, resolved.data.target = [data.inputs.array], data.target.array
    if resolved.best and resolved.best.metric not in (metrics := resolved.trainer.metric_names()):
        raise TrainingError(
            "data", f"best.metric: for this data there is {unknown('metric', resolved.best.metric, metrics)}"
        )
    if resolved != spec:
        reporter.resolved(resolved.model_dump(mode="json"))

    description = data.model_dump(mode="json")
    loop = Loop(
        lambda: family(resolved, data),
        resolved,
        splits,
        folder,
        group=group,
        reporter=reporter,
        description=description,
    )
    return loop.train(resume)
