"""The table of objects that are to be removed."""

from concurrent.futures import ThreadPoolExecutor

from sqlalchemy import delete, select

from paceline.store import garbage
from paceline.store.database import Database
from paceline.store.models import Garbage
from paceline_migrations import upgrade


def test_a_prefix_may_be_discarded_while_others_discard_and_sweep_it(database_url):
    upgrade(database := Database(database_url))

    def discard_and_sweep(_):
        with database.write() as session:
            garbage.discard(session, "jobs/one")
        with database.write() as session:
            session.execute(delete(Garbage))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(discard_and_sweep, range(100)))
    with database.write() as session:
        for _ in range(2):
            garbage.discard(session, "jobs/one")
        assert session.scalars(select(Garbage.sweeps).where(Garbage.prefix == "jobs/one")).all() == [0]
    database.engine.dispose()
