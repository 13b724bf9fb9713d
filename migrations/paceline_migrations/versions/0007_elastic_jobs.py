"""Jobs that grow and shrink."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("min_devices", sa.BigInteger()))
    op.add_column("jobs", sa.Column("may_grow_since", sa.Double()))
    op.add_column("jobs", sa.Column("bounces", sa.BigInteger(), nullable=False, server_default="0"))
