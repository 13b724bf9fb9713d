"""What the routes are handed."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from fastapi import Depends, Header, HTTPException, Query, Request
from starlette.convertors import StringConvertor, register_url_convertor
from starlette.types import Message

from paceline.spec import MAX_SPEC_BYTES, parse_json, parse_yaml
from paceline.spec.labels import MAX_TAGS
from paceline_control.services import Services
from paceline_control.store.pages import Window

MAX_PAGE = 1000
MAX_WAIT_SECONDS = 3600


class _AnyText(StringConvertor):
    """The rest of a route's path, with any slashes. Unlike Starlette's `path`, it is never empty."""

    regex = r"[\s\S]+"


register_url_convertor("text", _AnyText())


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


async def _window(
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = MAX_PAGE,
    cursor: Annotated[str | None, Query(pattern=r"^[0-9]{1,18}$", description="The last page's `next`.")] = None,
) -> Window:
    return Window(limit, int(cursor) if cursor else None)


def limited(
    request: Request, limit: int, what: str, on_growth: Callable[[int], Awaitable[None]] | None = None
) -> Request:
    """The same request, refused as soon as its body is known to exceed `limit` bytes, or when it stalls.

    `on_growth` is given the bytes received so far, before they are passed on.
    """
    too_large = HTTPException(413, f"{what} may be up to {limit:,} bytes")
    if declared_bytes(request) > limit:
        raise too_large
    received, seconds = 0, request.app.state.services.settings.transfer_seconds

    async def receive() -> Message:
        nonlocal received
        try:
            message = await asyncio.wait_for(request.receive(), seconds)
        except TimeoutError:
            detail = f"{what} stalled: nothing arrived for {seconds:g} s, which is PACELINE_TRANSFER_SECONDS"
            raise HTTPException(408, detail, {"Connection": "close"}) from None
        received += len(message.get("body", b""))
        if received > limit:
            raise too_large
        if on_growth:
            await on_growth(received)
        return message

    return Request(request.scope, receive)


def declared_bytes(request: Request) -> int:
    return int(request.headers.get("content-length", 0))


async def _body(request: Request) -> bytes:
    return await limited(request, MAX_SPEC_BYTES, "a spec").body()


def _document(request: Request, body: Annotated[bytes, Depends(_body)]) -> Any:
    if not body.strip():
        return {}
    # YAML takes JSON too, so a body sent with curl's default type works either way.
    return parse_json(body) if "json" in request.headers.get("content-type", "").lower() else parse_yaml(body)


TheServices = Annotated[Services, Depends(_services)]
Paged = Annotated[Window, Depends(_window)]
Search = Annotated[str | None, Query(max_length=200, description="Part of a name or an id, in any case.")]
Tagged = Annotated[list[str] | None, Query(max_length=MAX_TAGS, description="Only those that have them all.")]
DryRun = Annotated[bool, Query(description="Check the spec and fill in its defaults; store nothing.")]
IdempotencyKey = Annotated[
    str | None, Header(max_length=255, description="Sent again with the same spec, it gives the same answer.")
]
Wait = Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for it to end or pause.")]
Document = Annotated[Any, Depends(_document)]
