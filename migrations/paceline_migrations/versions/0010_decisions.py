"""What was decided for a job. A spec says `auto` where `trainer.left_open` listed a field."""

import math
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"

_STAND_INS = {"epochs": 10, "batch_size": 128, "early_stopping": None, "ema_decay": None, "best": None}
_ADAM_FAMILY = ("Adam", "AdamW", "Adamax", "NAdam", "RAdam")


def upgrade() -> None:
    op.add_column("jobs", sa.Column("decided", sa.JSON(), nullable=False, server_default="{}"))
    op.execute("UPDATE jobs SET request_sha256 = NULL")  # it was of the spec with that release's defaults
    for table, column in (("jobs", "spec"), ("jobs", "given"), ("sweeps", "spec")):
        _change(table, column, f"CAST({column} AS TEXT) LIKE '%left_open%'", _with_auto)
    _change("jobs", "spec", "kind = 'supervised'", _with_decay)
    _change("jobs", "spec", "sweep IN (SELECT id FROM sweeps WHERE rules = 2)", _with_rules)


def _change(name: str, column: str, condition: str, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    table = sa.table(name, sa.column("id"), sa.column(column, sa.JSON()))
    for key, spec in op.get_bind().execute(sa.select(table).where(sa.text(condition))).all():
        if (changed := change(spec)) != spec:
            op.get_bind().execute(table.update().where(table.c.id == key).values({column: changed}))


def _with_auto(spec: dict[str, Any]) -> dict[str, Any]:
    """A listed field that a resume had changed was no longer open."""
    if not isinstance(trainer := spec.get("trainer"), dict) or "left_open" not in trainer:
        return spec
    listed, network = trainer["left_open"] or [], trainer.get("network")
    is_pretrained = isinstance(network, dict) and "pretrained" in network
    opened = {name for name, value in _STAND_INS.items() if name in listed and spec.get(name, value) == value}
    if "epochs" not in opened:
        opened -= {"early_stopping", "ema_decay"}
    share = math.ceil(int(spec.get("batch_size", 128)) / int((spec.get("resources") or {}).get("devices", 1)))
    if "chunk_size" in listed and spec.get("chunk_size") == share and (is_pretrained or "batch_size" in opened):
        opened.add("chunk_size")
    changed: dict[str, Any] = spec | dict.fromkeys(opened, "auto")
    changed["trainer"] = {key: value for key, value in trainer.items() if key != "left_open"}
    optimizer = spec.get("optimizer")
    is_usual = isinstance(optimizer, dict) and optimizer.get("lr") == 0.002 and optimizer.get("name") in _ADAM_FAMILY
    if "lr" in listed and is_usual:
        changed["optimizer"] = spec["optimizer"] | {"lr": "auto", "survey": False}
    return changed


def _with_decay(spec: dict[str, Any]) -> dict[str, Any]:
    """A job on a table that gave its own rate had torch's weight decay, and keeps it."""
    optimizer, may_be_tabular = spec["optimizer"], spec["trainer"]["network"]["name"] in ("auto", "tabular")
    if not may_be_tabular or optimizer["name"] != "AdamW" or "survey" in optimizer:
        return spec
    return spec | {"optimizer": optimizer | {"args": {"weight_decay": 0.01} | optimizer["args"]}}


def _with_rules(spec: dict[str, Any]) -> dict[str, Any]:
    """A trial with no checkpoint yet must split its data as the others of its sweep did."""
    if "trainer" not in spec or spec["trainer"]["kind"] in ("off_policy", "routing"):
        return spec
    return spec | {"data": spec["data"] | {"rules": 2}}
