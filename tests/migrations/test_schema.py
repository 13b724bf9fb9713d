import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from paceline.errors import PacelineError
from paceline_control.store.database import Database
from paceline_control.store.models import Base
from paceline_migrations import configure, upgrade


@pytest.fixture
def database(database_url):
    database = Database(database_url)
    yield database
    database.engine.dispose()


def test_the_migrations_give_the_schema_of_the_models(database):
    with pytest.raises(PacelineError, match="paceline migrate"):
        database.check_schema()
    with database.write() as session:
        command.upgrade(configure(session.connection()), "0001")
    with pytest.raises(PacelineError, match=r"schema is 0001.*paceline migrate"):
        database.check_schema()
    for _ in range(2):
        upgrade(database)
    database.check_schema()
    with database.read() as session:
        assert compare_metadata(MigrationContext.configure(session.connection()), Base.metadata) == []


def test_a_database_from_a_later_release_is_refused(database):
    upgrade(database)
    with database.write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(PacelineError, match="later release"):
        upgrade(database)
