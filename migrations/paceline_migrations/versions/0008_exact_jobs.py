"""Whether a job still has the bits of an undisturbed run."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("exact", sa.Boolean(), nullable=False, server_default=sa.true()))
    op.execute("UPDATE jobs SET exact = false WHERE id IN (SELECT job_id FROM events WHERE kind = 'platform_changed')")
