"""The dashboard: static files that talk to the REST API from the browser."""

import hashlib
from pathlib import Path

from fastapi import FastAPI, HTTPException, Request, Response

from paceline_api.dashboard.download import download

_STATIC = Path(__file__).with_name("static")

# Stated here because the system's own table may call a module text/plain, which a browser refuses to run.
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' blob:",  # pictures are fetched with the token, and shown from memory
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'self'",
    "frame-ancestors 'none'",
    # With no policy allowed, the browser refuses every assignment that would parse text as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)

_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-cache",  # ask each time, so that an upgrade never mixes old modules with new
}


def mount(app: FastAPI) -> None:
    """Serve the page at `/` and its files under `/static`. They hold no data, so they need no token."""
    files = {path.relative_to(_STATIC).as_posix(): path for path in _STATIC.rglob("*") if path.suffix in _MEDIA_TYPES}

    def asset(request: Request) -> Response:
        if not (path := files.get(request.path_params.get("name", "index.html"))):
            raise HTTPException(404, "the dashboard has no such file")
        content = path.read_bytes()
        headers = _HEADERS | {"ETag": f'"{hashlib.sha256(content).hexdigest()[:32]}"'}
        if headers["ETag"] in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(content, headers=headers, media_type=_MEDIA_TYPES[path.suffix])

    for route in ("/", "/static/{name:path}"):
        app.add_route(route, asset, include_in_schema=False)
    app.add_route("/download", download, methods=["POST"], include_in_schema=False)
