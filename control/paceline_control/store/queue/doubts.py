"""A job's `warnings`: what its owner must not miss, even if it succeeds."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from paceline.states import VERDICTS
from paceline_control.store.models import Checkpoint, Job

MAX_WARNINGS, MAX_CHARACTERS = 20, 2000


def add(job: Job, kind: str, message: str) -> None:
    """It replaces an earlier one of its kind. Only those of the kind `warning` may each be about something else."""
    new = {"kind": kind, "message": message[:MAX_CHARACTERS]}
    others = [each for each in job.warnings if each != new and (kind == "warning" or each["kind"] != kind)]
    job.warnings = [*others, new][-MAX_WARNINGS:]


def drop_verdicts(job: Job) -> None:
    job.warnings = [each for each in job.warnings if each["kind"] not in VERDICTS]


def review_output(session: Session, job: Job) -> str:
    """For a job that has finished. Returns its last event's message."""
    details = select(Checkpoint.details).where(Checkpoint.job_id == job.id).order_by(Checkpoint.number.desc())
    latest = session.scalar(details.limit(1))
    if job.kind != "script" or not (latest is None or latest.get("only_logs")):
        return "Finished; its results are stored."
    stored = "no files" if latest is None else "only logs"
    advice = "Files are kept if the script writes them in its working folder or to $PACELINE_OUTPUT."
    add(job, "nothing_stored", f"It stored {stored}, so there is no model to download. {advice}")
    return f"Finished; it stored {stored}."
