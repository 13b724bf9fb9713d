"""Lets the browser's own download manager fetch a checkpoint, which may be larger than a page's memory.

A link cannot carry a header, and an address ends up in logs and histories. So the page posts a form with the token in
its body, and the API answers as it would answer a GET with that token.
"""

import re
from urllib.parse import parse_qsl

from fastapi import HTTPException, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from paceline_api.dependencies import limited

MAX_FORM_BYTES = 16_384

_CHECKPOINT = re.compile(r"/v1/jobs/[\w-]+/checkpoints/[\w-]+/(archive|files/[\w.-]+)", re.ASCII)
_CONNECTION = ("type", "asgi", "http_version", "scheme", "server", "client")


async def download(request: Request) -> ASGIApp:
    body = await limited(request, MAX_FORM_BYTES, "the form").body()
    form = dict(parse_qsl(body.decode(errors="replace")))
    if not _CHECKPOINT.fullmatch(path := form.get("path", "")):
        raise HTTPException(400, "path: must be that of a checkpoint's archive, or of one of its files")
    replay = {key: request.scope[key] for key in _CONNECTION if key in request.scope} | {
        "method": "GET",
        "path": path,
        "raw_path": path.encode(),
        "query_string": b"",
        "headers": [(b"authorization", f"Bearer {form.get('token', '')}".encode())],
    }

    async def answer(_: Scope, receive: Receive, send: Send) -> None:
        await request.app(replay, receive, send)

    return answer
