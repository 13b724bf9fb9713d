"""Trains a job spec on one rank: describes its data, resolves the spec, loads, builds, and runs the loop."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from paceline.formats.files.streams import DataError
from paceline.formats.lineage import Lineage
from paceline.formats.pretrained import PretrainedError
from paceline.formats.rules import Since
from paceline.machine import usable_memory
from paceline.spec import JobSpec, SpecError, TrainingSpec
from paceline.spec.decisions import Deciding, decided_between
from paceline.spec.training.memory import Footprint
from paceline.spec.training.pretrained import BASE, BASE_FIELD
from paceline_trainers import own_code
from paceline_trainers.data.cache import Location
from paceline_trainers.data.description import Description
from paceline_trainers.data.loading import DataContext
from paceline_trainers.data.streaming.index import patiently
from paceline_trainers.engine import Ending, Group, Loop, Reporter, Splits, Trainer, TrainingError
from paceline_trainers.engine.compile.kernels import KernelFolders
from paceline_trainers.engine.decisions import EpochController
from paceline_trainers.engine.deferred import deferring
from paceline_trainers.engine.errors import advising_on_determinism
from paceline_trainers.engine.loop import restoring_threads, use_threads
from paceline_trainers.engine.optim.survey import survey_rates
from paceline_trainers.engine.randomness import Seeder
from paceline_trainers.engine.train_state import TrainState
from paceline_trainers.families.family import family_of
from paceline_trainers.inference.loading import exported
from paceline_trainers.resolving import as_it_began, resolve
from paceline_trainers.stored import StoredModel
from paceline_trainers.threads import threads_for, without_spinning
from paceline_trainers.warm_start import WarmWeights

JobSpec.model_rebuild()  # once, in the fork server, and not in each rank


def train_job(
    given: JobSpec,
    locations: Mapping[str, Location],
    folder: Path,
    *,
    resume: Path | None = None,
    warm_start: Path | None = None,
    group: Group | None = None,
    reporter: Reporter | None = None,
    kernels: KernelFolders | None = None,
    lineage: Lineage | None = None,
) -> Ending:
    """`locations` is keyed like the spec's `uploads()`. Checkpoints go below `folder`, and compiled steps in `kernels`.

    `warm_start` is the checkpoint that the spec's field of that name stands for. A job that resumes has no use for it.
    On a CPU, the job chooses how many of this process's threads to use, and its checkpoints record that.
    """
    group, reporter = group or Group(), reporter or Reporter()
    stored, has_own_code = StoredModel(resume, needed=()) if resume else None, bool(given.factories())
    # Several ranks have a worker, which has checked the hashes. Each would read all of the weights to do so again.
    warm = WarmWeights(warm_start, is_checked=group.size > 1) if warm_start and not resume else None
    job = Deciding(given)
    if stored:
        job.take(as_it_began(given, stored.spec), "as in the checkpoint that it goes on from")
    elif warm:
        job.take(warm.inherit(given), "as in the job whose weights it starts from")
    quiet = Reporter() if stored else reporter  # a job says only once what it read
    resumed_data, warm_data = (each.data if each else None for each in (stored, warm))
    context = DataContext(locations, quiet, reporter.alive, resumed_data, warm_data, given.data.rules)
    Seeder(given.seed, group.device, has_own_code).seed("data")  # a dataset that shuffles does so alike on all ranks
    try:
        code = own_code.unpack(locations["code"]) if given.code else None
        spec, data, splits = _prepare(job, context, group)
    except (DataError, SpecError) as error:
        raise TrainingError("data", str(error)) from error
    except PretrainedError as error:
        raise TrainingError("data", f"{BASE_FIELD}: {error}") from error
    for path, fault in spec.unknown_metrics(validated=bool(splits.validation)).items():
        raise TrainingError("data", f"{'.'.join(path)}: with this data, {fault}")
    if job.decided:
        reporter.decided(job.decided)

    told, most_threads = False, torch.get_num_threads()

    def build() -> Trainer:
        nonlocal told
        use_threads(most_threads)  # the first weights must not depend on whether a survey came before
        with deferring(spec.shard_weights and group.size > 1):
            trainer = family_of(spec).build(spec.trainer, data)
        if group.device.type == "cpu" and (data.base or context).rules >= Since.ALIGNED_WEIGHTS:
            _align_weights(trainer)
        if warm and (account := warm.load_into(trainer, spec, data)) and not told:
            reporter.event("warm_start", account)
        if group.device.type == "cpu" and not resume:
            use_threads(threads := threads_for(spec, trainer, data, most_threads))
            if most_threads > 1 and not (told or spec.resources.max_threads):
                choice = f"{threads} of its {most_threads} threads, which suits the size of a chunk's work"
                reporter.event("threads", f"Each rank computes on {choice}. To choose, set resources.max_threads.")
        reporter.built(_footprint(trainer, group.device))
        told = True
        return trainer

    def new_state(trial: TrainingSpec) -> TrainState:
        return TrainState(build, trial.replace(compile=False), splits, group, has_own_code, reporter)

    with closing(splits), restoring_threads(), without_spinning(), advising_on_determinism(has_own_code):
        if spec.watches() and not spec.trainer.metric_names() and not resume:
            EpochController(spec, new_state(spec), bool(splits.validation)).rehearse(splits)
        spec, suggestions = (spec, {}) if resume else survey_rates(new_state, spec, reporter)
        if surveyed := decided_between(job.spec, spec, "found by the survey"):
            reporter.decided(surveyed)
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
            copies=data.base.copies() if data.base else None,
            own_code=has_own_code,
            kernels=kernels,
            lineage=lineage,
        )
        return loop.train(resume)


def _align_weights(trainer: Trainer) -> None:
    """A matrix-vector product in fp32 rounds by its matrix's address, and a gathered weight's is a multiple of 64."""
    for each in (each for part in trainer.parts.values() for each in part.module.parameters()):
        if type(each) is torch.nn.Parameter and each.dtype == torch.float32 and each.data_ptr() % 64:
            each.data = each.data.clone()


def _footprint(trainer: Trainer, device: torch.device) -> Footprint:
    weights = [each for part in trainer.parts.values() for each in part.module.parameters()]
    sized = [each for each in weights if not torch.nn.parameter.is_lazy(each)]
    capacity = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else usable_memory()
    return Footprint(
        sum(each.nbytes for each in sized), sum(each.nbytes for each in sized if each.requires_grad), capacity
    )


def _prepare(job: Deciding[JobSpec], context: DataContext, group: Group) -> tuple[JobSpec, Description, Splits]:
    if base := context.locations.get(BASE):
        base = patiently(partial(exported, base), context.alive)
        context = replace(context, locations={**context.locations, BASE: base})
    loader = family_of(job.spec).loader(context)
    data = loader.describe(job.spec, job.spec.trainer)
    resolve(job, data, group.device)
    return job.spec, data, loader.load(job.spec, job.spec.trainer)
