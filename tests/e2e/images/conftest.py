import pytest

from tests.harness import images
from tests.harness.images import DockerRegistry, MadeImage
from tests.harness.services import Embedded, assert_nothing_is_left


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    images.require_tools()
    with DockerRegistry(tmp_path_factory.mktemp("registries") / "open") as started:
        yield started


@pytest.fixture(scope="session")
def private_registry(tmp_path_factory):
    with DockerRegistry(tmp_path_factory.mktemp("registries") / "private", private=True) as started:
        yield started


@pytest.fixture(scope="session")
def with_sh():
    """A layer with neither Python nor bash."""
    return images.system("sh")


@pytest.fixture(scope="session")
def with_bash(registry):
    return registry.push("tools/bash:1", MadeImage(images.system("sh", "bash")))[0]


@pytest.fixture(scope="session")
def shared_lab(tmp_path_factory, private_registry):
    """Whoever runs it has logged in to the private registry."""
    images.require_tools()
    folder = tmp_path_factory.mktemp("lab")
    settings = {"PACELINE_ALLOW_USER_CODE": True, "PATH": images.PATH, "PACELINE_CACHE_BYTES": "200MB"}
    settings |= {"HOME": private_registry.logged_in(folder / "account"), "PACELINE_DATA_ROOTS": folder.parent}
    settings |= {"PACELINE_STALL_SECONDS": 8}
    with Embedded(folder, "--devices", 2, "--accelerator", "cpu", **settings) as service:
        yield service


@pytest.fixture
def lab(shared_lab):
    yield shared_lab
    assert_nothing_is_left(shared_lab.client, [shared_lab.process])
