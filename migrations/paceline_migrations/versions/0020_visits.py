"""How many visits each allocation has had."""

import sqlalchemy as sa
from alembic import op

revision = "0020"
down_revision = "0019"


def upgrade() -> None:
    op.add_column("shares", sa.Column("visits", sa.BigInteger(), nullable=False, server_default="0"))
