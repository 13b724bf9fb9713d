from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, Field

from paceline.spec import JobSpec, parse_job, parse_new_job
from paceline.spec.sweep import parse_sweep
from paceline_api.access import TheCaller
from paceline_api.dependencies import Document, TheServices
from paceline_api.foresight import base_of, failures
from paceline_api.memory_outlook import MemoryOutlook, outlook
from paceline_api.openapi import JOB_BODY
from paceline_control.store.queue.warnings import warnings_for

router = APIRouter(tags=["jobs"])


class CheckedSpec(BaseModel):
    spec: dict[str, Any] = Field(description="As it would be stored.")
    warnings: list[str] = Field(description="Why it would be refused, wait or fail, as things stand.")
    memory: MemoryOutlook | None = Field(description="For a job that fine-tunes a transformer.")


class GivenSpec(BaseModel):
    given: dict[str, Any] = Field(description="As its author wrote it, with ids for its datasets, and later changes.")
    filled: dict[str, Any] = Field(description="The same with its defaults, before anything was decided.")


@router.post("/specs/check", openapi_extra=JOB_BODY)
def check_spec(document: Document, services: TheServices, caller: TheCaller) -> CheckedSpec:
    """Check the spec of a job or a sweep against the data, your limits and the workers. Nothing is stored."""
    if isinstance(document, dict) and "sweep" in document:
        spec = services.sweeps.dry_run(caller.name, document)
        *_, example = parse_sweep(spec)
    else:
        spec = (example := services.jobs.dry_run(caller.name, parse_new_job(document))).model_dump(mode="json")
    model = (base := base_of(services, caller.name, example)).architecture
    warnings = warnings_for(services.database, services.jobs, caller.name, example, model)
    warnings += failures(services, caller.name, example, base)
    memory = outlook(services.database, example, model) if model and isinstance(example, JobSpec) else None
    return CheckedSpec(spec=spec, warnings=warnings, memory=memory)


@router.get("/jobs/{job_id}/spec")
def get_given_spec(job_id: str, services: TheServices) -> GivenSpec:
    """The spec to clone the job from. Of a job from release 0.1.0, only the stored spec is left."""
    job = services.jobs.get(job_id)
    given = {"name": job.name} | (job.given or job.spec) | job.labels
    return GivenSpec(given=given, filled=parse_job(given).model_dump(mode="json"))
