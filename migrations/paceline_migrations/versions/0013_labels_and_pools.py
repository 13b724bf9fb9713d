"""What workers offer and jobs need, beyond devices, and the pools that start workers."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("needs", sa.JSON()))
    op.add_column("jobs", sa.Column("disk_bytes", sa.BigInteger(), nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("unfit", sa.JSON(), nullable=False, server_default="{}"))
    for column in (
        sa.Column("labels", sa.JSON(), nullable=False, server_default="{}"),
        sa.Column("cpus", sa.BigInteger(), nullable=False, server_default="0"),
        sa.Column("memory", sa.BigInteger(), nullable=False, server_default="0"),
        sa.Column("gpu_memory", sa.JSON(), nullable=False, server_default="[]"),
        sa.Column("disk_bytes", sa.BigInteger()),
        sa.Column("runs_own_code", sa.Boolean(), nullable=False, server_default=sa.true()),
        sa.Column("pool", sa.Text()),
        sa.Column("pilot", sa.Text()),
    ):
        op.add_column("workers", column)
    op.add_column("rounds", sa.Column("awaited", sa.JSON(), nullable=False, server_default="[]"))
    op.create_table(
        "pools",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("token", sa.Text(), nullable=False),
        sa.Column("info", sa.JSON(), nullable=False),
        sa.Column("replaced", sa.JSON(), nullable=False),
        sa.Column("sample", sa.JSON()),
        sa.Column("pilots", sa.JSON(), nullable=False),
        sa.Column("wanted", sa.BigInteger(), nullable=False),
        sa.Column("surplus_since", sa.Double()),
        sa.Column("fault", sa.Text()),
        sa.Column("failing_since", sa.Double()),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_pools"),
    )
