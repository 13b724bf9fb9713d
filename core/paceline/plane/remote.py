"""The control plane as a worker that has only a token calls it: through the API."""

import io
import json
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import IO, Any, cast

import httpx
import urllib3

from paceline import __version__
from paceline.client.transport import ApiError, Transport, UnreachableError
from paceline.errors import ConflictError, OutageError, PacelineError
from paceline.plane import wire
from paceline.plane.interface import Order, SupersededError, Ticket, WorkerInfo
from paceline.plane.objects import Objects, TooLargeError
from paceline.plane.pieces import Piece
from paceline.plane.records import SystemSample
from paceline.settings import Settings

LEAVING_SECONDS = 0.2
"""How long a heartbeat waits for news once the worker drains, and so is about to exit."""
_JSON = {"Content-Type": "application/json"}


class DismissedError(SupersededError, ConflictError):
    """The token was revoked, or the API is now of another release. The worker has lost its attempts and its place."""


def connect(settings: Settings) -> Transport:
    """For a worker or a pool. It tries once, and raises an error that names what is wrong."""
    return greet(settings)[0]


def greet(settings: Settings) -> tuple[Transport, wire.Welcome]:
    if not settings.url:
        raise PacelineError("set PACELINE_URL to the service's address, and PACELINE_WORKER_TOKEN to a worker token")
    if not settings.worker_token:
        raise PacelineError("set PACELINE_WORKER_TOKEN; `paceline worker-tokens create NAME` makes one")
    if not ((token := settings.worker_token.get_secret_value().strip()).isascii() and token.isprintable()):
        raise PacelineError("PACELINE_WORKER_TOKEN holds a character that no token has")
    api = Transport(settings.url, token, patience=0, headers={wire.VERSION_HEADER: __version__})
    try:
        return api, wire.Welcome.model_validate(api.call("GET", "/plane/welcome", timeout=10))
    except (PacelineError, ValueError) as error:
        api.close()
        raise PacelineError(_why_not_welcome(api.url, error)) from None


def _why_not_welcome(url: str, error: Exception) -> str:
    match error:
        case ApiError(problem={"status": 404}):
            return f"{url} has no routes for workers; check PACELINE_URL, and that the API is Paceline {__version__}"
        case ApiError(problem={"status": status, "detail": detail}):
            return f"{url} refuses {'PACELINE_WORKER_TOKEN' if status == 401 else 'this worker'}: {detail}"
        case UnreachableError() if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return f"{error}. Check PACELINE_URL; for a private authority, set SSL_CERT_FILE to its certificate"
        case UnreachableError():
            return f"{error}; check PACELINE_URL, and that the service is up"
    status = f" {error.status}" if isinstance(error, ApiError) else ""
    return f"{url} answers{status}, but not as Paceline does; check PACELINE_URL, with its https:// and its path"


