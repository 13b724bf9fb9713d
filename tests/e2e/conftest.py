import pytest

from tests.harness.processes import until
from tests.harness.services import HOOKS, Cluster, Embedded, ranks_of

LEASE_SECONDS = 6


def assert_nothing_is_left(client, workers):
    """After any test: no job is live, no device is held, and no rank is left."""
    for job in client.jobs():
        if job["state"] in ("queued", "running", "stopping"):
            client.cancel(job["id"])
            client.wait(job["id"], 30)
    until(lambda: all(worker["free_devices"] == worker["devices"] for worker in client.workers()), 20)
    until(lambda: not any(map(ranks_of, workers)), 20)


@pytest.fixture(scope="session")
def shared_service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedded")
    settings = {"PYTHONPATH": HOOKS, "PACELINE_DATA_ROOTS": tmp_path_factory.getbasetemp()}
    settings |= {"PACELINE_ALLOW_USER_CODE": True, "PACELINE_RANK_ENV": "HF_*", "HF_TOKEN": "x", "UNLISTED": "x"}
    with Embedded(folder, "--devices", 2, "--accelerator", "cpu", **settings) as service:
        yield service


@pytest.fixture
def service(shared_service):
    """`paceline up`, with two devices."""
    yield shared_service
    assert_nothing_is_left(shared_service.client, [shared_service.process])


@pytest.fixture
def client(service):
    return service.client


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
