from fastapi import APIRouter

from paceline.spec import validate
from paceline_api.access import TheCaller
from paceline_api.dependencies import Document, TheServices
from paceline_api.forms import PlainName
from paceline_api.openapi import document_body
from paceline_api.views import Listing, ProjectView

router = APIRouter(prefix="/projects", tags=["projects"])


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


@router.put("/{project}/members/{user}")
def add_member(project: str, user: str, services: TheServices, caller: TheCaller) -> ProjectView:
    """Let a user see all that is in the project, and add to it."""
    return ProjectView.of(services.projects.add_member(caller.name, project, user))


@router.delete("/{project}/members/{user}", status_code=204)
def remove_member(project: str, user: str, services: TheServices, caller: TheCaller) -> None:
    """End a user's access at once. Any member may leave."""
    services.projects.remove_member(caller.name, project, user)
