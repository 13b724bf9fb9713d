"""The batch, the length and the rate that suit fine-tuning a model of a given size on so many rows."""

import math

from paceline.spec import JobSpec
from paceline.spec.decisions import Deciding
from paceline.spec.families.sized import SizedSpec
from paceline.spec.training.chunks import chunk_of_images, chunk_of_texts, usual_batch
from paceline.spec.training.optimizers import OPTIMIZERS, GroupSpec, OptimizerSpec
from paceline_trainers.data.description import Description

HEAD_BOOST = 10.0
"""A new head begins at random, and so learns at a multiple of the rate of the pretrained weights."""


def size_job(job: Deciding[JobSpec], data: Description) -> None:
    assert data.base
    rows = data.base.packed_rows or data.train_rows
    job.fill(f"suits fine-tuning on {rows:,} training rows", batch_size=usual_batch(job.spec.kind, rows))
    job.fill("suits the size of a row and the kind of device", chunk_size=_chunk_size(job.spec, data))
    steps, fewest, most = _length(job.spec, data)
    epochs = min(most, max(fewest, round(steps / math.ceil(rows / job.spec.decided_batch_size))))
    job.fill(f"about {steps} steps, within {fewest} to {most} epochs", epochs=float(epochs))
    optimizer = job.spec.optimizer
    if optimizer.awaits_default and OPTIMIZERS[optimizer.name].default_lr == OPTIMIZERS["Adam"].default_lr:
        suits = f"suits fine-tuning a model of {data.base.parameters:,} parameters"
        job.take(job.spec.replace(optimizer=_optimizer(job.spec, data)), suits)


def resolve(spec: JobSpec, options: SizedSpec, data: Description) -> JobSpec:
    return spec.replace(trainer=options.replace(task=data.target.task)) if data.target else spec


def keeps_features(spec: JobSpec, data: Description) -> bool:
    """Whether the base sees each image only once, as what it makes of an image never changes."""
    network = spec.base_model()
    assert data.base
    assert network
    return network.frozen and data.has_images and not (spec.data.augment or data.streamed) and len(data.base.head) == 1


def _chunk_size(spec: JobSpec, data: Description) -> int:
    assert data.base
    where = spec.decided_batch_size, spec.resources.devices, spec.resources.accelerator
    if not data.has_images:
        return chunk_of_texts(*where, data.base.mean_tokens, data.base.most_tokens)
    return spec.replace(chunk_size=None).rows_a_chunk if keeps_features(spec, data) else chunk_of_images(*where)


def _length(spec: JobSpec, data: Description) -> tuple[int, int, int]:
    """The steps that are enough, and the fewest and the most epochs."""
    network = spec.base_model()
    assert network
    if spec.kind == "language_model":
        return 120, 3, 10
    if keeps_features(spec, data):
        return 500, 10, 50
    return 300, 5 if network.frozen else 3, 10 if data.has_images else 20


def _optimizer(spec: JobSpec, data: Description) -> OptimizerSpec:
    network = spec.base_model()
    assert data.base
    assert network
    if network.frozen:
        return spec.optimizer
    # Through the rates that are usual for BERT's sizes: 5e-5 for its base model, and 2e-5 for its large one.
    rate = min(1e-3, max(1e-5, 5e-5 * (85e6 / max(data.base.parameters, 1)) ** (2 / 3)))
    if network.lora:
        return spec.optimizer.with_rate(_rounded(min(1e-3, 20 * rate)))
    rate = _rounded(rate / 3 if data.has_images else rate)
    groups = [GroupSpec(match=name, lr_scale=HEAD_BOOST) for name in data.base.head]
    return spec.optimizer.with_rate(rate).replace(groups=spec.optimizer.groups or groups)


def _rounded(rate: float) -> float:
    return float(f"{rate:.1g}")
