"""The system curves of jobs and workers, and jobs' runs in experiment trackers."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0021"
down_revision = "0020"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("tracker_runs", sa.JSON(), nullable=False, server_default="[]"))
    _points(
        "job",
        sa.Column("attempt", sa.BigInteger(), nullable=False),
        sa.Column("first_rank", sa.BigInteger(), nullable=False),
        sa.Column("worker", sa.Text(), nullable=False),
    )
    op.create_index("ix_job_points_job_id_first_rank_number", "job_points", ["job_id", "first_rank", "number"])
    _points("worker")
    op.create_index("ix_worker_points_worker_id_number", "worker_points", ["worker_id", "number"])


def _points(owner: str, *columns: sa.Column[Any]) -> None:
    table, key = f"{owner}_points", f"{owner}_id"
    op.create_table(
        table,
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column(key, sa.Text(), nullable=False),
        *columns,
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.Column("values", sa.JSON(none_as_null=True), nullable=False),
        sa.PrimaryKeyConstraint("number", name=f"pk_{table}"),
        sa.ForeignKeyConstraint([key], [f"{owner}s.id"], name=f"fk_{table}_{key}", ondelete="CASCADE"),
        sqlite_autoincrement=True,
    )
