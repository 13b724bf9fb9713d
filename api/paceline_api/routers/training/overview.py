"""The dashboard's list. Programs have /jobs and /sweeps, with the same filters."""

from fastapi import APIRouter
from pydantic import BaseModel

from paceline.states import State
from paceline_api.access import TheCaller
from paceline_api.dependencies import Paged, Search, Tagged, TheServices
from paceline_api.sweep_views import SweepView
from paceline_api.views import JobView
from paceline_control.store.models import Job
from paceline_control.store.queue import overview

router = APIRouter(include_in_schema=False)


class Overview(BaseModel):
    items: list[JobView | SweepView]
    next: str | None


@router.get("/overview")
def list_jobs_and_sweeps(
    services: TheServices,
    caller: TheCaller,
    window: Paged,
    search: Search = None,
    tag: Tagged = None,
    state: State | None = None,
    kind: str | None = None,
    owner: str | None = None,
    project: str | None = None,
) -> Overview:
    page = overview.page(
        services.database, caller.name, window, search, tag or (), state, kind, owner=owner, project=project
    )
    items = [
        JobView.of(row) if isinstance(row, Job) else SweepView.read(services.sweeps, row, with_trials=False)
        for row in page.items
    ]
    return Overview(items=items, next=str(page.next) if page.next else None)
