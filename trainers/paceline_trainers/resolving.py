"""From the spec that was given to the one that is trained. Each function returns a new spec."""

import torch

from paceline.spec import JobSpec
from paceline_trainers.datasets.description import Description
from paceline_trainers.engine.train_state import resolve_precision
from paceline_trainers.families.family import family_of


def resolve(given: JobSpec, data: Description, device: torch.device) -> JobSpec:
    """Fill in all that the data and the device decide. Only an `auto` learning rate is left, for the survey."""
    spec = given.replace(
        data=given.data.replace(**data.detected),
        precision=resolve_precision(given, device),
        resources=given.resources.replace(accelerator="cuda" if device.type == "cuda" else "cpu"),
    )
    return family_of(spec).resolve(spec, spec.trainer, data)


def keep_choices(spec: JobSpec, stored: JobSpec) -> JobSpec:
    """A script resumes from its own spec, which lacks what a survey or a warm start chose."""
    for path, (optimizer, _) in {"optimizer": (stored.optimizer, []), **stored.optimizers(spec.parts)}.items():
        spec = spec.with_rate(path, optimizer.peak)
    if not spec.warm_start:
        return spec
    return spec.replace(trainer=stored.trainer, data=spec.data.replace(image_size=stored.data.image_size))
