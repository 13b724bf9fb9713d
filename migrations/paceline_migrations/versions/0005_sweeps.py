"""Sweeps, their trials, and what a job knows of the sweep that made it."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "sweeps",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("owner", sa.Text(), sa.ForeignKey("users.name", name=op.f("fk_sweeps_owner")), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("spec", sa.JSON(), nullable=False),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("stop", sa.String(16)),
        sa.Column("reason", sa.Text()),
        sa.Column("error", sa.JSON()),
        *(sa.Column(name, sa.BigInteger(), nullable=False) for name in ("trial_count", "rung", "revision")),
        *(sa.Column(name, sa.BigInteger()) for name in ("awaited", "best_trial")),
        *(sa.Column(name, sa.Text()) for name in ("best_job", "idempotency_key", "request_sha256")),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("finished_at", sa.Double()),
        sa.PrimaryKeyConstraint("number", name=op.f("pk_sweeps")),
        sa.UniqueConstraint("id", name=op.f("uq_sweeps_id")),
        sa.UniqueConstraint("idempotency_key", "owner", name=op.f("uq_sweeps_idempotency_key_owner")),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "trials",
        sa.Column("sweep_id", sa.Text(), nullable=False),
        sa.Column("number", sa.BigInteger(), autoincrement=False, nullable=False),
        *(sa.Column(name, sa.JSON(), nullable=False) for name in ("parameters", "jobs", "owed", "values")),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("spread", sa.Double()),
        sa.Column("error", sa.JSON()),
        sa.Column("untidy", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["sweep_id"], ["sweeps.id"], name=op.f("fk_trials_sweep_id"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("sweep_id", "number", name=op.f("pk_trials")),
    )
    op.add_column("jobs", sa.Column("sweep", sa.Text()))
    op.add_column("jobs", sa.Column("folded", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("jobs", sa.Column("pause_at", sa.JSON()))
    indexes = [("sweeps", "state"), ("sweeps", "owner", "number"), ("trials", "sweep_id", "state", "number")]
    indexes += [("trials", "sweep_id", "untidy"), ("jobs", "sweep", "state"), ("jobs", "sweep", "number")]
    for table, *columns in indexes:
        op.create_index(op.f(f"ix_{table}_{'_'.join(columns)}"), table, columns)
