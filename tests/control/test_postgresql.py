"""PostgreSQL as operators have it: with parameters in its URL, and behind PgBouncer."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace

import psycopg
import pytest
from sqlalchemy import make_url, text

from paceline.errors import PacelineError
from paceline.plane.interface import WorkerInfo
from paceline_control.store.database import Database, DatabaseDownError, one_at_a_time
from paceline_control.store.workers import Workers
from paceline_migrations import upgrade
from tests.harness.compose import program
from tests.harness.processes import Process, clean_environment, free_port, until

OFFER = WorkerInfo("worker-1", "one", "cpu", 2, "any", 1, 15)
SHOW_IDLE_TIMEOUT = text("SHOW idle_in_transaction_session_timeout")


def listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def connect(url):
            stack.callback((database := Database(url)).engine.dispose)
            return database

        yield connect


@pytest.fixture(params=["direct", "session", "transaction"])
def url(request, compose):
    """That of an empty database, reached directly or through PgBouncer in one of its modes."""
    direct = compose.new_database()
    if request.param == "direct":
        yield direct
        return
    server, port = make_url(direct), free_port()
    (users := compose.folder / "pgbouncer-users").write_text(f'"{server.username}" "{server.password}"')
    settings = {"listen_addr": "127.0.0.1", "listen_port": port, "unix_socket_dir": "", "pool_mode": request.param}
    settings |= {"auth_type": "scram-sha-256", "auth_file": users, "server_round_robin": 1}
    settings |= {"user": "nobody"} if os.getuid() == 0 else {}  # it refuses to run as root
    lines = ["[databases]", f"* = host={server.host} port={server.port}", "[pgbouncer]"]
    (config := compose.folder / "pgbouncer.ini").write_text(
        "\n".join(lines + [f"{name} = {value}" for name, value in settings.items()])
    )
    pooler = Process([program("pgbouncer"), config], clean_environment(), compose.folder / "pgbouncer.log").start()
    try:
        pooler.await_(lambda: listens(port))
        yield server.set(port=port).render_as_string(hide_password=False)
    finally:
        pooler.kill()


def test_replicas_migrate_at_once_and_then_repeat_their_statements_on_whichever_session_they_get(url, connect):
    def serve(database):
        upgrade(database)
        offer = replace(OFFER, id=str(id(database)), name=str(id(database)))
        (workers := Workers(database)).register(offer)
        for _ in range(20):  # psycopg prepares a statement the sixth time that it runs
            database.check_schema()
            with database.write() as session:
                one_at_a_time(session, "turns")
                turn = session.scalar(text("SELECT turn FROM users"))
                session.execute(text("UPDATE users SET turn = :turn"), {"turn": turn + 1})
            assert workers.renew(offer, draining=False) == {}

    replicas = [connect(url) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, replicas))
    with replicas[0].read() as session:
        assert session.scalar(text("SELECT turn FROM users")) == 3 * 20


def test_a_failed_transaction_leaves_nothing_and_its_time_limit_reaches_no_other_client(url, connect):
    upgrade(database := connect(url))
    with suppress(ZeroDivisionError), database.write() as session:
        assert session.scalar(SHOW_IDLE_TIMEOUT) == "5s"
        session.execute(text("UPDATE users SET turn = 7"))
        raise ZeroDivisionError
    with database.read() as session:
        assert (session.scalar(text("SELECT turn FROM users")), session.scalar(SHOW_IDLE_TIMEOUT)) == (0, "5s")
    with psycopg.connect(url) as other:
        assert other.execute(SHOW_IDLE_TIMEOUT.text).fetchone() == ("0",)


@pytest.mark.parametrize("url", ["transaction"], indirect=True)
def test_a_client_that_freezes_in_a_transaction_loses_its_lock_and_then_recovers(url, connect):
    frozen, other = connect(url), connect(url)

    def lock_is_free():
        with other.write() as session:
            return session.scalar(text("SELECT pg_try_advisory_xact_lock(1)"))

    def freeze():
        with frozen.write() as session:
            session.execute(text("SELECT pg_advisory_xact_lock(1)"))
            assert not lock_is_free()
            until(lock_is_free, 30, pause=0.2)

    with pytest.raises(DatabaseDownError):
        freeze()
    with frozen.write() as session:
        assert session.scalar(text("SELECT pg_try_advisory_xact_lock(1)"))


@pytest.mark.parametrize("url", ["direct", "transaction"], indirect=True)
def test_a_heartbeat_takes_three_round_trips(url, connect, tmp_path):
    """One checks the connection, one renews the lease and one reads the orders. libpq's own trace counts them."""
    upgrade(database := connect(url))
    (workers := Workers(database)).register(OFFER)
    for _ in range(10):
        workers.renew(OFFER, draining=False)
    with database.engine.connect() as connection:
        wire = connection.connection.driver_connection.pgconn
    with (tmp_path / "trace").open("w") as trace:
        wire.trace(trace.fileno())
        workers.renew(OFFER, draining=False)
        wire.untrace()
    assert (tmp_path / "trace").read_text().count("ReadyForQuery") == 3


def test_the_parameters_of_the_url_are_kept_and_take_precedence(compose, connect):
    with psycopg.connect(url := compose.new_database(), autocommit=True) as outside:
        outside.execute("CREATE SCHEMA training")
        options = "-c%20search_path%3Dtraining%20-c%20idle_in_transaction_session_timeout%3D9000"
        upgrade(database := connect(f"{url}?options={options}&application_name=ours&connect_timeout=11"))
        assert outside.execute("SELECT schemaname FROM pg_tables WHERE tablename = 'jobs'").fetchall() == [
            ("training",)
        ]
    database.check_schema()
    with database.write() as session:
        assert (session.scalar(text("SHOW application_name")), session.scalar(SHOW_IDLE_TIMEOUT)) == ("ours", "9s")
        parameters = session.connection().connection.driver_connection.info.get_parameters()
    assert (parameters["connect_timeout"], parameters["tcp_user_timeout"]) == ("11", "4000")


def test_a_misspelt_parameter_is_named_and_the_password_is_not():
    with pytest.raises(PacelineError, match='no parameter "ssl_mode"; did you mean "sslmode"') as raised:
        Database("postgresql://paceline:hunter2@127.0.0.1:1/paceline?ssl_mode=require")
    assert "hunter2" not in str(raised.value)
