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
from paceline_api.routers.fleet.cluster import listed_workers
from paceline_control.store import system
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
    """For Prometheus. Of the series by user and by job, a caller gets only those that they may see."""
    workers = listed_workers(services, caller.name)
    running = {share.job_id for each in workers for share in each.jobs}
    metrics = [
        *exposition.of_jobs(cluster_stats(services.database, caller.name)),
        *exposition.of_workers(workers),
        *exposition.of_system("worker", ["worker"], {(each.name,): each.system for each in workers}),
        *exposition.of_system(
            "job",
            ["job_id", "worker"],
            {(each.job_id, each.worker): each.values for each in system.latest_of_jobs(services.database, running)},
        ),
        exposition.gauge("open_streams", "Streams and long polls open on this API.", len(followers)),
        *request.app.state.requests.registry.collect(),
    ]
    return Response(generate_latest(_Collected(metrics)), media_type=CONTENT_TYPE_PLAIN_0_0_4)
