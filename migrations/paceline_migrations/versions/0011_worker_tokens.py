"""Tokens with which workers join."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.create_table(
        "worker_tokens",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("sha256", sa.Text(), nullable=False),
        sa.Column("projects", sa.JSON()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_worker_tokens")),
        sa.UniqueConstraint("sha256", name=op.f("uq_worker_tokens_sha256")),
    )
    op.add_column("workers", sa.Column("token", sa.Text()))
    op.add_column("rounds", sa.Column("served_at", sa.Double(), nullable=False, server_default="0"))
