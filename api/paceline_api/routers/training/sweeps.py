from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse

from paceline.spec import validate
from paceline.spec.labels import LabelChanges
from paceline.spec.sweep import SweepSection, SweepSpec
from paceline.states import AT_REST, State, Stop
from paceline_api.access import TheCaller
from paceline_api.dependencies import Document, DryRun, IdempotencyKey, Paged, Search, Tagged, TheServices, Wait
from paceline_api.following import TheFollowers
from paceline_api.openapi import LABELS_BODY, SWEEP_EXAMPLES, document_body
from paceline_api.sweep_views import SweepAnalysis, SweepView
from paceline_api.views import Listing
from paceline_control.sweeps.search import importances

router = APIRouter(prefix="/sweeps", tags=["sweeps"])


@router.post(
    "",
    status_code=201,
    response_model=SweepView,
    responses={200: {"description": "With `dry_run`, the spec as it would be stored."}},
    openapi_extra=document_body(SweepSection, SWEEP_EXAMPLES, required=True),
)
def submit_sweep(
    document: Document,
    services: TheServices,
    caller: TheCaller,
    response: Response,
    dry_run: DryRun = False,
    idempotency_key: IdempotencyKey = None,
) -> Any:
    """Start a sweep, from a job's spec with a `sweep` section."""
    if dry_run:
        return JSONResponse(services.sweeps.dry_run(caller.name, document))
    sweep = services.sweeps.submit(caller.name, document, idempotency_key or None)
    services.sweeper.wake()
    response.headers["Location"] = f"/v1/sweeps/{sweep.id}"
    return SweepView.read(services.sweeps, sweep)


@router.get("")
def list_sweeps(
    services: TheServices,
    caller: TheCaller,
    window: Paged,
    state: State | None = None,
    owner: str | None = None,
    project: str | None = None,
    search: Search = None,
    tag: Tagged = None,
) -> Listing[SweepView]:
    """Sweeps, newest first, without their trials."""
    page = services.sweeps.page(caller.name, window, search, tag or (), state, owner=owner, project=project)
    listing = SweepView.listing(page)
    listing.items = [SweepView.read(services.sweeps, each, with_trials=False) for each in page.items]
    return listing


@router.get("/{sweep_id}")
async def get_sweep(
    sweep_id: str,
    services: TheServices,
    caller: TheCaller,
    followers: TheFollowers,
    request: Request,
    wait: Wait = 0,
    trials: Annotated[bool, Query(description="Whether to include them.")] = True,
) -> SweepView:
    """The sweep's state, its trials and the best of them."""
    sweep = await run_in_threadpool(services.sweeps.get, sweep_id)
    if wait and sweep.state not in AT_REST:
        with followers.follow(sweep_id, caller) as follower:
            sweep = await follower.long_poll(request, sweep, wait, services.sweeps.get)
    return await run_in_threadpool(SweepView.read, services.sweeps, sweep, trials)


@router.get("/{sweep_id}/analysis")
def analyse_sweep(sweep_id: str, services: TheServices) -> SweepAnalysis:
    """How much each parameter matters, and the curve of each job."""
    spec = SweepSpec.model_validate(services.sweeps.get(sweep_id).spec["sweep"])
    results = [(each.parameters, each.values[0]) for each in services.sweeps.trials(sweep_id) if each.values]
    return SweepAnalysis(importances=importances(spec, results), curves=services.sweeps.curves(sweep_id))


@router.patch("/{sweep_id}", openapi_extra=LABELS_BODY)
def change_sweep(sweep_id: str, document: Document, services: TheServices, caller: TheCaller) -> SweepView:
    """Change the sweep's name, or the tags or the project of the sweep and all of its jobs."""
    changed = services.sweeps.relabel(sweep_id, caller.name, validate(LabelChanges, document))
    return SweepView.read(services.sweeps, changed)


@router.post("/{sweep_id}/cancel")
def cancel_sweep(sweep_id: str, services: TheServices) -> SweepView:
    """Cancel its jobs, and start no more."""
    return SweepView.read(services.sweeps, services.sweeps.stop(sweep_id, Stop.CANCEL))


@router.post("/{sweep_id}/pause")
def pause_sweep(sweep_id: str, services: TheServices) -> SweepView:
    """Pause its jobs, and start no more."""
    return SweepView.read(services.sweeps, services.sweeps.stop(sweep_id, Stop.PAUSE))


@router.post("/{sweep_id}/resume")
def resume_sweep(sweep_id: str, services: TheServices) -> SweepView:
    """Go on with a paused or cancelled sweep."""
    return SweepView.read(services.sweeps, services.sweeps.resume(sweep_id))


@router.delete("/{sweep_id}", status_code=204)
def delete_sweep(sweep_id: str, services: TheServices, caller: TheCaller) -> None:
    """Remove an ended sweep, with all of its jobs."""
    services.sweeps.delete(sweep_id, caller.name)
    services.janitor.wake()
