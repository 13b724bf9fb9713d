from fastapi import APIRouter
from pydantic import BaseModel, Field

from paceline.spec import SpecError, chain, parse_job
from paceline_api.access import TheCaller
from paceline_api.dependencies import Document, IdempotencyKey, TheServices
from paceline_api.foresight import check_prediction
from paceline_api.sweep_views import SweepView
from paceline_api.views import JobView
from paceline_control.store.models import Job

router = APIRouter(tags=["jobs"])

_EXAMPLE = {
    "jobs": {
        "train": {"trainer": "supervised", "data": "builtin:digits"},
        "score": {"predict": {"job": "train", "data": "builtin:digits"}},
    }
}
_CONTENT = {
    "schema": {
        "type": "object",
        "required": ["jobs"],
        "properties": {"jobs": {"type": "object", "additionalProperties": {"type": "object"}}},
    },
    "example": _EXAMPLE,
}
_BODY = {"requestBody": {"required": True, "content": {"application/json": _CONTENT, "application/yaml": _CONTENT}}}


class ChainView(BaseModel):
    id: str = Field(description="That of the last one in the file.")
    jobs: dict[str, JobView | SweepView] = Field(description="By their names, each after those that it waits for.")


@router.post("/chains", status_code=201, openapi_extra=_BODY)
def submit_chain(
    document: Document, services: TheServices, caller: TheCaller, idempotency_key: IdempotencyKey = None
) -> ChainView:
    """Queue several jobs or sweeps, all or none. In their specs, a name stands for that one's id."""
    if not chain.is_chain(document):
        raise SpecError({"jobs": "is required"})
    if any("predict" in each for each in chain.members(document).values()):
        for name, member in services.chains.dry_run(caller.name, document).items():
            if "predict" in member.spec:
                with chain.blaming(name, {}):
                    check_prediction(services, caller.name, parse_job(member.spec))
    members = services.chains.submit(caller.name, document, idempotency_key or None)
    services.scheduler.wake()
    services.sweeper.wake()
    views = {
        name: JobView.of(each) if isinstance(each, Job) else SweepView.read(services.sweeps, each)
        for name, each in members.items()
    }
    return ChainView(id=[members[name].id for name in document["jobs"] if name in members][-1], jobs=views)
