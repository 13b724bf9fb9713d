"""Each test here runs once for each folder in releases/. None of them may use an internal name."""

import json
import tarfile
from pathlib import Path

import pytest

from tests.compatibility.service import DATABASES, restored

RELEASES = sorted(Path(__file__).with_name("releases").iterdir())


@pytest.fixture(
    scope="session",
    params=[pytest.param(each, id=each.name, marks=[pytest.mark.slow] * (each != RELEASES[-1])) for each in RELEASES],
)
def release(request):
    return request.param


@pytest.fixture(scope="session")
def stored(release, tmp_path_factory):
    """The folder of all that the release wrote."""
    with tarfile.open(release / "stored.tar.xz") as tar:
        tar.extractall(folder := tmp_path_factory.mktemp("stored"), filter="data")
    return folder


@pytest.fixture(scope="module", params=DATABASES)
def upgraded(request, stored, tmp_path_factory):
    """Today's service on the release's backup, and what the release answered."""
    backup, folder = stored / request.param, tmp_path_factory.mktemp("upgraded")
    with restored(backup, folder, lambda: request.getfixturevalue("compose")) as service:
        yield service, json.loads((backup / "service.json").read_text())
