"""Lets the browser's own download manager fetch a checkpoint or a dataset, which may be larger than a page's memory.

A link cannot carry a header, and an address ends up in logs and histories. So the page posts a form with the token in
its body, and the API answers as it would answer a GET with that token.
"""

import re
from urllib.parse import parse_qsl, quote, unquote

from fastapi import HTTPException, Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from paceline_api.dependencies import limited

MAX_FORM_BYTES = 16_384

_DOWNLOADS = re.compile(
    r"/v1/(datasets/[\w-]+/archive|jobs/[\w-]+/(predictions\.csv|checkpoints/[\w-]+/(archive|files/.+)))",
    re.ASCII | re.DOTALL,
)
_CONNECTION = ("type", "asgi", "http_version", "scheme", "server", "client")


class _Replayed(Response):
    """Whatever `app` answers to the request that `scope` describes."""

    def __init__(self, app: ASGIApp, scope: Scope) -> None:
        super().__init__()
        self._app, self._scope = app, scope

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(self._scope, receive, send)


async def download(request: Request) -> Response:
    body = await limited(request, MAX_FORM_BYTES, "the form").body()
    form = dict(parse_qsl(body.decode(errors="replace")))
    if not _DOWNLOADS.fullmatch(path := unquote(form.get("path", ""))):
        raise HTTPException(400, "path: must be that of an archive, of a checkpoint's file, or of predictions")
    replay = {key: request.scope[key] for key in _CONNECTION if key in request.scope} | {
        "method": "GET",
        "path": path,
        "raw_path": quote(path).encode(),
        "query_string": b"",
        "headers": [(b"authorization", f"Bearer {form.get('token', '')}".encode())],
    }
    return _Replayed(request.app, replay)
