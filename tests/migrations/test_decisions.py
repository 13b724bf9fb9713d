"""Specs that were stored with `trainer.left_open`."""

from alembic import command
from sqlalchemy import JSON, MetaData

from paceline.spec import parse_job
from paceline_control.store.database import Database
from paceline_control.store.models import Job, Sweep
from paceline_migrations import configure, upgrade

OPEN = ["epochs", "batch_size", "best", "chunk_size", "early_stopping", "ema_decay", "lr"]
SIZED = {"epochs": 10.0, "batch_size": 128, "chunk_size": 64, "early_stopping": None, "ema_decay": None, "best": None}
GIVEN = {"trainer": "supervised", "data": "builtin:wine", "resources": {"devices": 2}}


def released(left_open, **more):
    """As release 0.2.0 stored it, less the fields that play no part."""
    trainer = {"kind": "supervised", "left_open": left_open, "network": {"name": "auto", "dropout": None}}
    return GIVEN | SIZED | {"trainer": trainer, "optimizer": {"name": "AdamW", "lr": 0.002, "args": {}}} | more


OFF = {"early_stopping": None, "ema_decay": None}
CASES = {
    "all left out": (released(OPEN), GIVEN),
    "resumed with other epochs": (released(OPEN, epochs=3.0), GIVEN | OFF | {"epochs": 3}),
    "given the general defaults": (
        released(["best"]),
        GIVEN | OFF | {"epochs": 10, "batch_size": 128, "optimizer": {"lr": 0.002, "args": {"weight_decay": 0.01}}},
    ),
}


def test_a_waiting_job_leaves_to_the_data_just_what_it_did(database_url):
    database = Database(database_url)
    with database.write() as session:
        command.upgrade(configure(session.connection()), "0009")
        old = MetaData()
        old.reflect(session.connection())
        specs = [("jobs", name, spec) for name, (spec, _) in CASES.items()] + [("sweeps", "sweep", released(OPEN))]
        for table, name, spec in specs:
            needed = [each for each in old.tables[table].c if not (each.nullable or each.primary_key)]
            blank = {each.name: {} if isinstance(each.type, JSON) else each.type.python_type() for each in needed}
            row = {"id": name, "spec": spec, "owner": "admin", "state": "queued"}
            row |= {"kind": "supervised"} if table == "jobs" else {}
            session.execute(old.tables[table].insert().values(blank | row))
    upgrade(database)
    with database.read() as session:
        assert {job.id: parse_job(job.spec) for job in session.query(Job)} == {
            name: parse_job(meant) for name, (_, meant) in CASES.items()
        }
        assert parse_job(session.query(Sweep).one().spec) == parse_job(GIVEN)
    database.engine.dispose()
