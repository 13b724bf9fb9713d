"""Decides what a spec leaves to the data, to the device, or to the checkpoint that the job goes on from."""

import torch

from paceline.spec import JobSpec, TrainingSpec
from paceline.spec.decisions import Deciding
from paceline.spec.families.sized import SIZED
from paceline_trainers.data.description import Description
from paceline_trainers.engine.train_state import resolve_precision
from paceline_trainers.families.family import family_of


def resolve(job: Deciding[JobSpec], data: Description, device: torch.device) -> None:
    """Only `compile`, and the rates that a survey is to find, are left for later."""
    family, accelerator = family_of(job.spec), "cuda" if device.type == "cuda" else "cpu"
    job.take(job.spec.replace(data=job.spec.data.replace(**data.detected)), "read from the training data")
    job.take(job.spec.replace(resources=job.spec.resources.fill(accelerator=accelerator)), "the kind of device it got")
    job.fill(
        f"the default on this {'GPU' if accelerator == 'cuda' else 'CPU'}",
        precision=resolve_precision(job.spec, device),
    )
    family.defaults(job, data)

    general = {name: TrainingSpec.model_fields[name].default for name in SIZED if name != "chunk_size"}
    job.fill("the general default", **general)
    job.fill("each device's share of a batch", chunk_size=job.spec.replace(chunk_size=None).rows_a_chunk)
    if (optimizer := job.spec.optimizer).awaits_default:
        job.take(job.spec.replace(optimizer=optimizer.with_rate(optimizer.peak)), f"usual for {optimizer.name}")
    job.take(family.resolve(job.spec, job.spec.trainer, data), "the trainer's choice for this data")


def as_it_began(spec: JobSpec, stored: JobSpec) -> JobSpec:
    """`train` resumes from the user's own spec. What the data cannot decide a second time is the checkpoint's."""
    for path, (optimizer, _) in {"optimizer": (stored.optimizer, []), **stored.optimizers(spec.parts)}.items():
        spec = spec.with_rate(path, optimizer.peak) if path in spec.auto_rates() else spec
    kept = [name for name in ("compile", "early_stopping", "ema_decay") if getattr(spec, name) == "auto"]
    spec = spec.replace(**{name: getattr(stored, name) for name in kept})
    if stored.trainer.network_name == "tabular" and spec.optimizer.name == stored.optimizer.name == "AdamW":
        decay = {"weight_decay": stored.optimizer.args.get("weight_decay", 0.01)}  # torch's, as release 0.2.0 left it
        spec = spec.replace(optimizer=spec.optimizer.replace(args=decay | spec.optimizer.args))
    if spec.warm_start:
        return spec.replace(trainer=stored.trainer, data=spec.data.replace(image_size=stored.data.image_size))
    return spec
