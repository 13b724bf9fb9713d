"""Named models with their versions and aliases, what they keep, and each checkpoint's lineage."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0019"
down_revision = "0018"


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _part_of(table: str, column: str, whole: str) -> list[Any]:
    key = sa.ForeignKeyConstraint([column], [f"{whole}.number"], name=op.f(f"fk_{table}_{column}"), ondelete="CASCADE")
    return [*_required(sa.BigInteger(), column), key]


def _create_numbered(table: str, *items: Any) -> None:
    number = _required(sa.BigInteger().with_variant(sa.Integer(), "sqlite"), "number")
    key = sa.PrimaryKeyConstraint("number", name=op.f(f"pk_{table}"))
    op.create_table(table, *number, *items, key, sqlite_autoincrement=True)


def upgrade() -> None:
    op.add_column("checkpoints", sa.Column("lineage", sa.JSON()))
    _create_numbered(
        "named_models",
        *_required(sa.Text(), "name", "folded_name", "owner"),
        sa.Column("project", sa.Text()),
        *_required(sa.JSON(), "aliases"),
        *_required(sa.BigInteger(), "last_version"),
        *_required(sa.Double(), "created_at", "updated_at"),
        sa.ForeignKeyConstraint(["owner"], ["users.name"], name=op.f("fk_named_models_owner")),
        sa.UniqueConstraint("folded_name", name=op.f("uq_named_models_folded_name")),
    )
    _create_numbered(
        "model_versions",
        *_part_of("model_versions", "model", "named_models"),
        *_required(sa.BigInteger(), "version", "step", "size"),
        *_required(sa.Text(), "user", "job_id", "checkpoint_id"),
        sa.Column("note", sa.Text()),
        *_required(sa.JSON(), "spec", "metrics"),
        *_required(sa.Double(), "created_at"),
        sa.UniqueConstraint("model", "version", name=op.f("uq_model_versions_model_version")),
    )
    _create_numbered(
        "alias_moves",
        *_part_of("alias_moves", "model", "named_models"),
        *_required(sa.Text(), "alias", "user"),
        sa.Column("version", sa.BigInteger()),
        sa.Column("previous", sa.BigInteger()),
        *_required(sa.Double(), "time"),
    )
    op.create_table(
        "holds",
        *_part_of("holds", "version", "model_versions"),
        *_required(sa.Text(), "subject"),
        sa.PrimaryKeyConstraint("version", "subject", name=op.f("pk_holds")),
    )
    op.create_index(op.f("ix_model_versions_job_id"), "model_versions", ["job_id"])
    op.create_index(op.f("ix_alias_moves_model_number"), "alias_moves", ["model", "number"])
    op.create_index(op.f("ix_holds_subject"), "holds", ["subject"])
