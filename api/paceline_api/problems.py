"""Every error as an RFC 9457 problem document."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from paceline.errors import (
    ConflictError,
    ForbiddenError,
    LimitError,
    NoRoomError,
    NotFoundError,
    PacelineError,
    printable,
)
from paceline.formats.files.streams import DataError
from paceline.spec import SpecError
from paceline_control.relay import RelayDownError
from paceline_control.storage import StorageError, StorageFullError
from paceline_control.store.database import DatabaseDownError

log = logging.getLogger(__name__)

MEDIA_TYPE = "application/problem+json"


class FieldProblem(BaseModel):
    field: str
    message: str


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[FieldProblem] = []


DOCUMENTED: dict[int | str, dict[str, Any]] = {
    status: {"description": description, "content": {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}}
    for status, description in (("4XX", "The request is wrong."), ("503", "A server behind the API is down."))
}


def problem(
    status: int, detail: str, fields: Mapping[str, str] | None = None, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    errors = [FieldProblem(field=printable(path), message=printable(text)) for path, text in (fields or {}).items()]
    document = Problem(title=HTTPStatus(status).phrase, status=status, detail=printable(detail), errors=errors)
    return JSONResponse(document.model_dump(), status, headers, MEDIA_TYPE)


async def _answer(_: Request, error: Exception) -> JSONResponse:
    return of(error)


def of(error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        error = SpecError({".".join(map(str, each["loc"][1:])): each["msg"] for each in error.errors()})
    match error:
        case SpecError():
            return problem(422, str(error), error.problems)
        case DataError():
            return problem(422, str(error))
        case NotFoundError():
            return problem(404, str(error))
        case ConflictError():
            return problem(409, str(error))
        case NoRoomError() | ForbiddenError():
            return problem(403, str(error))
        case LimitError():
            return problem(429, str(error), headers={"Retry-After": "60"})
        case StorageFullError():
            log.warning("%s", error)
            return problem(507, str(error))
        case DatabaseDownError() | StorageError() | RelayDownError():
            # Their own messages name hosts and users, which are the operator's business.
            server = "object store" if isinstance(error, StorageError) else "database"
            server = "broker's Redis" if isinstance(error, RelayDownError) else server
            log.warning("%s", error)
            return problem(503, f"the {server} is not answering, or is full; try again", headers={"Retry-After": "1"})
        case HTTPException():
            return problem(error.status_code, error.detail, headers=error.headers)
        case ClientDisconnect():
            return problem(400, "the request broke off")
        case PacelineError():  # the server logs any other error by itself
            log.error("%s", error)
    return problem(500, "something went wrong in the API; its log has the details")


def install(app: FastAPI) -> None:
    for kind in (PacelineError, ClientDisconnect, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _answer)
