"""The table of objects that are to be removed."""

from concurrent.futures import ThreadPoolExecutor

from sqlalchemy import delete, func, select, update

from paceline_control.storage import Storage, StorageError
from paceline_control.store.contents import garbage
from paceline_control.store.database import Database
from paceline_control.store.models import Garbage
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


class Refusing(Storage):
    """Root may delete anything, so permissions cannot stand in for a store that refuses."""

    refusing = True

    def delete(self, prefix):
        if self.refusing and "stuck" in prefix:
            raise StorageError("no")
        super().delete(prefix)


def test_prefixes_that_cannot_be_deleted_hold_up_no_others_and_go_when_they_can(database_url, tmp_path):
    upgrade(database := Database(database_url))
    storage = Refusing((tmp_path / "objects").as_uri())

    def discard(*prefixes):
        with database.write() as session:
            for prefix in prefixes:
                (tmp_path / "objects" / prefix).mkdir(parents=True)
                garbage.discard(session, prefix)

    def left():
        return {path.name for path in tmp_path.glob("objects/jobs/*")}

    stuck = {f"stuck-{number}" for number in range(120)}
    discard(*(f"jobs/{name}" for name in stuck))
    discard("jobs/early")
    for _ in range(2):
        garbage.collect(database, storage)
    assert left() == stuck
    with database.write() as session:
        session.execute(update(Garbage).values(retry_at=0))
    discard("jobs/late")
    garbage.collect(database, storage)
    assert left() == stuck

    storage.refusing = False
    with database.write() as session:
        assert session.scalar(select(func.count()).where(Garbage.due_at <= database.clock)) == 120, "for the alert"
        session.execute(update(Garbage).values(retry_at=0))
    while garbage.collect(database, storage):
        pass
    assert not left()
    database.engine.dispose()
