import functools

import pytest


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model of that kind. No test may change it."""
    from tests.trainers.pretrained.tiny import build

    return functools.cache(lambda kind: build(kind, tmp_path_factory.mktemp("models") / kind))
