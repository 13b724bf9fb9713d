"""Databases as an earlier release left them."""

from alembic import command
from sqlalchemy import JSON, MetaData

from paceline_control.store.database import Database
from paceline_migrations import configure, upgrade


def upgraded(url, revision, rows):
    """A database that had these `(table, row)` at that revision. Columns that a row leaves out are blank."""
    database = Database(url)
    with database.write() as session:
        command.upgrade(configure(session.connection()), revision)
        (old := MetaData()).reflect(session.connection())
        for table, row in rows:
            needed = [each for each in old.tables[table].c if not (each.nullable or each.primary_key)]
            blank = {each.name: {} if isinstance(each.type, JSON) else each.type.python_type() for each in needed}
            session.execute(old.tables[table].insert().values(blank | row))
    upgrade(database)
    return database
