"""Metrics by step, checkpoints without epochs, best metrics, faulty devices, and transfers in progress."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    _key_metrics_by_step()
    _free_checkpoints_of_epochs()
    # Added in place. SQLite would rebuild `jobs` for anything more, and delete each job's history with the old table.
    op.add_column("jobs", sa.Column("best_metrics", sa.JSON(), nullable=False, server_default="{}"))
    op.execute(
        """UPDATE jobs SET best_metrics = (
            SELECT metrics FROM checkpoints WHERE job_id = jobs.id
            ORDER BY improved DESC, step DESC, number DESC LIMIT 1
        ) WHERE id IN (SELECT job_id FROM checkpoints)"""
    )
    op.add_column("workers", sa.Column("faulty_devices", sa.JSON(), nullable=False, server_default="{}"))
    op.add_column("garbage", sa.Column("retry_at", sa.Double()))
    _track_transfers()


def _track_transfers() -> None:
    op.create_table(
        "transfers",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.Column("job_id", sa.Text()),
        sa.Column("prefix", sa.Text()),
        sa.Column("checkpoint", sa.JSON(none_as_null=True)),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_transfers")),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=op.f("fk_transfers_job_id"), ondelete="CASCADE"),
    )
    for column in ("owner", "job_id"):
        op.create_index(op.f(f"ix_transfers_{column}"), "transfers", [column])


def _key_metrics_by_step() -> None:
    op.create_table(
        "metrics",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("step", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("epoch", sa.BigInteger(), nullable=True),
        sa.Column("number", sa.BigInteger(), nullable=False),
        sa.Column("attempt", sa.BigInteger(), nullable=False),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.Column("values", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=op.f("fk_metrics_job_id"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("job_id", "step", name=op.f("pk_metrics")),
    )
    op.execute(
        """INSERT INTO metrics (job_id, step, epoch, number, attempt, seconds, "values")
        SELECT job_id, step, epoch, epoch, attempt, seconds, "values" FROM epochs"""
    )
    op.drop_table("epochs")
    for columns in (["job_id", "number"], ["job_id", "attempt", "number"]):
        op.create_index(op.f(f"ix_metrics_{'_'.join(columns)}"), "metrics", columns)


def _free_checkpoints_of_epochs() -> None:
    op.add_column("checkpoints", sa.Column("details", sa.JSON(), nullable=False, server_default="{}"))
    as_json = "json_object" if op.get_bind().dialect.name == "sqlite" else "json_build_object"
    op.execute(f"UPDATE checkpoints SET details = {as_json}('steps_per_epoch', steps_per_epoch)")
    with op.batch_alter_table("checkpoints", table_kwargs={"sqlite_autoincrement": True}) as table:
        table.drop_column("steps_per_epoch")
        table.alter_column("epoch", existing_type=sa.BigInteger(), nullable=True)
