"""Which workers get the image of a job that waits, and when they are told to give that up."""

import pytest

from paceline.plane.interface import PREFETCH, SupersededError, Ticket, WorkerInfo
from paceline.plane.records import EventReport, Preparing, SummaryReport
from paceline.settings import Settings
from paceline.spec import parse_job
from paceline.states import Directive, Outcome, State
from paceline_control.scheduler.rounds import place
from paceline_control.store.queue.jobs import Jobs
from paceline_control.store.queue.prefetches import claim_of
from tests.control.test_store import World

DIGEST = f"sha256:{'a' * 64}"


class Busy(World):
    """Each of its workers has one device, which a job without an image holds."""

    def fill(self, *names, **more):
        self.jobs = Jobs(self.database, Settings(allow_user_code=True))
        for name in names:
            self.infos[name] = WorkerInfo(
                f"id-{name}", name, "cpu", 1, "p", 1, 60, **{"runs_images": True, "labels": {"node": name}} | more
            )
            self.workers.register(self.infos[name])
            self.submit()
            (self.holders[name],) = self.start()

    def script(self, **resources):
        spec = {"command": "train", "image": "team/train:1", "env": {"A": "private"}, "resources": resources}
        return self.jobs.submit("admin", parse_job(spec)).id

    def orders(self):
        """After a round, each worker's prefetch. Workers with and without a token are told the same."""
        place(self.database)
        found, polled = {}, self.workers.orders([each.id for each in self.infos.values()])
        for name, info in self.infos.items():
            told = [(key[0], each) for key, each in self.workers.renew(info, draining=False).items() if not key[1]]
            assert told == [(each.job_id, each.directive) for each in polled[info.id] if each.attempt == PREFETCH]
            if told:
                (found[name],) = told
        return found

    def claim(self, name, job_id):
        (claim := claim_of(self.database, Ticket.new(f"id-{name}", job_id, PREFETCH))).take()
        return claim


@pytest.fixture
def world(database_url):
    world = Busy(database_url)
    world.infos, world.holders = {}, {}
    yield world
    world.database.engine.dispose()


def test_one_worker_looks_the_tag_up_and_then_up_to_eight_that_could_run_the_job_get_it_once(world):
    world.fill("0", runs_images=False)
    world.fill(*"abcdefghij")
    job_id = world.script()
    assert world.orders() == world.orders() == {"a": (job_id, Directive.CLAIM)}
    first = claim_of(world.database, Ticket.new("id-a", job_id, PREFETCH))
    assert first.take().spec == {"command": "true", "image": "team/train:1"}
    with pytest.raises(SupersededError):
        world.claim("a", job_id)
    assert first.pin_image(DIGEST) == DIGEST
    assert world.orders() == {"a": (job_id, Directive.RUN)} | dict.fromkeys("bcdefgh", (job_id, Directive.CLAIM))
    for claim in (first, *(world.claim(name, job_id) for name in "bcdefgh")):
        claim.end(Outcome.FINISHED)
    assert world.orders() == {}
    job = world.jobs.get(job_id)
    assert (job.state, job.attempt, job.started_at, job.image_digest) == (State.QUEUED, 0, None, DIGEST)


def test_a_worker_gets_one_image_at_a_time_for_the_first_four_jobs_that_can_run(world):
    world.fill("a")
    world.script(devices=2)
    world.script(require={"node": "none"})
    waiting, served = [world.script() for _ in range(5)], []
    while orders := world.orders():
        served.append(orders["a"][0])
        world.claim("a", served[-1]).end(Outcome.FINISHED)
    assert served == waiting[:4]


def test_a_prefetch_that_fails_is_told_of_and_costs_the_job_nothing(world):
    world.fill("a", "b")
    job_id = world.script()
    world.orders()
    claim = world.claim("a", job_id)
    work = Preparing(activity="downloading", field="image", done_bytes=1, total_bytes=9)
    for _ in range(2):
        claim.write(1, [EventReport(kind="warning", message="It pulls."), work, SummaryReport(values={"loss": 1})])
    assert world.jobs.get(job_id).progress["preparing"]["done_bytes"] == 1
    claim.end(Outcome.FAILED, "image: manifest unknown", "environment")
    assert world.orders() == {}
    job = world.jobs.get(job_id)
    assert (job.state, job.error, job.failures, job.warnings, job.metrics) == (State.QUEUED, None, 0, [], {})
    assert not job.progress["preparing"]
    told = 'The worker "a" could not get its image ahead of time: manifest unknown. An attempt will try again.'
    assert world.events(job_id)[-2:] == ["It pulls.", told]
    assert world.events(job_id).count("It pulls.") == 1


def test_a_prefetch_goes_on_only_where_its_job_starts_and_ends_when_that_is_cancelled(world):
    world.fill("a", "b")
    job_id = world.script()
    world.orders()
    (first := world.claim("a", job_id)).pin_image(DIGEST)
    world.orders()
    second = world.claim("b", job_id)
    world.holders["b"].end(Outcome.FINISHED)
    assert world.orders() == {"b": (job_id, Directive.RUN)}
    assert world.jobs.get(job_id).workers == ["b"]
    second.check()
    world.jobs.cancel(job_id)
    assert world.orders() == {}
    for claim in (first, second):
        with pytest.raises(SupersededError):
            claim.check()
