"""Connections and transactions, alike on SQLite and PostgreSQL."""

import sqlite3
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from sqlalchemy import (
    URL,
    ColumnElement,
    Connection,
    Double,
    Engine,
    create_engine,
    event,
    exc,
    func,
    literal_column,
    make_url,
    select,
    text,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

from paceline.errors import OutageError, PacelineError, unknown
from paceline.machine import free_disk, reserved_disk
from paceline_control.store.models import Base, Round

SCHEMA_REVISION = "0022"

_CLOCKS = {
    "sqlite": literal_column("((julianday('now') - 2440587.5) * 86400.0)", Double[float]()),
    "postgresql": literal_column("CAST(EXTRACT(epoch FROM clock_timestamp()) AS double precision)", Double[float]()),
}
_TIMES = {name: select(clock) for name, clock in _CLOCKS.items()}
MAX_CONNECTIONS = 16
"""Of one process to PostgreSQL."""
# A client that is cut off finds out in seconds. The URL's own parameters take precedence.
_TIMEOUTS = {"connect_timeout": "3", "keepalives_idle": "2", "keepalives_interval": "1", "tcp_user_timeout": "4000"}
_IDLE_TIMEOUT = "idle_in_transaction_session_timeout"
_IDLE_TOO_LONG = "25P03"
YIELD_SECONDS = 1.0
"""How long a bulk write lets others go first."""
SPARE_BYTES = 8 << 20
"""Above the 4 MB at which SQLite starts its log over."""


class DatabaseDownError(OutageError):
    """The database did not answer. The transaction may or may not have been committed."""


def now(session: Session) -> float:
    """The database's time, read once in a transaction."""
    if "now" not in session.info:
        session.info["now"] = session.scalar(_TIMES[session.get_bind().dialect.name])
    return float(session.info["now"])


def one_at_a_time(session: Session, key: str) -> None:
    """Wait for the other transactions that have named this key. On SQLite, all writers already do."""
    if session.get_bind().dialect.name == "postgresql":
        session.execute(select(func.pg_advisory_xact_lock(func.hashtext(key))))


def upsert(session: Session, table: type[Base], row: Mapping[str, object], changes: Mapping[str, object]) -> None:
    """In one statement, add `row` or, if its key is taken, make `changes` to the row that has it."""
    dialect = postgresql if session.get_bind().dialect.name == "postgresql" else sqlite
    statement = dialect.insert(table).values(**row)
    session.execute(statement.on_conflict_do_update(index_elements=list(table.__table__.primary_key), set_=changes))


class _Turns:
    """Lets one of a process's threads write at a time. SQLite's own writers poll, and one may never get its turn."""

    def __init__(self) -> None:
        self._lock, self._changed, self._waiting = threading.Lock(), threading.Condition(), 0

    @contextmanager
    def __call__(self, bulk: bool) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not (bulk and self._waiting), YIELD_SECONDS)
            self._waiting += not bulk
        with self._lock:
            with self._changed:
                self._waiting -= not bulk
                self._changed.notify_all()
            yield


