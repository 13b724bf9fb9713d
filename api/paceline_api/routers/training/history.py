from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response

from paceline.formats.tables.spreadsheet import metrics_csv
from paceline_api.dependencies import MAX_PAGE, Paged, TheServices
from paceline_api.views import AttemptView, EventView, Listing, LogLineView, MetricsView, SystemView
from paceline_control.store.models import Attempt, Event, JobPoint, LogLine, Metrics
from paceline_control.store.pages import Page, Window

router = APIRouter(prefix="/jobs/{job_id}", tags=["history"])


@router.get("/metrics", response_model=Listing[MetricsView], responses={200: {"content": {"text/csv": {}}}})
def list_metrics(job_id: str, services: TheServices, window: Paged, format: Literal["json", "csv"] = "json") -> Any:
    """The job's metrics by step: for training, one item for each epoch. The CSV has every item, and no pages."""
    if format == "json":
        return MetricsView.listing(services.jobs.history(job_id, Metrics.number, window))
    rows, cursor = [], 0
    while page := services.jobs.history(job_id, Metrics.number, Window(MAX_PAGE, cursor)).items:
        rows += [MetricsView.of(row).model_dump() for row in page]
        cursor = page[-1].number
    return Response(metrics_csv(rows), media_type="text/csv")


@router.get("/system")
def list_system_points(job_id: str, services: TheServices, window: Paged) -> Listing[SystemView]:
    """What the job used of each worker's cores, memory, disk and GPUs. An item's `number` is also a cursor."""
    return SystemView.listing(services.jobs.history(job_id, JobPoint.number, window))


@router.get("/events")
def list_events(job_id: str, services: TheServices, window: Paged) -> Listing[EventView]:
    """What happened to the job, and why, oldest first. An item's `number` is also a cursor."""
    return EventView.listing(services.jobs.history(job_id, Event.number, window))


@router.get("/logs")
def list_logs(
    job_id: str,
    services: TheServices,
    window: Paged,
    tail: Annotated[int | None, Query(ge=1, le=MAX_PAGE, description="Only the last so many lines.")] = None,
) -> Listing[LogLineView]:
    """What the ranks printed, oldest first. An item's `number` is also a cursor."""
    if tail:
        last = services.jobs.history(job_id, LogLine.number, Window(tail), newest_first=True)
        return LogLineView.listing(Page(last.items[::-1], None))
    return LogLineView.listing(services.jobs.history(job_id, LogLine.number, window))


@router.get("/attempts")
def list_attempts(job_id: str, services: TheServices, window: Paged) -> Listing[AttemptView]:
    """Each time that the job was placed: where, from which step to which, and how it ended."""
    return AttemptView.listing(services.jobs.history(job_id, Attempt.number, window))
