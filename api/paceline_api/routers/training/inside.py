"""Inside a running job. All of it would reach the owner's secrets, so a project's other members get none of it."""

import asyncio
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Path, Request, Response
from pydantic import BaseModel

from paceline.errors import ForbiddenError, LimitError
from paceline.plane.visits import MAX_MESSAGE_BYTES, ExecVisit, ForwardVisit, WorkerStacks
from paceline.spec import validate
from paceline_api.access import TheCaller
from paceline_api.dependencies import Document, TheServices, limited
from paceline_api.openapi import document_body
from paceline_api.views import Listing
from paceline_control.store.accounts.users import ADMIN
from paceline_control.visits import MAX_VISITS, Visitor

Result = TypeVar("Result")

MAX_WAITING_CALLS = 3 * MAX_VISITS
"""Of one user, on one API. A connection has two."""
_BYTES: dict[str, Any] = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


def _check_job(job_id: str, services: TheServices, caller: TheCaller) -> None:
    if caller.name == ADMIN:  # for everyone else, the guard has
        services.jobs.get(job_id)


router = APIRouter(prefix="/jobs/{job_id}", tags=["inside a job"], dependencies=[Depends(_check_job)])


class Lobby:
    """These calls wait for a worker, so they have threads of their own, of which one user cannot take all."""

    def __init__(self) -> None:
        self._threads, self._waiting = ThreadPoolExecutor(512, "visitors' calls"), Counter[str]()

    async def run(self, visitor: Visitor, call: Callable[..., Result], *arguments: object) -> Result:
        if self._waiting[visitor.name] >= MAX_WAITING_CALLS:
            raise LimitError(f"a user may have {MAX_WAITING_CALLS} requests for the inside of jobs under way")
        self._waiting[visitor.name] += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, call, *arguments)
        finally:
            self._waiting[visitor.name] -= 1


async def _lobby(request: Request) -> Lobby:
    lobby: Lobby = request.app.state.lobby
    return lobby


async def _visitor(caller: TheCaller) -> Visitor:
    return Visitor(caller.name, caller.token_sha256)


async def _key(job_id: str, connection: Annotated[str, Path(pattern=r"^[\w.-]{1,100}$")], request: Request) -> str:
    request.state.is_routine = request.method != "DELETE"
    return f"{job_id}.{connection}"


TheLobby = Annotated[Lobby, Depends(_lobby)]
TheVisitor = Annotated[Visitor, Depends(_visitor)]
Key = Annotated[str, Depends(_key)]


class ConnectionView(BaseModel):
    id: str
    worker: str


class SentView(BaseModel):
    sent: bool


@router.get("/stacks")
async def list_stacks(
    job_id: str, services: TheServices, visitor: TheVisitor, lobby: TheLobby
) -> Listing[WorkerStacks]:
    """The Python stack of each of a running job's processes, now. Only for its owner and the administrator."""

    def take() -> list[WorkerStacks]:
        if visitor.name not in (ADMIN, owner := services.jobs.get(job_id).owner):
            raise ForbiddenError(f"{job_id} belongs to {owner}; only its owner or the administrator may look inside")
        return services.visits.stacks(job_id, visitor)

    return Listing(items=await lobby.run(visitor, take))


@router.post("/exec", status_code=201, openapi_extra=document_body(ExecVisit, {"A list": {"command": ["ls"]}}, True))
def open_exec(job_id: str, document: Document, services: TheServices, visitor: TheVisitor) -> ConnectionView:
    """Open a connection to a command that runs in the job's folder, environment and sandbox."""
    return ConnectionView(**services.visits.open(job_id, visitor, validate(ExecVisit, document))._asdict())


@router.post("/forward", status_code=201, openapi_extra=document_body(ForwardVisit, {"Jupyter": {"port": 8888}}, True))
def open_forward(job_id: str, document: Document, services: TheServices, visitor: TheVisitor) -> ConnectionView:
    """Open a connection to a port on which one of the job's processes listens."""
    return ConnectionView(**services.visits.open(job_id, visitor, validate(ForwardVisit, document))._asdict())


@router.post("/connections/{connection}/send", openapi_extra={"requestBody": _BYTES})
async def send_message(
    key: Key, request: Request, services: TheServices, visitor: TheVisitor, lobby: TheLobby
) -> SentView:
    """Pass a message to the worker, unless too many wait for it. Only `Client` is meant to know their format."""
    message = await limited(request, MAX_MESSAGE_BYTES, "a message").body()
    return SentView(sent=await lobby.run(visitor, services.visits.send, key, "worker", message, visitor))


@router.post("/connections/{connection}/receive", response_class=Response, responses={200: _BYTES})
async def receive_message(key: Key, services: TheServices, visitor: TheVisitor, lobby: TheLobby) -> Response:
    """The worker's next message, or nothing after 2 s. A connection lapses 30 s after the last of these calls."""
    message = await lobby.run(visitor, services.visits.receive, key, visitor)
    return Response(message, media_type="application/octet-stream")


@router.delete("/connections/{connection}", status_code=204)
def close_connection(key: Key, services: TheServices, visitor: TheVisitor) -> None:
    """End a connection, and all that it has started."""
    services.visits.close(key, visitor)
