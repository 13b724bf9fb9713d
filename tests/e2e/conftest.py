import pytest

from tests.harness.services import HOOKS, Embedded, assert_nothing_is_left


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
