from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from paceline.spec import validate
from paceline.spec.fields import Name, Section
from paceline.spec.labels import LabelChanges
from paceline_api.access import TheCaller
from paceline_api.dependencies import Document, TheServices
from paceline_api.forms import PlainName
from paceline_api.openapi import document_body
from paceline_api.views import Listing, ProjectView
from paceline_control.store.models import Dataset, Job
from paceline_control.store.registry.sharing import unshared

router = APIRouter(prefix="/projects", tags=["projects"])


class ToShare(Section):
    ids: list[Name] = Field(max_length=1000, description="Of jobs and sweeps.")


class SharedItem(BaseModel):
    id: str
    name: str
    kind: str = Field(description="job, sweep, code or dataset.")


class SharedItems(BaseModel):
    shared: list[SharedItem] = []
    withheld: list[SharedItem] = Field([], description="Those that are another user's, or in another project.")


@router.post(
    "", status_code=201, openapi_extra=document_body(PlainName, {"A project": {"name": "churn"}}, required=True)
)
def create_project(document: Document, services: TheServices, caller: TheCaller) -> ProjectView:
    """Make a project, with you as its owner and its first member."""
    return ProjectView.of(services.projects.create(caller.name, validate(PlainName, document).name))


@router.get("")
def list_projects(services: TheServices, caller: TheCaller) -> Listing[ProjectView]:
    """The projects that you are a member of."""
    return Listing(items=list(map(ProjectView.of, services.projects.all(caller.name))))


@router.get("/{project}")
def get_project(project: str, services: TheServices, caller: TheCaller) -> ProjectView:
    """One project, with its members."""
    return ProjectView.of(services.projects.get(caller.name, project))


@router.delete("/{project}", status_code=204)
def delete_project(project: str, services: TheServices, caller: TheCaller) -> None:
    """Remove a project. What was in it stays, and is private to its owner."""
    services.projects.delete(caller.name, project)


@router.post(
    "/{project}/share", openapi_extra=document_body(ToShare, {"A job": {"ids": ["job-0123456789ab"]}}, required=True)
)
def share_with_inputs(
    project: str,
    document: Document,
    services: TheServices,
    caller: TheCaller,
    dry_run: Annotated[bool, Query(description="Only say what would be shared.")] = False,
) -> SharedItems:
    """Share jobs and sweeps with the datasets, code and jobs that they read, as far as those are yours and private."""
    name, answer = services.projects.get(caller.name, project).name, SharedItems()
    for row, may_share in unshared(services.database, caller.name, name, validate(ToShare, document).ids):
        kind = ("code" if row.by_hash else "dataset") if isinstance(row, Dataset) else row.id.partition("-")[0]
        (answer.shared if may_share else answer.withheld).append(SharedItem(id=row.id, name=row.name, kind=kind))
        if dry_run or not may_share:
            continue
        if isinstance(row, Dataset):
            services.datasets.move(caller.name, row.id, name)
        else:
            store = services.jobs if isinstance(row, Job) else services.sweeps
            store.relabel(row.id, caller.name, LabelChanges(project=name))
    return answer


@router.put("/{project}/members/{user}")
def add_member(project: str, user: str, services: TheServices, caller: TheCaller) -> ProjectView:
    """Let a user see all that is in the project, and add to it."""
    return ProjectView.of(services.projects.add_member(caller.name, project, user))


@router.delete("/{project}/members/{user}", status_code=204)
def remove_member(project: str, user: str, services: TheServices, caller: TheCaller) -> None:
    """End a user's access at once. Any member may leave."""
    services.projects.remove_member(caller.name, project, user)
