"""The time for which each user's jobs have held devices. It is recorded apart from the jobs, and so outlasts them."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, case, func, or_, select, true, update
from sqlalchemy.orm import Session

from paceline.plane.interface import model_of
from paceline_control.store.accounts.quotas import ADMIN
from paceline_control.store.database import Database, now
from paceline_control.store.models import Allocation, Job, Member, Project, Stint, Worker

GROUPS = {"user": Stint.owner, "project": Stint.project, "device": Stint.device}
_OPEN = Stint.ended_at.is_(None)


def begin(session: Session, job: Job, allocation: Allocation, worker: Worker, platform: str) -> None:
    """When a worker claims its allocation, which it may do more than once."""
    if session.scalar(select(Stint.number).where(Stint.job_id == job.id, Stint.worker_id == worker.id, _OPEN)):
        return
    on_gpus = allocation.devices and worker.accelerator == "cuda"
    device = model_of(platform) if on_gpus else "cpu"
    held = {"devices": len(allocation.devices), "device": device, "began_at": allocation.placed_at}
    session.add(Stint(job_id=job.id, worker_id=worker.id, owner=job.owner, project=job.project, **held))


def end(session: Session, job_id: str, worker_id: str) -> None:
    theirs = update(Stint).where(Stint.job_id == job_id, Stint.worker_id == worker_id, _OPEN)
    session.execute(theirs.values(ended_at=_held_until(now(session))).execution_options(synchronize_session=False))


def follow_projects(session: Session, jobs: ColumnElement[bool]) -> None:
    """Of these jobs, those that run count from now on for the project that they are now in."""
    moved = select(Stint, Job.project, _held_until(now(session))).join(Job, Job.id == Stint.job_id)
    for stint, project, time in session.execute(moved.where(jobs, _OPEN, Stint.project.is_distinct_from(Job.project))):
        kept = {name: getattr(stint, name) for name in ("job_id", "worker_id", "owner", "devices", "device")}
        stint.ended_at = time = max(time, stint.began_at)
        session.add(Stint(**kept, project=project, began_at=time))


def _held_until(time: float) -> ColumnElement[float]:
    """For an open stint. A worker that is gone counts until it was last heard from, however late that is noticed."""
    until = case((Worker.retired | (Worker.lease_until <= time), Worker.seen_at), else_=time)
    return select(until).where(Worker.id == Stint.worker_id).scalar_subquery()


def totals(
    database: Database, caller: str, by: Sequence[str], since: float | None, until: float | None
) -> list[dict[str, Any]]:
    """For each group, the largest first: its names, its `device_seconds` in the period, and its `jobs` in it."""
    with database.read() as session:
        start: Any = Stint.began_at
        stop: Any = func.coalesce(Stint.ended_at, _held_until(now(session)))
        within = [_seen_by(session, caller)]
        if since is not None:
            # The second follows from the first. It is there for the index.
            within += [stop > since, (Stint.ended_at > since) | _OPEN]
            start = case((start < since, since), else_=start)
        if until is not None:
            within.append(Stint.began_at < until)
            stop = case((stop > until, until), else_=stop)
        seconds = func.sum(case((stop > start, Stint.devices * (stop - start)), else_=0.0))
        groups = [GROUPS[name].label(name) for name in by]
        sums = select(*groups, seconds.label("device_seconds"), func.count(Stint.job_id.distinct()).label("jobs"))
        rows = [dict(row) for row in session.execute(sums.where(*within).group_by(*groups)).mappings()]
    return sorted(rows, key=lambda row: (-row["device_seconds"], [row[name] or "" for name in by]))


def _seen_by(session: Session, caller: str) -> ColumnElement[bool]:
    """A project does not get to see the hours of a deleted one that had its name."""
    if caller == ADMIN:
        return true()
    projects = session.execute(select(Project.name, Project.created_at).join(Member).where(Member.user == caller)).all()
    if not projects:
        return Stint.owner == caller
    return or_(Stint.owner == caller, Stint.began_at >= case(dict(projects), value=Stint.project))
