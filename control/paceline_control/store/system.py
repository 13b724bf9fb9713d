"""The system curves of jobs and workers. A curve that grows long is thinned, so each has a bounded number of points."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from sqlalchemy import ColumnElement, bindparam, delete, func, insert, select
from sqlalchemy.orm import Session, aliased

from paceline.errors import NotFoundError, unknown
from paceline.plane.records import SystemSample, combined
from paceline_control.store.database import Database, DatabaseDownError, now
from paceline_control.store.models import Allocation, Job, JobPoint, Json, Worker, WorkerPoint
from paceline_control.store.pages import Page, Window, read_page

MAX_POINTS = 600
"""Of one curve, beside one for each of a job's attempts."""
# Built once and run without the ORM, as each running job comes here every few seconds.
_CURVE = (JobPoint.job_id == bindparam("job")) & (JobPoint.first_rank == bindparam("rank"))
_NAME_AND_COUNT = select(Worker.name, select(func.count()).where(_CURVE).scalar_subquery()).where(
    Worker.id == bindparam("worker")
)
_INSERT = insert(JobPoint)


def add_to_job(session: Session, job: Job, allocation: Allocation, samples: Sequence[SystemSample]) -> None:
    """Their times are by the database's clock, as a worker's may be wrong."""
    connection, curve = session.connection(), {"job": job.id, "rank": allocation.first_rank}
    name, count = connection.execute(_NAME_AND_COUNT, curve | {"worker": allocation.worker_id}).one()
    shared = {"job_id": job.id, "attempt": allocation.attempt, "first_rank": allocation.first_rank, "worker": name}
    connection.execute(_INSERT, [shared | _row(each, allocation.placed_at + each.age) for each in samples])
    if count + len(samples) > MAX_POINTS + job.attempt:
        _thin(session, JobPoint, (JobPoint.job_id == job.id) & (JobPoint.first_rank == allocation.first_rank))


def add_to_workers(database: Database, samples: Mapping[str, SystemSample]) -> None:
    """By their ids. It thins one curve at most, as workers that began together all reach the limit together."""
    if not samples or database.is_full():
        return
    with suppress(DatabaseDownError), database.write() as session:  # the heartbeats' replies matter more
        rows = [{"worker_id": worker_id} | _row(each, now(session)) for worker_id, each in samples.items()]
        session.execute(insert(WorkerPoint), rows)
        theirs = select(WorkerPoint.worker_id).where(WorkerPoint.worker_id.in_(samples))
        long = theirs.group_by(WorkerPoint.worker_id).having(func.count() > MAX_POINTS)
        if longest := session.scalar(long.order_by(func.count().desc()).limit(1)):
            _thin(session, WorkerPoint, WorkerPoint.worker_id == longest)


def of_worker(database: Database, reference: str, window: Window) -> tuple[str, Page[Any]]:
    """Its name, and a page of its points. A name also stands for the worker's lives before a restart."""
    with database.read() as session:
        named = (Worker.name == reference) | (Worker.id == reference)
        if not (lives := dict(session.execute(select(Worker.id, Worker.name).where(named)).all())):
            raise NotFoundError(unknown("worker", reference, session.scalars(select(Worker.name).distinct()).all()))
        page = read_page(session, WorkerPoint.number, [WorkerPoint.worker_id.in_(lives)], window, plain=True)
        return min(lives.values()), page


def latest_of_workers(database: Database, worker_ids: Collection[str]) -> dict[str, Json]:
    point = aliased(WorkerPoint)
    last = select(func.max(point.number)).where(point.worker_id == Worker.id).scalar_subquery()
    lasts = select(last).select_from(Worker).where(Worker.id.in_(worker_ids))
    query = select(WorkerPoint.worker_id, WorkerPoint.values).where(WorkerPoint.number.in_(lasts))
    with database.read() as session:
        return dict(session.execute(query).all())


def latest_of_jobs(database: Database, job_ids: Collection[str]) -> Sequence[JobPoint]:
    """One for each worker that runs one of them now."""
    point = aliased(JobPoint)
    curve = (point.job_id == Allocation.job_id) & (point.first_rank == Allocation.first_rank)
    last = select(func.max(point.number)).where(curve).correlate(Allocation).scalar_subquery()
    query = select(JobPoint).select_from(Allocation).join(JobPoint, JobPoint.number == last)
    with database.read() as session:
        live = Allocation.job_id.in_(job_ids), JobPoint.attempt == Allocation.attempt
        return session.scalars(query.where(*live)).all()


def _row(sample: SystemSample, time: float) -> Json:
    return {"time": time, "seconds": sample.seconds, "values": sample.values}


def _thin(session: Session, table: type[JobPoint | WorkerPoint], curve: ColumnElement[bool]) -> None:
    """Join neighbours of one attempt into spans of about equal length, which leaves half of the limit at most."""
    taken = session.execute(delete(table).where(curve).returning(*table.__table__.c)).mappings()
    rows = sorted(map(dict, taken), key=lambda row: row["number"])
    width = 4 * sum(row["seconds"] for row in rows) / MAX_POINTS
    spans: list[tuple[float, list[Json]]] = []
    for row in rows:
        seconds, joined = spans[-1] if spans else (width, [row])
        if seconds + row["seconds"] <= width and row.get("attempt") == joined[0].get("attempt"):
            spans[-1] = seconds + row["seconds"], [*joined, row]
        else:
            spans.append((row["seconds"], [row]))
    # Each keeps the number of its last point, so a reader's cursor stays good.
    thinned = [
        joined[-1] | {"seconds": seconds, "values": combined((row["seconds"], row["values"]) for row in joined)}
        for seconds, joined in spans
    ]
    if thinned:
        session.execute(insert(table), thinned)
