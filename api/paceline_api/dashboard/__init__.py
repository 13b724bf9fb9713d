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
    "frame-src 'self'",  # a download is posted from a frame, in which a refusal can be read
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
}


def mount(app: FastAPI) -> None:
    """Serve the page at `/` and its files under `/static`. They hold no data, so they need no token.

    The files' addresses hold a hash of them all. A browser may so keep them for good, and asks only for the page.
    """
    paths = sorted(path for path in _STATIC.rglob("*") if path.suffix in _MEDIA_TYPES)
    files = {path.relative_to(_STATIC).as_posix(): path.read_bytes() for path in paths}
    version = hashlib.sha256(b"".join(files.values())).hexdigest()[:12]
    # Or the browser would learn of each module only from the one that imports it.
    preloads = "".join(f'<link rel="modulepreload" href="static/{name}">' for name in files if name.endswith(".js"))
    html = files.pop("index.html").decode().replace("</head>", f"{preloads}</head>")
    html = html.replace('"static/', f'"static/{version}/')

    async def page(_: Request) -> Response:
        return Response(html, headers=_HEADERS | {"Cache-Control": "no-cache"}, media_type=_MEDIA_TYPES[".html"])

    async def asset(request: Request) -> Response:
        if (name := request.path_params["name"]) not in files:
            raise HTTPException(404, "the dashboard has no such file")
        # In the middle of an upgrade, the page may have come from a replica of another version.
        kept = "max-age=31536000, immutable" if request.path_params["version"] == version else "no-store"
        return Response(
            files[name], headers=_HEADERS | {"Cache-Control": kept}, media_type=_MEDIA_TYPES[Path(name).suffix]
        )

    app.add_route("/", page, include_in_schema=False)
    app.add_route("/static/{version}/{name:path}", asset, include_in_schema=False)
    app.add_route("/download", download, methods=["POST"], include_in_schema=False)
