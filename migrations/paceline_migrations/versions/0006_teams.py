"""Projects, tags, notifications, lasting drains, lost workers, backups, and the spec as it was given."""

import unicodedata

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def _texts(*names: str) -> list[sa.Column[str]]:
    return [sa.Column(name, sa.Text(), nullable=False) for name in names]


def _times(*names: str) -> list[sa.Column[float]]:
    return [sa.Column(name, sa.Double(), nullable=False) for name in names]


def _key(table: str, *columns: str) -> sa.PrimaryKeyConstraint:
    return sa.PrimaryKeyConstraint(*columns, name=op.f(f"pk_{table}"))


def _refers(table: str, column: str, to: str, ondelete: str | None = None) -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint([column], [to], name=op.f(f"fk_{table}_{column}"), ondelete=ondelete)


def upgrade() -> None:
    owner = _refers("projects", "owner", "users.name")
    op.create_table("projects", *_texts("name", "owner"), *_times("created_at"), owner, _key("projects", "name"))
    both = _refers("members", "user", "users.name"), _refers("members", "project", "projects.name")
    op.create_table("members", *_texts("user", "project"), *both, _key("members", "user", "project"))
    job = _refers("tags", "job_id", "jobs.id", "CASCADE")
    op.create_table("tags", *_texts("job_id", "tag"), job, _key("tags", "job_id", "tag"))
    op.create_table("drains", *_texts("identity"), _key("drains", "identity"))
    op.create_table("backups", *_texts("name"), *_times("expires_at"), _key("backups", "name"))
    error = sa.Column("error", sa.Text())
    op.create_table("channels", *_texts("name", "ciphertext"), error, *_times("updated_at"), _key("channels", "name"))
    op.create_table(
        "notifications",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        *_texts("channel", "subject", "title", "body"),
        sa.Column("state", sa.String(16), nullable=False),
        *_times("created_at", "due_at"),
        _key("notifications", "number"),
        sqlite_autoincrement=True,
    )
    for table in ("jobs", "sweeps"):
        op.add_column(table, sa.Column("tags", sa.JSON(), nullable=False, server_default="[]"))
        op.add_column(table, sa.Column("notify", sa.JSON()))
    for table in ("jobs", "sweeps", "datasets"):
        op.add_column(table, sa.Column("project", sa.Text()))
        op.create_index(op.f(f"ix_{table}_project_number"), table, ["project", "number"])
    op.add_column("warm_starts", sa.Column("base", sa.Text()))
    op.add_column("jobs", sa.Column("given", sa.JSON()))
    op.add_column("jobs", sa.Column("folded_name", sa.Text(), nullable=False, server_default=""))
    op.add_column("workers", sa.Column("identity", sa.Text(), nullable=False, server_default=""))
    op.add_column("workers", sa.Column("lost_allocations", sa.JSON(), nullable=False, server_default="[]"))
    for table, column in (
        ("members", "project"),
        ("tags", "tag"),
        ("notifications", "channel"),
        ("notifications", "due_at"),
    ):
        op.create_index(op.f(f"ix_{table}_{column}"), table, [column])

    connection = op.get_bind()
    for name in connection.scalars(sa.text("SELECT DISTINCT name FROM jobs")).all():
        values = {"name": name, "folded": unicodedata.normalize("NFKC", name).casefold()}
        connection.execute(sa.text("UPDATE jobs SET folded_name = :folded WHERE name = :name"), values)
