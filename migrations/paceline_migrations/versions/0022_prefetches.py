"""The workers that get the images of waiting jobs."""

import sqlalchemy as sa
from alembic import op

revision = "0022"
down_revision = "0021"


def upgrade() -> None:
    op.create_table(
        "prefetches",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("worker_id", sa.Text(), nullable=False),
        sa.Column("claim", sa.Text()),
        sa.Column("batches", sa.BigInteger(), nullable=False),
        sa.Column("is_over", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("job_id", "worker_id", name="pk_prefetches"),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_prefetches_job_id", ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["worker_id"], ["workers.id"], name="fk_prefetches_worker_id", ondelete="CASCADE"),
    )
    op.create_index("ix_prefetches_worker_id", "prefetches", ["worker_id"])
