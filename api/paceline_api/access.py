"""Who is asking, and whether they may."""

import hmac
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from paceline_api.batching import Batched
from paceline_control.services import Services
from paceline_control.store.accounts.projects import check_owner
from paceline_control.store.accounts.users import ADMIN, token_sha256
from paceline_control.store.accounts.worker_tokens import PREFIX
from paceline_control.store.models import WorkerToken

_bearer = HTTPBearer(auto_error=False, description="A user's token, or the administrator's: PACELINE_TOKEN.")
_worker_bearer = HTTPBearer(auto_error=False, scheme_name="WorkerToken", description="PACELINE_WORKER_TOKEN.")


@dataclass(frozen=True)
class Caller:
    name: str
    token_sha256: str | None = None
    """None for the administrator, whose token cannot be withdrawn while the API runs."""


def unknown_token() -> HTTPException:
    return _unauthorized("the token is wrong, or was replaced, or its user is disabled")


def unknown_worker_token() -> HTTPException:
    return _unauthorized("the worker token is wrong, or was revoked")


def _unauthorized(detail: str) -> HTTPException:
    return HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


async def guard(request: Request, given: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]) -> Caller:
    """Runs before every route that needs a token, so that none can forget to check whose job it names.

    A project's members may read, and only the owner may do anything else.
    No route declares a body to FastAPI, so none of a body is read before this has passed.
    """
    if not given:
        raise _unauthorized("send the header Authorization: Bearer TOKEN")
    if not hmac.compare_digest(given.credentials.encode(), request.app.state.token.encode()):
        return await run_in_threadpool(_admit_user, request, token_sha256(given.credentials))
    return _admit(request, Caller(ADMIN))


def _admit_user(request: Request, digest: str) -> Caller:
    services: Services = request.app.state.services
    if not (name := services.users.holders([digest]).get(digest)):
        raise unknown_token()
    caller = _admit(request, Caller(name, digest))
    for key, store in (("job_id", services.jobs), ("sweep_id", services.sweeps)):
        if key in request.path_params:
            named = store.get(request.path_params[key], name)
            if request.method != "GET":
                check_owner(name, named)
    return caller


def _admit(request: Request, caller: Caller) -> Caller:
    request.state.user = caller.name
    _check_address(request)
    return caller


def _check_address(request: Request) -> None:
    if any(
        "\0" in text
        for text in (*request.path_params.values(), *(each for _, each in request.query_params.multi_items()))
    ):
        raise HTTPException(400, "the address holds a NUL character")


TheCaller = Annotated[Caller, Depends(guard)]


async def _administrator(caller: TheCaller) -> None:
    if caller.name != ADMIN:
        raise HTTPException(403, "only the administrator may do this")


ADMIN_ONLY = [Depends(_administrator)]


async def worker_guard(
    request: Request, given: Annotated[HTTPAuthorizationCredentials | None, Depends(_worker_bearer)]
) -> WorkerToken:
    """Runs before every route for workers and pools. No token is remembered, so every replica sees a revocation."""
    token = await known_worker_token(request, given.credentials if given else "")
    _check_address(request)
    return token


async def known_worker_token(request: Request, given: str) -> WorkerToken:
    if not given.startswith(PREFIX):
        raise _unauthorized(f"this needs a worker token, which begins with {PREFIX}; `paceline worker-tokens` makes it")
    tokens: Batched[str, WorkerToken] = request.app.state.switchboard.tokens
    if not (token := await tokens.get(token_sha256(given))):
        raise unknown_worker_token()
    return token


TheWorkerToken = Annotated[WorkerToken, Depends(worker_guard)]
