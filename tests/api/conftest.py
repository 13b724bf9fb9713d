from contextlib import ExitStack

import pytest

from paceline.formats.figures import Curves
from paceline.settings import Settings
from paceline_api.app import create_app
from paceline_api.server import listen, serving
from paceline_control.services import Services
from paceline_migrations import upgrade
from tests.api.acting import SECRET, WINE, Running, post, upload
from tests.harness.services import http_client


@pytest.fixture
def backend(database_url, tmp_path):
    cluster = Services(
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


@pytest.fixture
def ada(user):
    return user("ada")


@pytest.fixture
def trainer(ada, request):
    return request.param(ada) if hasattr(request, "param") else WINE["trainer"]


@pytest.fixture
def hers(ada, backend, trainer):
    """What fills in a route's path: ada's dataset, and her running job with some of everything."""
    dataset = upload(ada, name=SECRET).json()["id"]
    job_id = post(ada, name=SECRET, trainer=trainer, data={"train": SECRET})
    job = Running(backend)
    job.checkpoint()
    job.epoch(1, 2, 0.5, {SECRET: 1.0})
    job.log(0, [SECRET])
    job.figure("curves", 2, Curves(steps=[2], values={SECRET: [1.0]}).as_json())
    sweep = ada.post("/v1/sweeps", json=WINE | {"name": SECRET, "sweep": {"parameters": {"seed": [1]}}}).json()["id"]
    return {
        "job_id": job_id,
        "sweep_id": sweep,
        "dataset_id": dataset,
        "which": "best",
        "user": "ada",
        "worker": "w",
        "project": "team",
        "channel": "chat",
        "backup": "nightly",
        "job": job,
    }
