import os
import shutil
import sys
import zlib
from contextlib import contextmanager

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from paceline.starting import importing
from paceline_control.store.database import Database
from paceline_migrations import upgrade
from tests.harness.compose import Compose, NotInstalledError
from tests.harness.services import HOOKS, LEASE_SECONDS, Cluster, assert_nothing_is_left

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of whichever source is imported, so any edit would give a test other examples.
providers._get_local_constants = providers.Constants

# The tests' tensors are tiny, and threads that spin for them would starve the services that run alongside.
os.environ["OMP_NUM_THREADS"] = "1"

SHARED_SERVICES = ("shared_cluster", "shared_service", "shared_far", "shared_lab")
LAST_TO_USE = pytest.StashKey()


@contextmanager
def skipping_what_is_not_installed():
    try:
        yield
    except NotInstalledError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


def needs_a_server_or_a_browser(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else []
    named = {each for each in parameters if isinstance(each, str)}
    return bool({"compose", "browser"} & set(item.fixturenames) or {"postgresql", "s3"} & named)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """With several test processes, each shared service is started by only one of them.

    The tests that mostly wait go first, and the conformance suite last, test by test, so that no core idles at the end.
    """
    for item in items:
        if needs_a_server_or_a_browser(item) or item.get_closest_marker("thorough"):
            item.add_marker(pytest.mark.slow)
        shared = [name for name in SHARED_SERVICES if name in item.fixturenames]
        shared += ["dashboard"] if item.path.parent.name == "dashboard" else []
        if item.path.stem != "test_conformance":
            item.add_marker(pytest.mark.xdist_group(shared[0] if shared else item.path.stem))
    items.sort(key=lambda item: ("e2e" not in item.path.parts, item.path.stem == "test_conformance"))


def pytest_collection_finish(session):
    is_divided, last = hasattr(session.config, "workerinput"), {}
    for item in session.items:
        for name in {*SHARED_SERVICES, "site"} & {*item.fixturenames}:
            fixture = item._fixtureinfo.name2fixturedefs[name][-1]
            last[fixture, is_divided and item.get_closest_marker("xdist_group").args] = item
    for (fixture, _), item in last.items():
        item.stash.setdefault(LAST_TO_USE, []).append(fixture)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """A shared service ends with its last test. Idle, they would together take half a core for the rest of the run."""
    try:
        return (yield)
    finally:
        for fixture in item.stash.get(LAST_TO_USE, ()):
            fixture.finish(item._request)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with importing():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        needed = item.get_closest_marker("gpu").kwargs.get("count", 1)
        if torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} CUDA devices")
    with skipping_what_is_not_installed():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with skipping_what_is_not_installed():
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def no_service_of_the_developer(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("PACELINE_", "AWS_"))]:
            patch.delenv(name)
        patch.setenv("PACELINE_CGROUPS", "false")
        patch.setenv("PACELINE_HOME", str(tmp_path_factory.mktemp("unused-home")))
        yield


@pytest.fixture(autouse=True)
def own_random_numbers(request):
    """Or they would depend on which tests this process has run before."""
    seed = zlib.crc32(request.node.name.encode())
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


@pytest.fixture(scope="session")
def compose(request):
    assert any(item.get_closest_marker("slow") for item in request.session.items), "mark this test as slow"
    with Compose() as servers:
        yield servers


def migrated(url):
    upgrade(database := Database(url))
    database.engine.dispose()
    return url


@pytest.fixture(scope="session")
def sqlite_template(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "paceline.db"
    migrated(f"sqlite:///{path}")
    return path


@pytest.fixture(scope="session")
def postgresql_template(compose):
    return migrated(compose.new_database()).rpartition("/")[2]


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """Of a new database with today's schema. It is a copy, as migrating takes longer than most tests do."""
    template = request.getfixturevalue(f"{request.param}_template")
    if request.param == "sqlite":
        return f"sqlite:///{shutil.copy(template, tmp_path)}"
    return request.getfixturevalue("compose").new_database(template)


@pytest.fixture(scope="session")
def shared_cluster(compose, tmp_path_factory):
    settings = {"PYTHONPATH": HOOKS, "PACELINE_LEASE_SECONDS": LEASE_SECONDS, "PACELINE_ALLOW_USER_CODE": True}
    with Cluster(compose, tmp_path_factory.mktemp("cluster"), **settings) as cluster:
        cluster.settings["PACELINE_DATA_ROOTS"] = f"{cluster.settings['PACELINE_STORAGE_URL']}/shared"
        for name in ("east", "west"):
            cluster.add_worker(name, devices=2)
        cluster.add_api()
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """PostgreSQL, Redis, S3, an API, and two workers of two devices."""
    for server in ("postgres", "redis", "seaweedfs"):
        shared_cluster.compose.server(server)
    if not (api := shared_cluster.apis[0]).running:
        api.start().await_(api.healthy)
    shared_cluster.await_workers()
    yield shared_cluster
    assert_nothing_is_left(shared_cluster.client, shared_cluster.workers.values())
