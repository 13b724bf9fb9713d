from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, Field

from paceline.spec import JobSpec, chain, parse_job, parse_new_job
from paceline.spec.sweep import parse_sweep
from paceline_api.access import TheCaller
from paceline_api.dependencies import Document, TheServices
from paceline_api.foresight import base_of, check_prediction, failures
from paceline_api.memory_outlook import MemoryOutlook, outlook
from paceline_api.openapi import JOB_BODY
from paceline_control.services import Services
from paceline_control.store.queue.warnings import warnings_for

router = APIRouter(tags=["jobs"])


class CheckedSpec(BaseModel):
    spec: dict[str, Any] = Field(description="As it would be stored.")
    warnings: list[str] = Field(description="Why it would be refused, wait or fail, as things stand.")
    memory: MemoryOutlook | None = Field(description="For a job that fine-tunes a transformer.")
    jobs: dict[str, "CheckedSpec"] | None = Field(None, description="For a chain, the same of each of its specs.")


class GivenSpec(BaseModel):
    given: dict[str, Any] = Field(description="As its author wrote it, with ids for its datasets, and later changes.")
    filled: dict[str, Any] = Field(description="The same with its defaults, before anything was decided.")


@router.post("/specs/check", openapi_extra=JOB_BODY)
def check_spec(document: Document, services: TheServices, caller: TheCaller) -> CheckedSpec:
    """Check the spec of a job, a sweep or a chain against the data, your limits and the workers. Nothing is stored."""
    if chain.is_chain(document):
        return _checked_chain(services, caller.name, document)
    if isinstance(document, dict) and "sweep" in document:
        return _checked(services, caller.name, services.sweeps.dry_run(caller.name, document))
    stored = services.jobs.dry_run(caller.name, parse_new_job(document))
    return _checked(services, caller.name, stored.model_dump(mode="json"))


def _checked_chain(services: Services, owner: str, document: dict[str, Any]) -> CheckedSpec:
    members = services.chains.dry_run(owner, document)
    ids, jobs = {name: each.id for name, each in members.items()}, {}
    for name in document["jobs"]:
        with chain.blaming(name, ids):
            jobs[name] = _checked(services, owner, members[name].spec | members[name].labels)
        jobs[name].spec = chain.with_names(jobs[name].spec, ids)
    warnings = [f"{name}: {text}" for name, each in jobs.items() for text in each.warnings]
    spec = {"jobs": {name: each.spec for name, each in jobs.items()}}
    return CheckedSpec(spec=spec, warnings=warnings, memory=None, jobs=jobs)


def _checked(services: Services, owner: str, spec: dict[str, Any]) -> CheckedSpec:
    example = parse_sweep(spec)[2] if "sweep" in spec else parse_job(spec)
    check_prediction(services, owner, example)
    model = (base := base_of(services, owner, example)).architecture
    warnings = warnings_for(services.database, services.jobs, owner, example, model)
    warnings += failures(services, owner, example, base)
    memory = outlook(services.database, example, model) if model and isinstance(example, JobSpec) else None
    return CheckedSpec(spec=spec, warnings=warnings, memory=memory)


@router.get("/jobs/{job_id}/spec")
def get_given_spec(job_id: str, services: TheServices) -> GivenSpec:
    """The spec to clone the job from. Of a job from release 0.1.0, only the stored spec is left."""
    job = services.jobs.get(job_id)
    given = {"name": job.name} | (job.given or job.spec) | job.labels
    return GivenSpec(given=given, filled=parse_job(given).model_dump(mode="json"))
