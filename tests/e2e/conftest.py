from types import SimpleNamespace

import pytest

from tests.harness import images
from tests.harness.compose import program
from tests.harness.proxy import Nginx
from tests.harness.services import HOOKS, Embedded, assert_nothing_is_left, joined, token_worker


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
def shared_far(tmp_path_factory):
    program("bwrap")
    folder = tmp_path_factory.mktemp("far")
    with (
        Embedded(folder, "--devices", 1, "--accelerator", "cpu", PACELINE_ALLOW_USER_CODE="sandboxed") as up,
        Nginx(folder, up.url) as nginx,
    ):
        client = up.client
        client.drain(client.workers()[0]["name"])
        token, own = client.create_worker_token("lab")["token"], {"SSL_CERT_FILE": nginx.authority, "PATH": images.PATH}
        worker = token_worker(nginx.url, token, folder, "far", "--devices", 2, **own)
        try:
            joined(client, worker, "far")
            yield SimpleNamespace(**vars(up), worker=worker, nginx=nginx)
        finally:
            worker.kill()


@pytest.fixture
def far(shared_far):
    """A service that sandboxes own code. Its jobs run on a token worker with two devices, behind a proxy with TLS."""
    yield shared_far
    assert_nothing_is_left(shared_far.client, [shared_far.worker])
