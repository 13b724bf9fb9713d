"""Refuses a name that an address cannot carry. The router would find no route for it, or another thing's."""

import re
from urllib.parse import unquote

from starlette.types import ASGIApp, Receive, Scope, Send

from paceline.spec import SpecError, validate
from paceline_api import problems
from paceline_api.forms import PlainName, SecretName

# Such as /v1/projects/NAME/members/NAME.
_NAMING = re.compile(r"/v1/(users|projects|channels|secrets|worker-tokens|backups|models)/([^/]*)(?:/[^/]+/([^/]*))?")


class CheckedNames:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "http":
                _check(scope["method"], scope["raw_path"].decode("latin-1"))
        except SpecError as error:
            return await problems.of(error)(scope, receive, send)
        await self._app(scope, receive, send)


def _check(method: str, path: str) -> None:
    # A list may be named with a slash at its end.
    if found := _NAMING.match(path.removesuffix("/") if method in ("GET", "POST") else path):
        for name in (unquote(each) for each in found.groups()[1:] if each is not None):
            if "/" in name or name.strip() in ("", ".", ".."):
                validate(SecretName if found[1] == "secrets" else PlainName, {"name": name})
