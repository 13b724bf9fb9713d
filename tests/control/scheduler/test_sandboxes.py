"""What the service does for its workers' sandboxes."""

import pytest

from paceline.plane.interface import Ticket, WorkerInfo
from paceline.settings import Settings
from paceline.spec import parse_job
from paceline_control.scheduler.rounds import place
from paceline_control.store.queue.attempts import Claim
from paceline_control.store.queue.jobs import Jobs
from tests.control.test_store import World


class Sandboxed(World):
    def join(self, name, **more):
        self.workers.register(WorkerInfo(f"id-{name}", name, "cpu", 1, "p", 1, 60, **more))

    def script(self, network="auto", **resources):
        jobs = Jobs(self.database, Settings(allow_user_code="sandboxed", sandbox_network=network))
        return jobs.submit("admin", parse_job({"command": "true", "resources": resources})).id

    def assignments(self):
        return [Claim(self.database, Ticket.new(*delivery)).take() for delivery in place(self.database)]


@pytest.fixture
def world(database_url):
    world = Sandboxed(database_url)
    yield world
    world.database.engine.dispose()


def test_a_job_waits_for_a_worker_whose_sandbox_works_and_its_reason_has_the_fault(world):
    world.join("old", runs_own_code=False, sandbox_fault="pasta is not installed")
    job_id = world.script()
    assert not world.assignments()
    assert world.jobs.get(job_id).reason.endswith('own code (on "old", pasta is not installed)')
    world.join("new")
    assert world.assignments()
    assert world.jobs.get(job_id).workers == ["new"]


def test_a_job_is_told_the_addresses_of_the_workers_at_its_site(world):
    world.join("a", address="10.0.0.1", labels={"site": "Lab", "mine": "yes"})
    world.join("b", address="10.0.0.2", labels={"site": "lab"})
    world.join("c", labels={"site": "lab"})
    world.join("d", address="10.0.0.4", labels={"site": "cloud"})
    world.join("e", address="10.0.0.5", labels={"mine": "too"})
    for label, expected in {"yes": ["10.0.0.1", "10.0.0.2"], "too": ["10.0.0.5"]}.items():
        world.script(require={"mine": label})
        assert [sorted(each.neighbours) for each in world.assignments()] == [expected]


def test_where_every_job_must_have_its_own_network_only_built_in_trainers_span_workers(world):
    world.join("a")
    world.join("b")
    job_id = world.script("own", devices=2, max_workers=2)
    assert not world.assignments()
    assert "needs 2 devices on one worker" in world.jobs.get(job_id).reason
    assert "network of its own" in world.jobs.get(job_id).decided["resources.max_workers"]["reason"]
    world.jobs = Jobs(world.database, Settings(allow_user_code="sandboxed", sandbox_network="own"))
    world.submit(devices=2)
    assert [each.nodes for each in world.assignments()] == [2, 2]
