from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from paceline.formats.lineage import Ingredient
from paceline.formats.roles import BUILTINS
from paceline.spec.image import Reference
from paceline.states import State
from paceline_api.access import TheCaller
from paceline_api.dependencies import TheServices
from paceline_api.views import View
from paceline_control.store.models import Job
from paceline_control.store.registry.lineage import MAX_CHILDREN, relatives_of

router = APIRouter(prefix="/jobs/{job_id}/lineage", tags=["models"])


class ParentView(Ingredient):
    available: bool = Field(description="False if it was deleted, or is not shared with you. Only its id then shows.")
    name: str | None = None
    owner: str | None = None
    project: str | None = None
    sweep: str | None = None
    state: State | None = None
    size: int | None = None

    @classmethod
    def of(cls, parent: Ingredient, row: Any, job: Job) -> "ParentView":
        if parent.id in BUILTINS or (parent.kind == "image" and Reference.parse(parent.id)):
            return cls(**dict(parent), available=True, name=parent.id)
        if not row and parent.kind == "base" and parent.field in job.decided:  # a hub's, which the spec names
            return cls(**dict(parent), available=False, name=job.decided[parent.field]["value"])
        about = {name: getattr(row, name, None) for name in ("name", "owner", "project", "sweep", "state", "size")}
        return cls.model_validate(dict(parent) | about | {"available": bool(row)} | ({} if row else {"sha256": None}))


class ChildView(View):
    id: str
    kind: str = "job"
    name: str
    owner: str
    state: State
    fields: list[str] = Field(description="Where its spec names this job.")


class VersionName(BaseModel):
    model: str
    version: int
    aliases: list[str]


class LineageView(BaseModel):
    job: str
    parents: list[ParentView]
    children: list[ChildView] = Field(description=f"Of those that you may see, the newest {MAX_CHILDREN:,}.")
    child_count: int
    models: list[VersionName] = Field(description="The versions of named models that are its checkpoints.")


@router.get("")
def get_lineage(
    job_id: str,
    services: TheServices,
    caller: TheCaller,
    checkpoint: Annotated[str | None, Query(description="Only of this one: `best`, `latest` or an id.")] = None,
) -> LineageView:
    """The jobs, datasets, code, base model and image that made the job, and the jobs and models made from it."""
    relatives = relatives_of(services.database, job_id, checkpoint, caller.name)
    return LineageView(
        job=relatives.job.id,
        parents=[ParentView.of(each, relatives.known.get(each.id), relatives.job) for each in relatives.parents],
        children=[
            ChildView(id=job.id, name=job.name, owner=job.owner, state=job.state, fields=fields)
            for job, fields in relatives.children
        ],
        child_count=relatives.child_count,
        models=[
            VersionName(model=model.name, version=each.version, aliases=model.aliases_of(each.version))
            for model, each in relatives.versions
        ],
    )
