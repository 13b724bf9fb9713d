"""Whether any worker has the disk, and the registered folders, that a job needs."""

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from paceline.plane import room
from paceline.spec import WorkloadSpec
from paceline.spec.resources import shown_bytes
from paceline.states import Outcome
from paceline_control.scheduler.fleet import Fleet
from paceline_control.store.contents import inputs, reading
from paceline_control.store.database import now
from paceline_control.store.models import Attempt, Job, Worker

MAX_UNFIT = 8
"""A job that so many workers have turned down fails, as a pool could start others for ever."""


def measure(session: Session, job: Job, spec: WorkloadSpec, checkpoint_bytes: int = 0) -> str | None:
    """Set what the job needs. Returns what to say if their disks alone keep all workers and pools from running it."""
    needs = (
        reading.needs(session, spec, inputs.pinned(session, job) if job.id else [])
        | {"checkpoints": checkpoint_bytes}
        | room.asked_for(spec)
    )
    job.disk_bytes, job.unfit = sum(needs.values()), {}
    is_known = (~Worker.retired & (Worker.lease_until > now(session))) | Worker.pool.is_not(None)
    small = (is_known, Worker.disk_bytes < job.disk_bytes)
    if (most := session.scalar(select(func.max(Worker.disk_bytes)).where(*small))) is None:
        return None
    same = {name: getattr(job, name) for name in ("needs", "project", "devices", "min_devices", "accelerator")}
    if (fleet := Fleet(session)).hindrance(Job(**same)) or not fleet.hindrance(job):
        return None
    return f"{room.needed(needs)}, and its workers have room for {shown_bytes(most)}. {room.remedy(spec)}"


def turn_down(session: Session, job: Job, worker_id: str, why: str | None) -> Outcome:
    """Keep the job off a worker that lacks the room or the data. It fails if no other might do."""
    job.unfit = job.unfit | {session.get_one(Worker, worker_id).name: why}
    return Outcome.UNFIT if _may_fit_elsewhere(session, job) else Outcome.FAILED


def _may_fit_elsewhere(session: Session, job: Job) -> bool:
    """A job waits for a worker that ran it before, which may only be restarting. A pilot never comes back."""
    if len(job.unfit) >= MAX_UNFIT:
        return False
    if not Fleet(session).hindrance(job):
        return True
    ran = session.scalars(select(Attempt.workers).where(Attempt.job_id == job.id, Attempt.started_at.is_not(None)))
    lasting = select(Worker).where(Worker.pool.is_(None))
    earlier, refusing = (
        {each.identity or each.name for each in session.scalars(lasting.where(Worker.name.in_(names)))}
        for names in ({name for names in ran for name in names}, set(job.unfit))
    )
    return bool(earlier - refusing)
