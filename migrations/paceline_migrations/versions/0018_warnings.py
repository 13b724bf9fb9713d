"""A job's warnings, which until now were only among its events."""

import itertools

import sqlalchemy as sa
from alembic import op

revision = "0018"
down_revision = "0017"

_EVENTS = """
    SELECT job_id, events.kind, message FROM events JOIN jobs ON jobs.id = job_id
    WHERE events.kind IN ('warning', 'checkpoint_damaged', 'collapse', 'episode_restarted',
                          'platform_changed', 'restarted')
       OR (events.kind = 'no_better_than_baseline' AND jobs.state = 'succeeded' AND events.attempt = jobs.attempt)
    ORDER BY job_id, events.number
"""


def upgrade() -> None:
    op.add_column("jobs", sa.Column("warnings", sa.JSON(), nullable=False, server_default="[]"))
    jobs = sa.table("jobs", sa.column("id", sa.Text()), sa.column("warnings", sa.JSON()))
    for job_id, events in itertools.groupby(op.get_bind().execute(sa.text(_EVENTS)).all(), lambda row: row[0]):
        latest = {
            (kind, kind == "warning" and text): {"kind": kind, "message": text[:2000]} for _, kind, text in events
        }
        op.execute(jobs.update().where(jobs.c.id == job_id).values(warnings=list(latest.values())[-20:]))
