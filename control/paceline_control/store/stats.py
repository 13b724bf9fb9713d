"""The state of the cluster in numbers, for monitoring."""

from dataclasses import dataclass

from sqlalchemy import func, select, true

from paceline.states import State
from paceline_control.store import counters
from paceline_control.store.accounts import quotas
from paceline_control.store.accounts.users import ADMIN
from paceline_control.store.database import Database, now
from paceline_control.store.models import Garbage, Job, User


@dataclass(frozen=True)
class ClusterStats:
    jobs: dict[State, int]
    queued_devices: int
    longest_wait: float
    garbage: int
    """Prefixes that are due to be removed."""
    users: dict[str, quotas.Usage]
    totals: dict[str, dict[str, float]]


def cluster_stats(database: Database, caller: str) -> ClusterStats:
    """Of users, it has only those whom `caller` may see."""
    with database.read() as session:
        time = now(session)
        jobs = dict(session.execute(select(Job.state, func.count()).group_by(Job.state)).all())
        queue = select(func.sum(Job.devices), func.min(Job.queued_at)).where(Job.state == State.QUEUED, ~Job.waits)
        devices, since = session.execute(queue).one()
        names = session.scalars(select(User.name).where(true() if caller == ADMIN else User.name == caller)).all()
        return ClusterStats(
            jobs=dict.fromkeys(State, 0) | jobs,
            queued_devices=int(devices or 0),
            longest_wait=max(0.0, time - (since or time)),
            garbage=session.scalar(select(func.count()).where(Garbage.due_at <= time)) or 0,
            users={name: quotas.usage(session, name) for name in names},
            totals=counters.totals(session),
        )
