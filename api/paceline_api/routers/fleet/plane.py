"""The control plane's calls, for workers that have a token. They are not for users, and may change."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import lru_cache, partial
from http import HTTPStatus
from tempfile import SpooledTemporaryFile
from typing import IO, Any, TypeVar

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, ValidationError

from paceline import __version__
from paceline.errors import NO_ROOM, NotFoundError, OutageError, PacelineError, printable
from paceline.plane import wire
from paceline.plane.interface import SupersededError
from paceline.plane.pieces import MAX_PIECE_BYTES
from paceline.plane.records import plain
from paceline.spec import SpecError
from paceline_api import problems
from paceline_api.access import TheWorkerToken, known_worker_token
from paceline_api.batching import Batched
from paceline_api.dependencies import limited
from paceline_api.polls import Polls
from paceline_control.services import Services
from paceline_control.store.accounts.users import token_sha256
from paceline_control.token_plane import TokenPlane

log = logging.getLogger(__name__)

Model = TypeVar("Model", bound=BaseModel)

PADDING_SECONDS = 1.0
SMALL_CALL_BYTES = 1 << 20
"""The most for a call that has no ticket, and the most of any request that is held in memory while it waits."""
_OURS = {wire.VERSION_HEADER: __version__, "Cache-Control": "no-store"}
_MOVING_BYTES = ("link", "link_piece", "size", "input", "has_objects", "make_room")


class Switchboard:
    """An API's state for token workers. Their calls have threads of their own, few of which use the database, so that
    its connections do not grow with the workers, and no kind of call waits behind another."""

    def __init__(self, services: Services) -> None:
        beats, self._reports, self._objects, self._others, self._visits = (
            ThreadPoolExecutor(threads, f"workers' {name}")
            for name, threads in (("heartbeats", 1), ("reports", 1), ("objects", 32), ("calls", 1), ("visits", 512))
        )
        self.tokens = Batched(services.worker_tokens.in_force, beats)
        self.polls = Polls(services, beats)
        self.plane = lru_cache(maxsize=1000)(partial(TokenPlane, services))

    def threads(self, call: wire.Call) -> ThreadPoolExecutor:
        if call.name in wire.WAITING:
            return self._visits
        if call.files or call.gives_bytes or call.name in _MOVING_BYTES:
            return self._objects
        return self._reports if call.name == "report" else self._others


async def _same_release(request: Request) -> None:
    if not wire.are_compatible(theirs := request.headers.get(wire.VERSION_HEADER, __version__), __version__):
        raise HTTPException(426, f"the API is Paceline {__version__}, and this machine has {theirs[:40]}; install that")


router = APIRouter(prefix="/plane", include_in_schema=False, dependencies=[Depends(_same_release)])


@router.get("/welcome")
async def welcome(request: Request, token: TheWorkerToken) -> wire.Welcome:
    settings = request.app.state.services.settings
    return wire.Welcome(version=__version__, token=token.name, settings=settings.for_workers())


heartbeats = APIRouter(include_in_schema=False)


@heartbeats.post("/plane/heartbeat")
async def heartbeat(request: Request) -> Response:
    """It outnumbers all other requests, so it has no dependencies, and `Polls` looks its token up with the others."""
    polls: Polls = request.app.state.switchboard.polls
    given = request.headers.get("authorization", "").partition(" ")[2]
    token = polls.heard.get(token_sha256(given)) or await known_worker_token(request, given)
    await _same_release(request)
    poll = _parsed(wire.Poll, await limited(request, SMALL_CALL_BYTES, "a heartbeat").body())
    try:
        news = await polls.reply(poll, token)
    except PacelineError as error:
        return _refusal(error)
    return Response(news.model_dump_json(), headers=_OURS, media_type="application/json")


def _route(call: wire.Call) -> Callable[..., Coroutine[Any, Any, Response]]:
    most = MAX_PIECE_BYTES if "ticket" in call.signature.parameters else SMALL_CALL_BYTES

    async def answer(request: Request, token: TheWorkerToken) -> Response:
        board: Switchboard = request.app.state.switchboard
        request.state.is_routine = call.name in wire.WAITING
        body = SpooledTemporaryFile(SMALL_CALL_BYTES)  # noqa: SIM115 - the call's thread closes it
        try:
            async for block in limited(request, most, "a call").stream():
                body.write(block)
        except BaseException as error:
            body.close()
            if isinstance(error, OSError) and error.errno in NO_ROOM:
                raise HTTPException(503, f"the API's temporary folder is full: {error.strerror}") from None
            raise
        work = partial(_run, board.plane(token.name), call, request, body)
        reply = asyncio.get_running_loop().run_in_executor(board.threads(call), work)
        await asyncio.wait([reply], timeout=None if call.gives_bytes else PADDING_SECONDS)
        if reply.done():
            return reply.result()
        return StreamingResponse(_padded(reply), headers=_OURS | {"X-Accel-Buffering": "no"})

    return answer


for _call in wire.CALLS.values():
    router.add_api_route(f"/{_call.name}", _route(_call), methods=["POST"], name=_call.name)


async def _padded(reply: asyncio.Future[Response]) -> AsyncIterator[bytes]:
    """A proxy cuts a silent request. As the headers are sent, `!` marks a refusal and a newline the end."""
    yield b" "
    while not (await asyncio.wait([reply], timeout=PADDING_SECONDS))[0]:
        yield b" "
    yield b"!" * (reply.result().status_code != 200) + bytes(reply.result().body) + b"\n"


def _run(plane: TokenPlane, call: wire.Call, request: Request, body: IO[bytes]) -> Response:
    began = time.thread_time()
    try:
        with body, ExitStack() as files:
            result = getattr(plane, call.name)(**_admitted(plane, call, request, body, files))
        if call.name == "report":
            request.app.state.switchboard.polls.note_report(time.thread_time() - began)
    except Exception as error:
        if not isinstance(error, PacelineError | SupersededError):
            log.exception("A worker's call of %s failed", call.name)
        return _refusal(error)
    if call.gives_bytes:
        return Response(result, headers=_OURS, media_type="application/octet-stream")
    return Response(call.result.dump_json(result), headers=_OURS, media_type="application/json")


def _admitted(
    plane: TokenPlane, call: wire.Call, request: Request, body: IO[bytes], files: ExitStack
) -> dict[str, Any]:
    """The call's arguments, once it is known that they name the token's own worker or attempt."""
    body.seek(0)
    is_piece = call.name == "write_piece"
    text = request.headers.get(wire.ARGUMENTS_HEADER, "").encode() if is_piece else body.read()
    if "staged" in request.query_params:
        staged = _parsed(wire.Staged, text)
        plane.admit("staged", staged.ticket)
        text = files.enter_context(plane.staged(staged.ticket, staged.key, wire.MAX_CALL_BYTES)).read()
    arguments = dict(_parsed(call.arguments, text))
    plane.admit(call.name, subject := next(iter(arguments.values())))
    room = request.app.state.services.settings.max_upload_bytes

    def fetch(key: str) -> IO[bytes]:
        nonlocal room
        file = files.enter_context(plane.staged(subject, key, room))
        room -= file.seek(0, 2)
        file.seek(0)
        return file

    return arguments | {name: body if is_piece else wire.with_files(arguments[name], fetch) for name in call.files}


def _parsed(model: type[Model], text: bytes) -> Model:
    try:
        if b"\\u0000" in text:  # PostgreSQL cannot store it
            text = json.dumps(plain(json.loads(text))).encode()
        return model.model_validate_json(text)
    except ValidationError as error:
        raise SpecError({".".join(map(str, each["loc"]))[:200]: each["msg"] for each in error.errors()[:5]}) from None
    except (ValueError, RecursionError):
        raise SpecError({"": "is not JSON"}) from None


def _refusal(error: Exception) -> JSONResponse:
    """Its `type` names the error, so that the worker can raise the same."""
    kind = next((each for each in type(error).__mro__ if each in wire.ERRORS.values()), None)
    if not kind or isinstance(error, OutageError):
        return problems.of(error)
    detail = "this worker has no such attempt" if isinstance(error, SupersededError) else printable(str(error))
    status = HTTPStatus(404 if isinstance(error, SupersededError | NotFoundError) else 422)
    document = problems.Problem(type=f"urn:paceline:{kind.__name__}", title=status.phrase, status=status, detail=detail)
    return JSONResponse(document.model_dump(), status, media_type=problems.MEDIA_TYPE)
