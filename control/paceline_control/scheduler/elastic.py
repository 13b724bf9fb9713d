"""When an elastic job takes up idle devices. A move costs it a restart, so it waits to see that they stay idle."""

from collections.abc import Mapping

from sqlalchemy import select
from sqlalchemy.orm import Session

from paceline.states import State, Stop
from paceline_control.store.database import now
from paceline_control.store.models import Attempt, Job
from paceline_control.store.queue.lifecycle import ask_to_stop, find_job

LEAST_WAIT_SECONDS = 2.0
RESTARTS_OF_WAIT = 5
"""Devices must have been idle for so many times as long as the job takes to start, and it must have as long left."""
MAX_BOUNCES = 8
RESTLESS = 3
SOON = 10
"""To give devices back within so many waits is a bounce, and each bounce in a row doubles the wait."""
_SHORT_OF_DEVICES = select(Job.id, Job.owner, Job.may_grow_since).where(
    Job.state == State.RUNNING, Job.ranks < Job.devices
)


def wait_seconds(starting_seconds: float, bounces: int) -> float:
    return float(max(LEAST_WAIT_SECONDS, RESTARTS_OF_WAIT * starting_seconds) * 2**bounces)


def is_resting(bounces: int, held_seconds: float) -> bool:
    """Whether a job that has been shrunk again and again keeps its devices for now, among jobs with requirements.

    Such a job may fit beside it as it lies, and then not as it is placed anew. They would take turns and never train.
    """
    return bounces >= RESTLESS and held_seconds < wait_seconds(0, bounces)


def bounces_after(bounces: int, held_seconds: float, starting_seconds: float) -> int:
    return min(bounces + 1, MAX_BOUNCES) if held_seconds < SOON * wait_seconds(starting_seconds, bounces) else 0


def could_grow(session: Session) -> dict[str, tuple[str, float | None]]:
    """The running jobs that have fewer devices than they can use, each with its owner and its `may_grow_since`."""
    return {job_id: (owner, since) for job_id, owner, since in session.connection().execute(_SHORT_OF_DEVICES)}


def note_shrinking(session: Session, job: Job) -> None:
    attempt = session.get_one(Attempt, (job.id, job.attempt))
    starting = (attempt.started_at or now(session)) - attempt.placed_at
    job.bounces = bounces_after(job.bounces, now(session) - attempt.placed_at, starting)


def grow(session: Session, candidates: Mapping[str, tuple[str, float | None]], idle: Mapping[str, int]) -> None:
    """`idle` has the devices that each of the `candidates` could add now."""
    for job_id in (each for each, (_, since) in candidates.items() if since or each in idle):
        if (job := find_job(session, job_id, lock=True)).state is not State.RUNNING:
            continue
        job.may_grow_since = since = (job.may_grow_since or now(session)) if job_id in idle else None
        if not since or not (attempt := session.get_one(Attempt, (job.id, job.attempt))).started_at:
            continue
        starting, left = attempt.started_at - attempt.placed_at, job.progress.get("eta_seconds")
        is_nearly_done = left is not None and left < wait_seconds(starting, 0)
        if now(session) - since >= wait_seconds(starting, job.bounces) and not is_nearly_done:
            message = f"Growing from {job.ranks} devices to {job.ranks + idle[job_id]}, as they are idle."
            ask_to_stop(session, job, Stop.RESIZE, message.replace("from 1 devices", "from 1 device"))
