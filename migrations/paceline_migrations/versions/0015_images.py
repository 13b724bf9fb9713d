"""The digest of a job's image, and whether a worker can run one."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("image_digest", sa.Text(), nullable=True))
    op.add_column("workers", sa.Column("runs_images", sa.Boolean(), nullable=False, server_default=sa.false()))
