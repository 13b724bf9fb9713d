"""What the routes are handed."""

from typing import Annotated, Any

from fastapi import Depends, HTTPException, Query, Request
from starlette.convertors import StringConvertor, register_url_convertor
from starlette.types import Message

from paceline.cluster import Cluster
from paceline.spec import MAX_SPEC_BYTES, parse_json, parse_yaml
from paceline.store.pages import Window

MAX_PAGE = 1000


class _AnyText(StringConvertor):
    """The rest of a route's path, with any slashes. Unlike Starlette's `path`, it is never empty."""

    regex = r"[\s\S]+"


register_url_convertor("text", _AnyText())


async def _cluster(request: Request) -> Cluster:
    cluster: Cluster = request.app.state.cluster
    return cluster


async def _window(
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = MAX_PAGE,
    cursor: Annotated[str | None, Query(pattern=r"^[0-9]{1,18}$", description="The last page's `next`.")] = None,
) -> Window:
    return Window(limit, int(cursor) if cursor else None)


def limited(request: Request, limit: int, what: str | Exception) -> Request:
    """The same request, refused as soon as its body is known to exceed `limit` bytes: with 413, or with `what`."""
    too_large = HTTPException(413, f"{what} may be up to {limit:,} bytes") if isinstance(what, str) else what
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        if received > limit:
            raise too_large
        return message

    return Request(request.scope, receive)


async def _body(request: Request) -> bytes:
    return await limited(request, MAX_SPEC_BYTES, "a spec").body()


def _document(request: Request, body: Annotated[bytes, Depends(_body)]) -> Any:
    if not body.strip():
        return {}
    # YAML takes JSON too, so a body sent with curl's default type works either way.
    return parse_json(body) if "json" in request.headers.get("content-type", "").lower() else parse_yaml(body)


TheCluster = Annotated[Cluster, Depends(_cluster)]
Paged = Annotated[Window, Depends(_window)]
Document = Annotated[Any, Depends(_document)]
