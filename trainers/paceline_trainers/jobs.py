"""Trains a job spec on one rank: reads its data, decides what is `auto`, and runs the loop."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from paceline.formats.checkpoint import read_manifest
from paceline.formats.streams import DataError
from paceline.spec import JobSpec, SpecError
from paceline.spec.fields import unknown
from paceline.spec.trainers import SupervisedSpec
from paceline_trainers import own_code
from paceline_trainers.datasets.cache import Location
from paceline_trainers.datasets.description import Description
from paceline_trainers.datasets.loading import Loader
from paceline_trainers.engine import Ending, Group, Loop, Reporter, TrainingError
from paceline_trainers.engine.loop import resolve_precision
from paceline_trainers.engine.randomness import Noise
from paceline_trainers.families import FAMILIES
from paceline_trainers.networks import choose_network


def train_job(
    given: JobSpec,
    locations: Mapping[str, Location],
    folder: Path,
    *,
    resume: Path | None = None,
    group: Group | None = None,
    reporter: Reporter | None = None,
) -> Ending:
    """`locations` is keyed like the spec's `uploads()`. Checkpoints go below `folder`."""
    group, reporter = group or Group(), reporter or Reporter()
    spec, has_own_code = given.model_copy(deep=True), bool(given.factories())
    known = Description.model_validate(read_manifest(resume, needed=()).data) if resume else None
    Noise(spec.seed, group.device, has_own_code).seed("data")  # a dataset that shuffles does so alike on all ranks
    try:
        code = own_code.unpack(locations["code"]) if spec.code else None
        loader = Loader(spec, locations, known, reporter)
        splits, data = loader.load(), loader.description
    except (DataError, SpecError) as error:
        raise TrainingError("data", str(error)) from error

    resolve_precision(spec, group.device)
    spec.resources.accelerator = "cuda" if group.device.type == "cuda" else "cpu"
    if isinstance(spec.trainer, SupervisedSpec):
        spec.trainer.network = choose_network(spec.trainer.network, data.shape, data.train_rows)
        if spec.best and spec.best.metric not in (metrics := spec.trainer.metric_names()):
            raise TrainingError("data", f"best.metric: this data gives {unknown('metric', spec.best.metric, metrics)}")
    if spec != given:
        reporter.resolved(spec.model_dump(mode="json"))

    loop = Loop(
        partial(FAMILIES[spec.trainer.kind], spec.trainer, data),
        spec,
        splits,
        folder,
        group=group,
        reporter=reporter,
        description=data.model_dump(mode="json"),
        code=code,
        own_code=has_own_code,
    )
    return loop.train(resume)
