"""Whether a job is exact, each device's platform, the rules that a sweep began with, and fingerprints."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("exact", sa.Boolean(), nullable=False, server_default=sa.true()))
    op.execute("UPDATE jobs SET exact = false WHERE id IN (SELECT job_id FROM events WHERE kind = 'platform_changed')")
    op.add_column("workers", sa.Column("device_platforms", sa.JSON(), nullable=False, server_default="[]"))
    op.create_table(
        "fingerprints",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("value", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_fingerprints"),
    )
    op.create_index("ix_code_files_sha256", "code_files", ["sha256"])
    op.add_column("sweeps", sa.Column("rules", sa.BigInteger()))
    op.execute("UPDATE sweeps SET rules = 2")
