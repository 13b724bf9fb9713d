from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from pydantic import Field

from paceline.errors import unknown
from paceline.spec import SpecError
from paceline.usage import PeriodError, columns, period, usage_csv
from paceline_api.access import TheCaller
from paceline_api.dependencies import TheServices
from paceline_api.views import Listing, View
from paceline_control.store.accounts import usage

router = APIRouter(tags=["users"])

_DATE = "Such as 2026-03-31, 2026-03, 2026-03-31T14:00-05:00 or 7d. It is in UTC, unless it names an offset."
Moment = Annotated[str | None, Query(max_length=100, description=_DATE)]


class HoursView(View):
    """It has those of `user`, `project` and `device` that `by` names."""

    user: str | None = None
    project: str | None = None
    device: str | None = Field(None, description="A model of GPU, or `cpu`.")
    device_seconds: float
    jobs: int = Field(description="How many ran in the period.")


class HoursListing(Listing[HoursView]):
    since: datetime | None
    until: datetime | None


@router.get(
    "/usage",
    response_model=HoursListing,
    response_model_exclude_unset=True,
    responses={200: {"content": {"text/csv": {}}}},
)
def get_usage(
    services: TheServices,
    caller: TheCaller,
    by: Annotated[list[str], Query(description="Any of user, project and device, with commas.")] = ["user"],  # noqa: B006
    since: Moment = None,
    until: Moment = None,
    format: Literal["json", "csv"] = "json",
) -> Any:
    """For how long jobs held devices, from the start of `since` to the end of `until`: yours, and your projects'."""
    groups = columns(by)
    if wrong := [name for name in groups if name not in usage.GROUPS]:
        raise SpecError({"by": unknown("column", wrong[0], usage.GROUPS)})
    try:
        start, end = period(since, until, UTC)
    except PeriodError as error:
        raise SpecError({error.field: error.fault}) from None
    seconds = [each.timestamp() if each else None for each in (start, end)]
    rows = usage.totals(services.database, caller.name, groups, *seconds)
    if format == "csv":
        return Response(usage_csv(groups, rows), media_type="text/csv")
    return {"items": rows, "next": None, "since": start, "until": end}
