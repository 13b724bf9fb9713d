from fastapi import APIRouter, Response

from paceline.spec import validate
from paceline_api.access import ADMIN_ONLY
from paceline_api.dependencies import Document, TheServices
from paceline_api.forms import NewWorkerToken
from paceline_api.openapi import document_body
from paceline_api.views import IssuedWorkerToken, Listing, WorkerTokenView

router = APIRouter(prefix="/worker-tokens", tags=["cluster"], dependencies=ADMIN_ONLY)

_NEW = document_body(NewWorkerToken, {"For every job": {"name": "lab"}}, required=True)


@router.post("", status_code=201, openapi_extra=_NEW)
def create_worker_token(document: Document, services: TheServices, response: Response) -> IssuedWorkerToken:
    """Make a token with which workers and pools join. Only its hash is kept."""
    new = validate(NewWorkerToken, document)
    status, token = services.worker_tokens.create(new.name, new.projects or [])
    response.headers["Cache-Control"] = "no-store"
    return IssuedWorkerToken.of(status._asdict() | {"token": token})


@router.get("")
def list_worker_tokens(services: TheServices) -> Listing[WorkerTokenView]:
    """The worker tokens that are in force."""
    return Listing(items=list(map(WorkerTokenView.of, services.worker_tokens.all())))


@router.delete("/{name}", status_code=204)
def revoke_worker_token(name: str, services: TheServices) -> None:
    """Its workers lose their access at once, and their jobs move."""
    services.worker_tokens.revoke(name)
    services.scheduler.wake()
