"""From the spec that was given to the one that is trained. Each function returns a new spec."""

import torch

from paceline.spec import JobSpec
from paceline.spec.families.supervised import SupervisedSpec
from paceline_trainers.data.description import Description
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
    """A script resumes from its own spec, which lacks what a survey, a warm start or a table's size chose."""
    for path, (optimizer, _) in {"optimizer": (stored.optimizer, []), **stored.optimizers(spec.parts)}.items():
        spec = spec.with_rate(path, optimizer.peak)
    spec = spec.replace(compile=stored.compile) if spec.compile == "auto" else spec
    options = stored.trainer if spec.warm_start else spec.trainer
    if isinstance(spec.trainer, SupervisedSpec) and stored.trainer.network_name == "tabular":
        # Whether these two have defaults depends on `epochs`, which a script may give only when it resumes.
        kept = {name: getattr(spec, name) or getattr(stored, name) for name in ("early_stopping", "ema_decay")}
        options = options.replace(left_open=[each for each in spec.trainer.left_open or [] if each not in kept])
        spec = spec.replace(**kept)
    image_size = stored.data.image_size if spec.warm_start else spec.data.image_size
    return spec.replace(trainer=options, data=spec.data.replace(image_size=image_size))