class Database:
    def __init__(self, url: str, idle_connections: int = 8) -> None:
        try:
            parsed = make_url(url)
        except (exc.ArgumentError, ValueError):
            parsed = URL.create("unknown")
        self._turn: Callable[[bool], AbstractContextManager[object]] = nullcontext
        self._folder: Path | None = None
        self._has_spare = False
        if parsed.get_backend_name() == "sqlite" and parsed.database:
            self._folder = Path(parsed.database).absolute().parent
            self.engine = _sqlite(parsed, Path(parsed.database))
            self._turn = _Turns()
        elif parsed.get_backend_name() in ("postgres", "postgresql"):
            self.engine = _postgresql(parsed, idle_connections)
        else:
            raise PacelineError("PACELINE_DATABASE_URL must be sqlite:///file or postgresql://user@host/name")
        self._writer = self.engine.execution_options(writing=True)
        self._autocommitting = self._writer.execution_options(one_by_one=True)
        self.clock: ColumnElement[float] = _CLOCKS[self.engine.dialect.name]
        """The database's time, for use within a statement."""

    @contextmanager
    def read(self) -> Iterator[Session]:
        with noticing_outages(), Session(self.engine, expire_on_commit=False) as session:
            yield session

    @contextmanager
    def write(self, bulk: bool = False) -> Iterator[Session]:
        """Heartbeats, stops and submits go before a `bulk` write, where they would have to wait for it."""
        if bulk and self._folder and free_disk(self._folder) < -reserved_disk(self._folder) / 2:
            raise DatabaseDownError("the database's disk is full, so reports wait")
        with (
            self._turn(bulk),
            noticing_outages(),
            Session(self._writer, expire_on_commit=False) as session,
            session.begin(),
        ):
            yield session

    @contextmanager
    def one_by_one(self) -> Iterator[Connection]:
        """For statements that need neither the ORM nor to commit together, which spares two round trips."""
        with self._turn(False), noticing_outages(), self._autocommitting.begin() as connection:
            yield connection

    def is_full(self) -> bool:
        return bool(self._folder and free_disk(self._folder) < 0)

    def keep_spare_pages(self) -> None:
        """Have room within SQLite's file and its log, where no other program can take it, for a disk that fills."""
        if not self._folder or free_disk(self._folder) < 2 * SPARE_BYTES:
            return
        with self.read() as session:
            spare = session.scalar(text("PRAGMA freelist_count")) * session.scalar(text("PRAGMA page_size"))
        if spare < SPARE_BYTES / 4 or not self._has_spare:  # the log is deleted with the last connection
            with self.write(bulk=True) as session:
                session.execute(text(f"CREATE TABLE spare AS SELECT zeroblob({SPARE_BYTES})"))
                session.execute(text("DROP TABLE spare"))
            self._has_spare = True

    def check(self) -> None:
        with self.read() as session:
            session.scalar(select(Round.id))

    def check_schema(self) -> None:
        with self.read() as session:
            migrated = self.engine.dialect.has_table(session.connection(), "alembic_version")
            found = session.scalar(text("SELECT version_num FROM alembic_version")) if migrated else None
        if found != SCHEMA_REVISION:
            raise PacelineError(
                f"the database's schema is {found or 'missing'}, and this release needs {SCHEMA_REVISION}; "
                "run `paceline migrate`"
            )


@contextmanager
def noticing_outages() -> Iterator[None]:
    try:
        yield
    except exc.TimeoutError as error:
        raise DatabaseDownError("every connection to the database is busy") from error
    except exc.DBAPIError as error:
        is_cut = error.connection_invalidated or getattr(error.orig, "sqlstate", None) == _IDLE_TOO_LONG
        if not (is_cut or isinstance(error, exc.OperationalError | exc.InterfaceError)):
            raise
        raise DatabaseDownError(f"the database is not answering: {str(error.orig).splitlines()[0]}") from error


def _sqlite(url: URL, path: Path) -> Engine:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    engine = create_engine(url, connect_args={"timeout": 10}, max_overflow=40, hide_parameters=True)

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _record: object) -> None:
        connection.isolation_level = None
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA foreign_keys = ON")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        # SQLite has no row locks, so a writer takes the whole file before it reads anything.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("writing") else "BEGIN")

    return engine


def _postgresql(url: URL, idle_connections: int) -> Engine:
    import psycopg

    known = [option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()]
    if wrong := [name for name in url.query if name not in known]:
        raise PacelineError(f"PACELINE_DATABASE_URL has {unknown('parameter', wrong[0], known)}")
    engine = create_engine(
        url.set(drivername="postgresql+psycopg", query={**_TIMEOUTS, **url.query}),
        isolation_level="AUTOCOMMIT",  # `begin` opens each transaction, in the place of the driver
        pool_pre_ping=True,
        pool_size=idle_connections,
        max_overflow=MAX_CONNECTIONS - idle_connections,
        hide_parameters=True,
    )
    # A client that freezes in mid-transaction does not keep its locks. The limit travels with each BEGIN, because
    # a pooler refuses it as a start-up option and may give each transaction another session.
    opening = "BEGIN" if _IDLE_TIMEOUT in str(url.query.get("options")) else f"BEGIN; SET LOCAL {_IDLE_TIMEOUT} = 5000"

    @event.listens_for(engine, "connect", insert=True)
    def configure(connection: psycopg.Connection, _record: object) -> None:
        # A pooler greets us with a process id of its own making. Behind one, a prepared statement may be lost.
        if connection.execute("SELECT pg_backend_pid()").fetchone() != (connection.info.backend_pid,):
            connection.prepare_threshold = None
        connection.rollback()

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        if not connection.get_execution_options().get("one_by_one"):
            connection.exec_driver_sql(opening)

    return engine
