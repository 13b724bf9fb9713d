from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest

from paceline_api import exposition
from paceline_api.access import TheCaller
from paceline_api.dependencies import TheServices
from paceline_api.following import TheFollowers
from paceline_api.problems import DOCUMENTED
from paceline_api.views import WorkerView
from paceline_control.store.stats import cluster_stats

router = APIRouter(tags=["health"])

_TEXT: dict[int | str, dict[str, Any]] = {200: {"content": {"text/plain": {}}}}


@dataclass(frozen=True)
class _Collected:
    metrics: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


@router.get("/metrics", response_class=Response, responses=_TEXT | DOCUMENTED)
def prometheus_metrics(services: TheServices, caller: TheCaller, followers: TheFollowers, request: Request) -> Response:
    """For Prometheus. Of the series by user, all but the administrator get only their own."""
    metrics = [
        *exposition.of_jobs(cluster_stats(services.database, caller.name)),
        *exposition.of_workers([WorkerView.holding(each) for each in services.workers.listed(caller.name)]),
        exposition.gauge("open_streams", "Streams and long polls open on this API.", len(followers)),
        *request.app.state.requests.registry.collect(),
    ]
    return Response(generate_latest(_Collected(metrics)), media_type=CONTENT_TYPE_PLAIN_0_0_4)
