from contextlib import ExitStack

import pytest

from paceline.cluster import Cluster
from paceline.settings import Settings
from paceline_api.app import create_app
from paceline_api.server import listen, serving
from paceline_migrations import upgrade
from tests.harness.services import http_client


@pytest.fixture
def backend(database_url, tmp_path):
    cluster = Cluster(
        Settings(
            home=tmp_path,
            database_url=database_url,
            max_upload_bytes=100_000,
            max_queued_jobs=5,
            max_streams=60,
            data_roots=[str(tmp_path / "allowed")],
        ),
        timers=False,
    )
    upgrade(cluster.database)
    yield cluster
    cluster.database.engine.dispose()


@pytest.fixture
def http(backend):
    """A real server with no scheduler, so that jobs stay as they were posted."""
    listener, url = listen("127.0.0.1", 0)
    with listener, serving(create_app(backend, "the-token"), listener), http_client(url, "the-token") as client:
        yield client


@pytest.fixture
def user(http):
    """Makes a user, and gives a client that has its token."""
    with ExitStack() as stack:

        def make(name, **limits):
            token = http.post("/v1/users", json={"name": name, "limits": limits}).raise_for_status().json()["token"]
            return stack.enter_context(http_client(http.base_url, token))

        yield make
