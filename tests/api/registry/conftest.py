import pytest

from paceline import Client
from paceline.states import Outcome
from tests.api.acting import WINE, Running


@pytest.fixture
def people(http, backend):
    """Clients for ada and bob, who are in her project `team`, and for dee, who is not."""
    backend.jobs._allow_user_code = True
    url = str(http.base_url)
    made = [Client(url, http.post("/v1/users", json={"name": each}).json()["token"]) for each in ("ada", "bob", "dee")]
    made[0].create_project("team")
    made[0].add_member("team", "bob")
    yield made
    for each in made:
        each.close()


@pytest.fixture
def trained(backend):
    """Submits a job in the project, and ends it with one checkpoint."""

    def train(client, spec=WINE, **more):
        job_id = client.submit(spec | {"project": "team"} | more)["id"]
        running = Running(backend)
        running.checkpoint()
        running.claim.end(Outcome.FINISHED)
        return job_id

    return train


@pytest.fixture
def table(tmp_path):
    """Makes a spec whose data is a new file."""

    def make(name):
        (path := tmp_path / f"{name}.csv").write_text(f"{name},label\n1,a\n2,b\n")
        return {"trainer": {"kind": "supervised"}, "data": {"train": path, "target": "label"}}

    return make
