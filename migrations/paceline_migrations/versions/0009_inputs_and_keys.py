"""A row for each input of a job or a sweep, and a key for each file of a checkpoint. No object is moved."""

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

_BASE = "trainer.network.pretrained"
_KINDS = {"code": "code", _BASE: "base"}
_MERE_TEXT = ("name", "command", "resume_command", "env")


def _table(name: str, *columns: str, json: tuple[str, ...]) -> sa.TableClause:
    return sa.table(name, *map(sa.column, columns), *(sa.column(each, sa.JSON()) for each in json))


def _rows(table: sa.TableClause, *conditions: sa.ColumnElement[bool]) -> Iterator[sa.Row[Any]]:
    """A few at a time, by the first column, as one row may list 200,000 files."""
    query = first = sa.select(table).where(*conditions).order_by(table.c[0]).limit(20)
    while rows := op.get_bind().execute(query).all():
        yield from rows
        query = first.where(table.c[0] > rows[-1][0])


def _keyed(prefix: str, files: dict[str, Any]) -> dict[str, Any]:
    return {name: {"key": f"{prefix}/{name}"} | file for name, file in files.items()}


def _texts(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict):
        for key, each in value.items():
            if path or key not in _MERE_TEXT:
                yield from _texts(each, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for each in value:
            yield from _texts(each, path)


def upgrade() -> None:
    _list_inputs(_create_inputs())
    op.drop_table("warm_starts")
    checkpoints = _table("checkpoints", "number", "prefix", json=("files",))
    for row in _rows(checkpoints):
        op.execute(checkpoints.update().filter_by(number=row.number).values(files=_keyed(row.prefix, row.files)))
    downloads = _table("transfers", "id", "prefix", json=("checkpoint",))
    for row in _rows(downloads, downloads.c.prefix.is_not(None)):
        held = row.checkpoint | {"files": _keyed(row.prefix, row.checkpoint["files"])}
        op.execute(downloads.update().filter_by(id=row.id).values(checkpoint=held))
    op.drop_index("ix_checkpoints_prefix", "checkpoints")
    op.drop_column("checkpoints", "prefix")
    op.drop_column("transfers", "prefix")
    # The rows that are left are of attempts that the upgrade has cut off, and are never completed.
    op.add_column("checkpoint_parts", sa.Column("shards", sa.BigInteger(), nullable=False, server_default="0"))


def _create_inputs() -> sa.Table:
    inputs = op.create_table(
        "inputs",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        *(
            sa.Column(name, sa.Text())
            for name in ("job_id", "sweep_id", "dataset_id", "source_job_id", "checkpoint_id")
        ),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("owner", "field")),
        sa.Column("kind", sa.String(16), nullable=False),
        sa.Column("lasting", sa.Boolean(), nullable=False),
        sa.Column("files", sa.JSON(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_inputs_job_id", ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["sweep_id"], ["sweeps.id"], name="fk_inputs_sweep_id", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("number", name="pk_inputs"),
    )
    for column in ("job_id", "sweep_id", "owner", "dataset_id", "source_job_id"):
        op.create_index(f"ix_inputs_{column}", "inputs", [column])
    return inputs


def _list_inputs(inputs: sa.Table) -> None:
    def add(**columns: Any) -> None:
        kind = _KINDS.get(columns["field"], "data")
        op.execute(inputs.insert().values({"kind": kind, "lasting": False, "files": {}, "size": 0} | columns))

    ids, commits = set(), dict[tuple[str, str], str]()
    for dataset in _rows(_table("datasets", "number", "id", "owner", "name", json=("survey",))):
        ids.add(dataset.id)
        if dataset.survey.get("form") == "model" and "@" in dataset.name:
            commits.setdefault((dataset.owner, dataset.name), dataset.id)
    for sweep in _rows(_table("sweeps", "id", "owner", json=("spec",))):
        for field, text in sorted({each for each in _texts(sweep.spec) if each[1] in ids}):
            add(sweep_id=sweep.id, owner=sweep.owner, field=field.removeprefix("sweep.parameters."), dataset_id=text)
    predicting = set()
    for job in _rows(_table("jobs", "id", "owner", "kind", json=("spec",))):
        predicting |= {job.id} if job.kind == "predict" else set()
        for field, text in _texts(job.spec):
            network = job.spec["trainer"]["network"] if field == _BASE else {}
            if (found := commits.get((job.owner, text), text) if network else text) in ids:
                lasting = bool(network.get("frozen") or network.get("lora") is not None)
                add(job_id=job.id, owner=job.owner, field=field, dataset_id=found, lasting=lasting)
    columns = ("job_id", "owner", "source_job_id", "checkpoint_id", "prefix", "size", "base")
    for pin in _rows(_table("warm_starts", *columns, json=("files",))):
        shared = {"job_id": pin.job_id, "owner": pin.owner, "source_job_id": pin.source_job_id}
        field = "predict" if pin.job_id in predicting else "warm_start"
        files = _keyed(pin.prefix, pin.files)
        add(**shared, field=field, kind="checkpoint", checkpoint_id=pin.checkpoint_id, files=files, size=pin.size)
        if pin.base:
            add(**shared, field=_BASE, dataset_id=pin.base)
