"""What is new about jobs, for those who follow them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import select, tuple_

from paceline.states import State
from paceline_control.store.database import Database
from paceline_control.store.models import Event, Job, LogLine, Metrics, Sweep
from paceline_control.store.pages import Window, read_page
from paceline_control.store.queue.lifecycle import find_job

BATCH = 500
"""Rows of each kind that are read at once."""


class JobRevision(NamedTuple):
    revision: int
    state: State
    age: float
    """Seconds since the job last joined the queue."""
    owner: str | None = None
    project: str | None = None


@dataclass(frozen=True)
class FeedCursor:
    """The last rows that a reader has. None is for a kind of row that it does not want."""

    event: int | None
    log: int | None
    metrics: tuple[int, int] | None
    """An attempt and a row's change. A later attempt may write a row anew, and then it is sent again."""


@dataclass(frozen=True)
class FeedPage:
    job: Job
    events: Sequence[Event]
    lines: Sequence[LogLine]
    metrics: Sequence[Metrics]

    @property
    def complete(self) -> bool:
        return max(len(self.events), len(self.lines), len(self.metrics)) < BATCH


class Feed:
    def __init__(self, database: Database) -> None:
        self._database = database

    def revisions(self, job_ids: Collection[str]) -> dict[str, JobRevision]:
        """One light query, however many jobs are followed; and another for any sweeps."""
        with self._database.read() as session:
            found: dict[str, JobRevision] = {}
            for table, since, prefix in ((Job, Job.queued_at, "job-"), (Sweep, Sweep.created_at, "sweep-")):
                if ids := [each for each in job_ids if each.startswith(prefix)]:
                    columns = (table.revision, table.state, self._database.clock - since, table.owner, table.project)
                    rows = session.execute(select(table.id, *columns).where(table.id.in_(ids)))
                    found |= {key: JobRevision._make(rest) for key, *rest in rows}
            return found

    def since(self, job_id: str, cursor: FeedCursor) -> FeedPage:
        with self._database.read() as session:
            job = find_job(session, job_id)  # first: if it has ended, the reads below then find its last rows
            events, lines = (
                [] if at is None else read_page(session, kind.number, [kind.job_id == job_id], Window(BATCH, at)).items
                for kind, at in ((Event, cursor.event), (LogLine, cursor.log))
            )
            metrics: Sequence[Metrics] = []
            if cursor.metrics is not None:
                order = (Metrics.attempt, Metrics.change)
                later = select(Metrics).where(Metrics.job_id == job_id, tuple_(*order) > cursor.metrics)
                metrics = session.scalars(later.order_by(*order).limit(BATCH)).all()
            return FeedPage(job, events, lines, metrics)

    def place_of(self, job_id: str, epoch: int, step: int | None) -> tuple[int, int]:
        """A cursor's `metrics`, for a reader that has the rows up to this step or, without one, up to this epoch."""
        had = Metrics.number <= epoch if step is None else Metrics.step <= step
        query = select(Metrics).where(Metrics.job_id == job_id, had).order_by(Metrics.number.desc())
        with self._database.read() as session:
            last = session.scalar(query.limit(1))
            return (last.attempt, last.change) if last else (0, 0)
