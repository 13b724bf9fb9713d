"""What scripts need: secrets, code folders, pinned packages, checkpoints in parts, and metrics that are added to."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "secrets",
        sa.Column("owner", sa.Text(), sa.ForeignKey("users.name", name=op.f("fk_secrets_owner")), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("ciphertext", sa.Text(), nullable=False),
        sa.Column("updated_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("owner", "name", name=op.f("pk_secrets")),
    )
    op.create_table(
        "code_files",
        sa.Column("owner", sa.Text(), sa.ForeignKey("users.name", name=op.f("fk_code_files_owner")), nullable=False),
        sa.Column("sha256", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("uses", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("owner", "sha256", name=op.f("pk_code_files")),
    )
    op.create_table(
        "checkpoint_parts",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("serial", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("node", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("fields", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=op.f("fk_checkpoint_parts_job_id"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("job_id", "serial", "node", name=op.f("pk_checkpoint_parts")),
    )
    op.add_column("datasets", sa.Column("by_hash", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("jobs", sa.Column("pins", sa.JSON(none_as_null=True)))
    op.add_column("metrics", sa.Column("change", sa.BigInteger(), nullable=False, server_default="0"))
    op.execute("UPDATE metrics SET change = number")
    op.drop_index(op.f("ix_metrics_job_id_attempt_number"), "metrics")
    op.create_index(op.f("ix_metrics_job_id_attempt_change"), "metrics", ["job_id", "attempt", "change"])
