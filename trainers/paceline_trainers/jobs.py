"""Trains a job spec on one rank: reads its data, decides what is `auto`, and runs the loop."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from paceline.formats.checkpoint import read_manifest
from paceline.formats.streams import DataError
from paceline.spec import JobSpec, SpecError
from paceline.spec.generative import GenerativeSpec
from paceline.spec.off_policy import OffPolicySpec
from paceline.spec.representation import RepresentationSpec
from paceline.spec.routing import RoutingSpec
from paceline.spec.trainers import CustomSpec, SupervisedSpec
from paceline_trainers import own_code
from paceline_trainers.datasets.cache import Location
from paceline_trainers.datasets.description import Description
from paceline_trainers.datasets.instances import load_instances
from paceline_trainers.datasets.loading import Loader
from paceline_trainers.engine import Ending, Group, Loop, Reporter, Splits, Trainer, TrainingError
from paceline_trainers.engine.decisions import EpochController
from paceline_trainers.engine.randomness import Seeder
from paceline_trainers.engine.survey import survey_rates
from paceline_trainers.engine.train_state import TrainState, resolve_precision
from paceline_trainers.families import FAMILIES, encoder_defaults
from paceline_trainers.families.defaults import resolve
from paceline_trainers.families.off_policy.setup import load_experience
from paceline_trainers.networks import choose_network
from paceline_trainers.warm_start import WarmStart


def train_job(
    given: JobSpec,
    locations: Mapping[str, Location],
    folder: Path,
    *,
    resume: Path | None = None,
    warm_start: Path | None = None,
    group: Group | None = None,
    reporter: Reporter | None = None,
) -> Ending:
    """`locations` is keyed like the spec's `uploads()`. Checkpoints go below `folder`.

    `warm_start` is the checkpoint that the spec's field of that name stands for. A job that resumes has no use for it.
    """
    group, reporter = group or Group(), reporter or Reporter()
    spec, has_own_code, known = given.model_copy(deep=True), bool(given.factories()), None
    if resume:
        manifest = read_manifest(resume, needed=())
        known = Description.model_validate(manifest.data)
        _keep_choices(spec, JobSpec.model_validate(manifest.spec))
    warm = WarmStart(warm_start) if warm_start and not resume else None
    if warm:
        warm.lend_network(spec)
    Seeder(spec.seed, group.device, has_own_code).seed("data")  # a dataset that shuffles does so alike on all ranks
    try:
        code = own_code.unpack(locations["code"]) if spec.code else None
        splits, data = _load(spec, locations, reporter, known, warm.data if warm else None)
    except (DataError, SpecError) as error:
        raise TrainingError("data", str(error)) from error

    resolve_precision(spec, group.device)
    spec.resources.accelerator = "cuda" if group.device.type == "cuda" else "cpu"
    if isinstance(spec.trainer, SupervisedSpec):
        spec.trainer.network = choose_network(spec.trainer.network, data.shape, data.train_rows)
    elif isinstance(spec.trainer, GenerativeSpec):
        resolve(spec.trainer, data)
    elif isinstance(spec.trainer, RepresentationSpec):
        encoder_defaults.resolve(spec.trainer, data, spec.batch_size)
    for path, fault in spec.unknown_metrics(validated=bool(splits.validation)).items():
        raise TrainingError("data", f"{'.'.join(path)}: with this data, {fault}")

    told = False

    def build() -> Trainer:
        nonlocal told
        trainer = FAMILIES[spec.trainer.kind](spec.trainer, data)
        if warm and (account := warm.load_into(trainer, spec.trainer.kind, data)) and not told:
            reporter.event("warm_start", account)
        told = True
        return trainer

    new_state = partial(TrainState, build, splits=splits, group=group, own_code=has_own_code, reporter=reporter)
    if isinstance(spec.trainer, CustomSpec) and spec.watches() and not resume:
        EpochController(spec, new_state(spec), bool(splits.validation)).rehearse(splits)
    suggestions = {} if resume else survey_rates(new_state, spec, reporter)
    if spec != given:
        reporter.resolved(spec.model_dump(mode="json"))
    if spec.survey and spec.survey.only:
        reporter.summary(suggestions)
        return Ending.FINISHED

    loop = Loop(
        build,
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


def _load(
    spec: JobSpec,
    locations: Mapping[str, Location],
    reporter: Reporter,
    known: Description | None,
    earlier: Description | None,
) -> tuple[Splits, Description]:
    news, alive = Reporter() if known else reporter, reporter.alive  # a job says only once what it read
    if isinstance(spec.trainer, RoutingSpec):
        return load_instances(spec.trainer, locations, news, alive), Description()
    if isinstance(spec.trainer, OffPolicySpec):
        return load_experience(spec.trainer, locations.get("train"), known or earlier, news, alive)
    loader = Loader(spec, locations, news, alive, known, earlier)
    return loader.load(), loader.description


def _keep_choices(spec: JobSpec, stored: JobSpec) -> None:
    """A script resumes from its own spec, in which a survey's or a warm start's choices were never written."""
    by_part = ((part.optimizer, stored.part(name).optimizer) for name, part in spec.parts.items())
    for ours, theirs in [(spec.optimizer, stored.optimizer), *by_part]:
        if ours and theirs and ours.lr == "auto":
            ours.lr = theirs.lr
    if spec.warm_start:
        spec.trainer = stored.trainer
        spec.data.image_size = stored.data.image_size
