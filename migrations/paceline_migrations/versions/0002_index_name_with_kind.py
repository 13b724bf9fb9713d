"""Indexes for lists of jobs by name and kind together."""

from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    filters = [["name", "kind"], ["name", "kind", "state"]]
    for columns in [*filters, *(["owner", *each] for each in filters)]:
        op.create_index(op.f(f"ix_jobs_{'_'.join(columns)}_number"), "jobs", [*columns, "number"], unique=False)
