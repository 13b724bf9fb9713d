"""Counts, times and logs requests. Only a route's template is noted: an address may hold anything, even a token."""

import logging
import time
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.datastructures import MutableHeaders, QueryParams
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paceline.logs import fields

log = logging.getLogger(__name__)

_READING = (HTTPMethod.GET, HTTPMethod.HEAD, HTTPMethod.OPTIONS)


class RequestMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        labels = ["method", "route"]
        self.count = Counter(
            "paceline_http_requests", "Requests answered.", [*labels, "status"], registry=self.registry
        )
        about = "Time until an answer begins. Long polls are left out."
        self.seconds = Histogram("paceline_http_request_seconds", about, labels, registry=self.registry)


class Observed:
    def __init__(self, app: ASGIApp, metrics: RequestMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, answered = time.monotonic(), False

        async def observing(message: Message) -> None:
            nonlocal answered
            if message["type"] == "http.response.start":
                answered = True
                # No browser may take a user's text for a page.
                MutableHeaders(scope=message).setdefault("X-Content-Type-Options", "nosniff")
                self._note(scope, message["status"], time.monotonic() - began)
            await send(message)

        try:
            await self._app(scope, receive, observing)
        except Exception:
            if not answered:  # the layer outside this one will answer
                self._note(scope, 500, time.monotonic() - began)
            raise

    def _note(self, scope: Scope, status: int, seconds: float) -> None:
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
        route = _template(scope)
        self._metrics.count.labels(method, route, status).inc()
        query = QueryParams(scope["query_string"])
        user, is_routine = map(scope.get("state", {}).get, ("user", "is_routine"))  # a visit's messages are
        if "wait" not in query and not is_routine:
            self._metrics.seconds.labels(method, route).observe(seconds)
        if (user and method not in _READING and query.get("dry_run") != "true" and not is_routine) or status == 500:
            # What a request that succeeded names is known to be a job, a dataset, a user or a worker.
            named = scope.get("path_params", {}) if status < 400 else {}
            about = {name.removesuffix("_id"): value for name, value in named.items()}
            extra = fields(**about, caller=user, status=status, seconds=round(seconds, 3))
            log.info("%s %s", method, route, extra=extra)


def _template(scope: Scope) -> str:
    if not (template := getattr(scope.get("route"), "path_format", None)):
        return "other"
    # A route does not know the prefix under which its router was included.
    return f"/v1{template}" if scope["path"].startswith("/v1/") else str(template)
