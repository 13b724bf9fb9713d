import os
from contextlib import contextmanager

import pytest
from hypothesis import settings

from tests.harness.compose import Compose, NotInstalledError

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@contextmanager
def skipping_what_is_not_installed():
    try:
        yield
    except NotInstalledError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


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
        patch.setenv("PACELINE_HOME", str(tmp_path_factory.mktemp("unused-home")))
        yield


@pytest.fixture(scope="session")
def compose():
    with Compose() as servers:
        yield servers


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/paceline.db"
    return request.getfixturevalue("compose").new_database()
