"""Alembic migrations of Paceline's database."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import Connection, func, select

from paceline.errors import PacelineError
from paceline_control.store.database import Database

_ADVISORY_LOCK = 0x9ACE


def configure(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config


def upgrade(database: Database) -> None:
    """Bring the schema up to date, in one transaction. Several processes may try at once."""
    with database.write() as session:
        connection = session.connection()
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
            connection.execute(select(func.pg_advisory_xact_lock(_ADVISORY_LOCK)))
        try:
            command.upgrade(configure(connection), "head")
        except CommandError as error:
            raise PacelineError(f"the database was written by a later release of Paceline: {error}") from None
