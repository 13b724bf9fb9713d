from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.sse import EventSourceResponse

from paceline.errors import unknown
from paceline.spec import SpecError
from paceline_api.access import TheCaller
from paceline_api.dependencies import TheServices
from paceline_api.following import Follower, TheFollowers
from paceline_api.streaming import POSITION_PATTERN, TYPES, Position

router = APIRouter(prefix="/jobs/{job_id}", tags=["history"])

After = Annotated[int, Query(ge=0, lt=10**18, description="The last one that the reader already has.")]

_EVENTS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}
# The second asks nginx not to hold events back.
_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def _follower(job_id: str, caller: TheCaller, followers: TheFollowers) -> AsyncIterator[Follower]:
    with followers.follow(job_id, caller) as follower:
        yield follower


@router.get("/stream", response_class=Response, responses=_EVENTS)
def stream_job(
    job_id: str,
    services: TheServices,
    request: Request,
    follower: Annotated[Follower, Depends(_follower)],
    types: Annotated[str, Query(description="The events wanted, with commas between.")] = ",".join(TYPES),
    last_event_id: Annotated[str, Header(pattern=POSITION_PATTERN, description="Go on after this event.")] = "",
    after_epoch: After = 0,
    after_step: Annotated[int | None, Query(ge=0, lt=10**18, description="In place of `after_epoch`.")] = None,
    after_event: After = 0,
    after_log: After = 0,
) -> Response:
    """Server-sent events: all that has happened, then all that happens, and `end` once the job has ended."""
    services.jobs.get(job_id)
    wanted = frozenset(word.strip() for word in types.split(","))
    if wrong := wanted - {*TYPES, "end"}:
        raise SpecError({"types": unknown("type of event", min(wrong), TYPES)})
    if last_event_id:
        position = Position.parse(last_event_id)
    else:
        position = Position(after_event, after_log, *services.feed.place_of(job_id, after_epoch, after_step))
    return EventSourceResponse(request.app.state.streams.events(follower, position, wanted), headers=_HEADERS)
