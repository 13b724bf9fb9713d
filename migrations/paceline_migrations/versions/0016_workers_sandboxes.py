"""A worker's address, and why its sandbox does not work."""

import sqlalchemy as sa
from alembic import op

revision = "0016"
down_revision = "0015"


def upgrade() -> None:
    op.add_column("workers", sa.Column("address", sa.Text(), nullable=True))
    op.add_column("workers", sa.Column("sandbox_fault", sa.Text(), nullable=True))
