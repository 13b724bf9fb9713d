"""The hashes of the data that each token's workers have been given."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    op.create_table(
        "handouts",
        sa.Column("token", sa.Text(), nullable=False),
        sa.Column("sha256", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["token"], ["worker_tokens.name"], name=op.f("fk_handouts_token"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("token", "sha256", name=op.f("pk_handouts")),
    )
