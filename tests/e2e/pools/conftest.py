import pytest

from tests.harness.pools import Pools
from tests.harness.services import HOOKS, LEASE_SECONDS, Embedded


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    """`paceline up`, which the pools join. It is not the shared one, as these tests mostly wait."""
    settings = {"PYTHONPATH": HOOKS, "PACELINE_LEASE_SECONDS": LEASE_SECONDS, "PACELINE_ALLOW_USER_CODE": True}
    with Embedded(tmp_path_factory.mktemp("head"), "--devices", 1, "--accelerator", "cpu", **settings) as service:
        yield service


@pytest.fixture
def pools(head, tmp_path_factory):
    with Pools(head, tmp_path_factory.mktemp("pool")) as pools:
        yield pools