class RemotePlane:
    """A `ControlPlane`. The calls that are not spelt out here are derived from the interface."""

    def __init__(self, api: Transport) -> None:
        self._api = api
        self._objects = Objects(cast(wire.RemoteCalls, _Derived(self._call)), api.url)
        self._news = wire.News(orders=[])
        timeout = urllib3.Timeout(connect=3, read=90)
        self._quick = urllib3.PoolManager(maxsize=32, retries=False, timeout=timeout, ssl_context=api.tls)
        self._is_direct = not api.may_use_proxy
        self.read, self.write = self._objects.read, self._objects.write

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return _Derived(self._call).__getattr__(name)

    def heartbeat(self, worker: WorkerInfo, draining: bool, sample: SystemSample | None = None) -> list[Order]:
        """Returns when there is news, or after a while."""
        seconds = LEAVING_SECONDS if draining else min(worker.lease_seconds / 5, wire.MAX_HOLD_SECONDS)
        poll = wire.Poll(worker=worker, draining=draining, known=self._news.orders, seconds=seconds, sample=sample)
        # A connection that was cut without a word must be given up well within the lease.
        answer = self._post("heartbeat?wait=1", poll.model_dump_json(), timeout=httpx.Timeout(seconds + 4, connect=3))
        self._news = news = wire.News.model_validate_json(answer)
        return news.orders

    def deletions(self) -> float:
        return self._news.deletions

    def pace(self) -> float:
        return self._news.pace

    def _call(self, call: wire.Call, /, *positional: Any, **named: Any) -> Any:
        arguments = call.signature.bind(*positional, **named).arguments
        if call.name == "write_piece":
            return self._write_piece(call, **arguments)
        ticket = arguments.get("ticket")
        for name in call.files:
            arguments[name] = wire.with_files(arguments[name], partial(self._stage, arguments["ticket"]))
        body = call.arguments.model_construct(**arguments).model_dump_json(warnings=False).encode()
        if call.gives_bytes and self._is_direct and (block := self._quickly(call.name, body)) is not None:
            return block
        # The API sends a space every second while it works on any other call.
        post = partial(self._post, timeout=httpx.Timeout(90 if call.gives_bytes else 30, connect=3))
        try:
            if ticket and len(body) > self._objects.piece_bytes:
                raise TooLargeError
            answer = post(call.name, body)
        except TooLargeError:
            if not ticket:
                raise
            staged = wire.Staged(ticket=ticket, key=self._stage(ticket, io.BytesIO(body)))
            answer = post(f"{call.name}?staged=1", staged.model_dump_json())
        return answer if call.gives_bytes else self._result(call, answer)

    def _quickly(self, path: str, body: bytes) -> bytes | None:
        """httpx takes three times the processor's time to read a byte. If this fails it is asked, and says why."""
        url, headers = f"{self._api.url}/v1/plane/{path}", self._api.headers | _JSON
        with (
            suppress(urllib3.exceptions.HTTPError),
            self._quick.request("POST", url, body=body, headers=headers, preload_content=False) as answer,
        ):
            if answer.status == 200 and wire.VERSION_HEADER in answer.headers and answer.length_remaining is not None:
                return answer.read()
        return None

    def _write_piece(self, call: wire.Call, ticket: Ticket, piece: Piece, file: Iterable[bytes]) -> Any:
        headers = {wire.ARGUMENTS_HEADER: json.dumps({"ticket": ticket, "piece": piece, "file": ""})}
        headers |= {"Content-Length": str(piece.length), "Content-Type": "application/octet-stream"}
        return self._result(call, self._post(call.name, file, headers, timeout=httpx.Timeout(90, connect=3)))

    def _stage(self, ticket: Ticket, file: IO[bytes]) -> str:
        return self._objects.write(ticket, f"{wire.STAGED}-{secrets.token_hex(8)}", 0, file)

    def _result(self, call: wire.Call, answer: bytes) -> Any:
        # A proxy that speaks HTTP/1.0 to the API takes its death for the end of an answer that has no length.
        if not answer or (answer.startswith(b" ") and not answer.endswith(b"\n")):
            raise OutageError(f"{self._api.url} broke off its answer")
        if answer.lstrip().startswith(b"!"):  # it failed after its answer had begun
            raise self._error(json.loads(answer.lstrip()[1:]))
        return call.result.validate_json(answer)

    def _post(self, path: str, body: Any, headers: dict[str, str] = _JSON, **options: Any) -> bytes:
        try:
            with self._api.open("POST", f"/plane/{path}", content=body, headers=headers, **options) as response:
                if wire.VERSION_HEADER not in response.headers:  # such as a proxy's page of apology
                    raise OutageError(f"{self._api.url} answers, but not as Paceline does")
                return response.read()
        except UnreachableError as error:
            raise OutageError(str(error)) from error
        except ApiError as error:
            if error.status == 413:
                raise TooLargeError(f"{self._api.url}, or a proxy before it, takes no request of this size") from None
            if not error.problem:  # a proxy says all kinds of things while it has no API behind it
                raise OutageError(f"{self._api.url} answered {error.status}") from None
            raise self._error(error.problem) from None

    def _error(self, problem: dict[str, Any]) -> Exception:
        if problem["status"] in (401, 426):
            return DismissedError(f"{self._api.url} no longer accepts this worker: {problem['detail']}")
        usual = OutageError if problem["status"] in (408, 503, 507) else PacelineError
        return wire.ERRORS.get(problem["type"].rpartition(":")[2], usual)(problem["detail"])


class _Derived:
    def __init__(self, send: Callable[..., Any]) -> None:
        self._send = send

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in wire.CALLS:
            raise AttributeError(name)
        return partial(self._send, wire.CALLS[name])
