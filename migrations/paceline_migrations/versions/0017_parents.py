"""Jobs and sweeps that wait for their parents, and read their outputs."""

import sqlalchemy as sa
from alembic import op

revision = "0017"
down_revision = "0016"


def upgrade() -> None:
    for table, column in (("jobs", "waits"), ("sweeps", "waits"), ("inputs", "awaited")):
        op.add_column(table, sa.Column(column, sa.Boolean(), nullable=False, server_default=sa.false()))
    for column in ("source_sweep_id", "through_job_id", "path"):
        op.add_column("inputs", sa.Column(column, sa.Text(), nullable=True))
    op.add_column("inputs", sa.Column("inspection", sa.JSON(none_as_null=True), nullable=True))
    op.create_index("ix_jobs_state_waits", "jobs", ["state", "waits"])
    op.create_index("ix_inputs_awaited", "inputs", ["awaited"])
    op.create_index("ix_inputs_source_sweep_id", "inputs", ["source_sweep_id"])
    op.execute("UPDATE inputs SET through_job_id = source_job_id WHERE kind = 'base'")
