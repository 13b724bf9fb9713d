"""HTTP to the API: its errors as exceptions, its pages as one list, and patience with its restarts."""

import json
import ssl
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any, TypeVar
from urllib.parse import quote
from urllib.request import getproxies

import httpx

from paceline.errors import PacelineError

Json = dict[str, Any]
Result = TypeVar("Result")

RETRY_SECONDS = 0.25
MAX_STALLS = 5
"""A download is given up when it has broken so often in a row without gaining a byte."""


class ApiError(PacelineError):
    """The API refused. `errors` maps the dotted path of each wrong field to a message."""

    def __init__(
        self, status: int, message: str, errors: dict[str, str] | None = None, problem: Json | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.errors = errors or {}
        self.problem = problem or {}
        """The whole answer. It is empty if that was not the API's own."""


class UnreachableError(PacelineError):
    """There is no service to talk to, or it is down."""


def route(*parts: str) -> str:
    # httpx would resolve a part that is only dots as a step in the path, and an empty one would name another route.
    return "".join(f"/{'%2E' * len(part) if part in ('.', '..') else quote(part or ' ', safe='')}" for part in parts)


def json_body(document: Json, headers: Json | None = None) -> Json:
    # httpx's own JSON raises on a number that is not finite, before the API could name its field.
    return {"content": json.dumps(document), "headers": {"Content-Type": "application/json", **(headers or {})}}


@cache
def _usual_tls() -> ssl.SSLContext:
    """Without SSL_CERT_FILE, which plain HTTP must not fail on. Loading it takes longer than most requests."""
    return httpx.create_ssl_context(trust_env=False)


class Transport:
    def __init__(self, url: str, token: str | None, patience: float, headers: Json | None = None) -> None:
        self.url = url.rstrip("/") if "://" in url else f"http://{url.rstrip('/')}"
        self._patience = patience
        self._answered = False
        if token and not (token.isascii() and token.isprintable()):
            raise PacelineError("the token holds a character that no token has; check PACELINE_TOKEN")
        self.headers = ({"Authorization": f"Bearer {token}"} if token else {}) | (headers or {})
        self.tls = httpx.create_ssl_context() if self.url.startswith("https:") else _usual_tls()
        try:
            self._http = httpx.Client(
                base_url=f"{self.url}/v1",
                headers=self.headers,
                limits=httpx.Limits(max_connections=100, keepalive_expiry=4),  # the API hangs up after 5 s
                timeout=httpx.Timeout(90, connect=10),
                # A proxy cannot reach this machine's loopback.
                trust_env=httpx.URL(self.url).host not in ("127.0.0.1", "::1", "localhost"),
                verify=self.tls,
            )
        except httpx.InvalidURL as error:
            raise PacelineError(f"{url} is not a URL: {error}") from None

    @property
    def may_use_proxy(self) -> bool:
        return self._http.trust_env and bool(getproxies().keys() - {"no"})

    def close(self) -> None:
        self._http.close()

    @contextmanager
    def open(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                self._answered = True
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except httpx.TransportError as error:
            raise UnreachableError(f"no answer from {self.url}: {error}") from error

    def call(self, method: str, path: str, **options: Any) -> Any:
        with self.open(method, path, **options) as response:
            if not response.read():
                return None
            if "json" not in response.headers.get("content-type", ""):
                raise PacelineError(f"{self.url} answers, but not as Paceline does")
            return response.json()

    def retry(self, call: Callable[[], Result]) -> Result:
        """Repeat a harmless call while a service that has answered before is down."""
        deadline = None
        while True:
            try:
                return call()
            except UnreachableError:
                deadline = deadline or time.monotonic() + self._patience
                if not self._answered or time.monotonic() >= deadline:
                    raise
            time.sleep(RETRY_SECONDS)

    def get(self, path: str, **parameters: Any) -> Any:
        given = {name: value for name, value in parameters.items() if value is not None}
        return self.retry(lambda: self.call("GET", path, params=given))

    def items(self, path: str, **parameters: Any) -> Iterator[Json]:
        while True:
            page = self.get(path, **parameters)
            yield from page["items"]
            if page["next"] is None:
                return
            parameters["cursor"] = page["next"]

    def events(self, path: str, **parameters: Any) -> Iterator[tuple[str, Json]]:
        """The name and the data of each server-sent event, up to `end`. A broken stream is taken up where it broke."""
        headers: dict[str, str] = {}

        def begin(stack: ExitStack) -> httpx.Response:
            return stack.enter_context(self.open("GET", path, params=parameters, headers=headers))

        while True:
            with ExitStack() as stack, suppress(httpx.TransportError):
                response = self.retry(partial(begin, stack))
                fields: dict[str, str] = {}
                for line in response.iter_lines():
                    name, _, value = line.partition(": ")
                    fields[name] = value
                    if not line and (event := fields.pop("event", None)):
                        headers["Last-Event-ID"] = fields["id"]
                        yield event, json.loads(fields["data"])
                        if event == "end":
                            return
            time.sleep(RETRY_SECONDS)

    def blocks(self, path: str) -> Generator[bytes, None, None]:
        """The bytes of a download. A broken one is taken up where it broke."""
        received = stalls = 0

        def begin(stack: ExitStack) -> httpx.Response:
            return stack.enter_context(
                self.open("GET", path, headers={"Range": f"bytes={received}-"} if received else {})
            )

        while stalls < MAX_STALLS:
            stalls += 1
            with ExitStack() as stack, suppress(httpx.TransportError):
                response = self.retry(partial(begin, stack))
                position = received if response.status_code == 206 else 0  # a proxy may ignore the range
                for block in response.iter_bytes():
                    position += len(block)
                    if (new := position - received) > 0:
                        received, stalls = position, 0
                        yield block[-new:]
                return
            time.sleep(RETRY_SECONDS)
        raise UnreachableError(f"the download from {self.url} keeps breaking off after {received:,} bytes")

    def _refusal(self, response: httpx.Response) -> PacelineError:
        response.read()
        is_problem = response.headers.get("content-type") == "application/problem+json"
        problem = response.json() if is_problem else {}
        message = problem.get("detail", f"{self.url} answered {response.status_code} {response.reason_phrase}")
        if response.status_code in (502, 503, 504):
            return UnreachableError(message)
        if response.status_code == 401:
            message = f"{self.url} did not accept the token: it is missing, wrong or replaced, or its user is disabled"
            message += "; set PACELINE_TOKEN"
        errors = {each["field"]: each["message"] for each in problem.get("errors", [])}
        return ApiError(response.status_code, message, errors, problem)
