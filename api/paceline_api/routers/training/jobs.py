from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse

from paceline.spec import JobChanges, PredictSpec, parse_new_job, validate
from paceline.spec.labels import LabelChanges
from paceline.states import AT_REST, State
from paceline_api.access import TheCaller
from paceline_api.dependencies import Document, DryRun, IdempotencyKey, Paged, Search, Tagged, TheServices, Wait
from paceline_api.following import TheFollowers
from paceline_api.foresight import check_prediction
from paceline_api.openapi import CHANGE_EXAMPLES, JOB_BODY, LABELS_BODY, document_body
from paceline_api.views import JobView, Listing

router = APIRouter(prefix="/jobs", tags=["jobs"])


@router.post(
    "",
    status_code=201,
    response_model=JobView,
    responses={200: {"description": "With `dry_run`, the spec as it would be stored."}},
    openapi_extra=JOB_BODY,
)
def submit_job(
    document: Document,
    services: TheServices,
    caller: TheCaller,
    response: Response,
    dry_run: DryRun = False,
    idempotency_key: IdempotencyKey = None,
) -> Any:
    """Queue a job. The spec is JSON or YAML."""
    spec = parse_new_job(document)
    if dry_run or isinstance(spec, PredictSpec):
        check_prediction(services, caller.name, stored := services.jobs.dry_run(caller.name, spec))
    if dry_run:
        return JSONResponse(stored.model_dump(mode="json"))
    job = services.jobs.submit(caller.name, spec, idempotency_key or None, document)
    services.scheduler.wake()
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return JobView.of(job)


@router.get("")
def list_jobs(
    services: TheServices,
    caller: TheCaller,
    window: Paged,
    state: State | None = None,
    kind: str | None = None,
    name: str | None = None,
    owner: str | None = None,
    search: Search = None,
    sweep: str | None = None,
    project: str | None = None,
    tag: Tagged = None,
    fold: Annotated[bool, Query(description="Of each sweep's jobs, only the first.")] = False,
) -> Listing[JobView]:
    """Jobs, newest first."""
    equal = {"state": state, "kind": kind, "name": name, "owner": owner, "sweep": sweep, "project": project}
    return JobView.listing(services.jobs.page(caller.name, window, search, fold, tag or (), **equal))


@router.get("/{job_id}")
async def get_job(
    job_id: str,
    services: TheServices,
    caller: TheCaller,
    followers: TheFollowers,
    request: Request,
    wait: Wait = 0,
) -> JobView:
    """The job's state, progress and latest metrics."""
    job = await run_in_threadpool(services.jobs.get, job_id)
    if wait and job.state not in AT_REST:
        with followers.follow(job_id, caller) as follower:
            job = await follower.long_poll(request, job, wait, services.jobs.get)
    return JobView.of(job)


@router.patch("/{job_id}", openapi_extra=LABELS_BODY)
def change_job(job_id: str, document: Document, services: TheServices, caller: TheCaller) -> JobView:
    """Change the job's name, tags or project."""
    return JobView.of(services.jobs.relabel(job_id, caller.name, validate(LabelChanges, document)))


@router.post("/{job_id}/cancel")
def cancel_job(job_id: str, services: TheServices) -> JobView:
    """End the job's ranks at once. Its checkpoints stay."""
    return JobView.of(services.jobs.cancel(job_id))


@router.post("/{job_id}/pause")
def pause_job(job_id: str, services: TheServices) -> JobView:
    """Checkpoint the job and free its devices."""
    return JobView.of(services.jobs.pause(job_id))


@router.post("/{job_id}/resume", openapi_extra=document_body(JobChanges, CHANGE_EXAMPLES, required=False))
def resume_job(job_id: str, document: Document, services: TheServices) -> JobView:
    """Queue a paused or ended job again, to go on from its latest checkpoint."""
    job = services.jobs.resume(job_id, validate(JobChanges, document))
    services.scheduler.wake()
    return JobView.of(job)


@router.delete("/{job_id}", status_code=204)
def delete_job(job_id: str, services: TheServices, caller: TheCaller) -> None:
    """Remove an ended job, with its metrics, logs and checkpoints."""
    services.jobs.delete(job_id, caller.name)
    services.janitor.wake()
