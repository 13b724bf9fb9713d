"""The estimates of a job's memory that are stored with it, by which placement chooses its devices."""

import math
from itertools import accumulate

from sqlalchemy.orm import Session

from paceline.formats.architecture import Architecture
from paceline.spec import JobSpec, WorkloadSpec
from paceline.spec.training.estimate import estimate, least_bytes
from paceline.spec.training.pretrained import BASE_FIELD
from paceline_control.scheduler.fit import OnDevices
from paceline_control.scheduler.fleet import Fleet
from paceline_control.store.contents import inputs, outputs, pretrained
from paceline_control.store.models import Job

Estimates = dict[str, list[OnDevices]]
"""By the kind of device."""
SPACING = 1.1
"""Of the numbers of devices for which an elastic job has an estimate."""


def estimates(spec: WorkloadSpec, model: Architecture | None) -> Estimates:
    """A job that says what memory it needs has none."""
    if not (isinstance(spec, JobSpec) and model) or (wanted := spec.resources).gpu_memory:
        return {}
    use, counts, found = spec.memory_use(), [wanted.fewest], {}
    while counts[-1] < wanted.devices:
        counts.append(min(wanted.devices, max(counts[-1] + 1, math.floor(counts[-1] * SPACING))))
    for kind in ("cuda",) if wanted.memory else ("cuda", "cpu"):
        # It may get any number of devices above the one that it waits for, and some numbers take more memory.
        most = [*accumulate((estimate(use, model, kind, each).total for each in counts[::-1]), max)][::-1]
        least = (least_bytes(use, model, kind, each) for each in counts)
        found[kind] = list(map(OnDevices, counts, least, most))
    return found


def measure(session: Session, job: Job, spec: WorkloadSpec) -> None:
    """After `set_spec`. A model that is not stored yet has no estimates until a worker has downloaded it."""
    if isinstance(spec, JobSpec) and (network := spec.base_model()):
        if "chunk_size" in job.decided:  # it suits the longest row, of which `max_tokens` is only a bound
            spec = spec.model_copy(update={"chunk_size": "auto"})
        if not network.parent:
            keep(job, estimates(spec, pretrained.architecture(session, job.owner, network)))
        elif found := inputs.find(session, job.id, BASE_FIELD):
            keep(job, estimates(spec, pretrained.architecture_of(outputs.as_dataset(found[0]))))


def keep(job: Job, found: Estimates) -> None:
    if found:
        job.needs = (job.needs or {}) | {"estimates": found}


def has_estimates(job: Job) -> bool:
    return "estimates" in (job.needs or {})


def learn(session: Session, job: Job, found: Estimates) -> str | None:
    """For a job that was placed before its model was known. Returns why it must be placed anew, if it must."""
    if not found or has_estimates(job) or job.progress.get("step"):
        return None
    keep(job, found)
    return Fleet(session).misplacement(job)
