"""Claims, fences, leases and retries, on SQLite and on PostgreSQL."""

import io
import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from sqlalchemy import delete, event, select, text, update

from paceline.errors import ConflictError
from paceline.plane.interface import SupersededError, Ticket, WorkerInfo
from paceline.plane.records import EventReport
from paceline.settings import Settings
from paceline.spec import JobChanges, JobSpec
from paceline.states import Directive, Outcome
from paceline_control.scheduler import rounds
from paceline_control.scheduler.rounds import place
from paceline_control.storage import Storage
from paceline_control.store.accounts.users import Users
from paceline_control.store.contents import garbage
from paceline_control.store.contents.checkpoints import Checkpoints
from paceline_control.store.database import Database
from paceline_control.store.models import Allocation, Event, Garbage, Job, Metrics, Round, Worker
from paceline_control.store.pages import Window
from paceline_control.store.queue.attempts import Claim
from paceline_control.store.queue.jobs import Jobs
from paceline_control.store.workers import Workers
from paceline_migrations import upgrade
from tests.api.acting import epoch_report, stored
from tests.harness.processes import until


class World:
    def __init__(self, url):
        self.database = Database(url)
        upgrade(self.database)
        self.jobs, self.workers = Jobs(self.database, Settings()), Workers(self.database)

    def worker(self, name, devices=1, platform="p"):
        offer = WorkerInfo(f"id-{name}", name, "cpu", devices, platform, 1, lease_seconds=60)
        self.workers.register(offer)
        return offer

    def submit(self, devices=1, priority=0, owner="admin"):
        spec = JobSpec(trainer="supervised", data="builtin:wine", resources={"devices": devices}, priority=priority)
        return self.jobs.submit(owner, spec).id

    def start(self):
        """Run a round, and claim all that it places."""
        claims = [Claim(self.database, Ticket.new(*delivery)) for delivery in place(self.database)]
        for claim in claims:
            claim.take()
        return claims

    def age(self, seconds, rounds_ran=True):
        """Let time pass, by moving what is stored into the past."""
        columns = [Worker.lease_until, Worker.seen_at, Allocation.placed_at, Job.queued_at, Garbage.due_at]
        with self.database.write() as session:
            for column in columns if rounds_ran else [*columns, Round.ran_at]:
                session.execute(update(column.class_).values({column: column - seconds}))

    def events(self, job_id):
        return [each.message for each in self.jobs.history(job_id, Event.number, Window()).items]


@pytest.fixture
def world(database_url):
    world = World(database_url)
    yield world
    world.database.engine.dispose()


def checkpoint(claim, step, improved=False):
    key = f"jobs/{claim.job_id}/attempt-{claim.attempt}/step-{step}/0/data"
    return stored(step, {"file": {"size": 1, "sha256": "", "key": key}}, 100, improved)


def test_a_job_keeps_its_latest_warnings_once_each_and_a_verdict_lapses_when_it_is_resumed(world):
    world.worker("a")
    job_id = world.submit()
    (claim,) = world.start()
    said = [("warning", str(number)) for number in [*range(30), 29]]
    said += [("collapse", "early"), ("model", "no warning"), ("collapse", "late"), ("no_better_than_baseline", "luck")]
    claim.write(1, [EventReport(kind=kind, message=message) for kind, message in said])
    claim.end(Outcome.FAILED, "it broke", "user_code")
    lasting = [*map(str, range(12, 30)), "late"]
    assert [each["message"] for each in world.jobs.get(job_id).warnings] == [*lasting, "luck"]
    assert [each["message"] for each in world.jobs.resume(job_id, JobChanges()).warnings] == lasting


def test_of_many_claimers_exactly_one_wins(world, database_url):
    world.worker("a")
    world.submit()
    (delivery,) = place(world.database)

    def claim(_):
        own = Database(database_url)
        with suppress(SupersededError):
            try:
                return Claim(own, Ticket.new(*delivery)).take()
            finally:
                own.engine.dispose()

    with ThreadPoolExecutor(8) as pool:
        assert sum(map(bool, pool.map(claim, range(8)))) == 1


def test_rounds_that_run_at_once_place_each_job_once_and_each_device_once(world, database_url):
    for name in "abc":
        world.worker(name, devices=2)
    jobs = [world.submit() for _ in range(10)]
    replicas = [Database(database_url) for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        deliveries = [delivery for some in pool.map(place, replicas) for delivery in some]
    for replica in replicas:
        replica.engine.dispose()
    assert sorted(delivery.job_id for delivery in deliveries) == sorted(jobs[:6])
    assert [sorted(share.devices for share in each.allocations) for each in world.workers.listed()] == [[[0], [1]]] * 3


def test_a_round_that_reaches_its_limit_asks_for_the_next_which_waits_for_the_claims(world, monkeypatch):
    monkeypatch.setattr(rounds, "MAX_MOVES", 2)
    monkeypatch.setattr(rounds, "MAX_UNCLAIMED", 4)
    world.worker("a", devices=5)
    jobs, asked = [world.submit() for _ in range(5)], []

    def run():
        return place(world.database, again=lambda: asked.append("again"))

    first, second = run(), run()
    assert ([each.job_id for each in first + second], len(asked)) == (jobs[:4], 2)
    assert not run()
    assert world.jobs.get(jobs[4]).reason is None
    Claim(world.database, Ticket.new(*first[0])).take()
    assert ([each.job_id for each in run()], len(asked)) == (jobs[4:], 2)


def test_nothing_starts_until_all_the_jobs_of_a_lost_worker_are_back_in_the_queue(world, monkeypatch):
    monkeypatch.setattr(rounds, "MAX_LAPSES", 2)
    world.worker("a", devices=3)
    jobs, asked = [world.submit() for _ in range(4)], []
    world.start()
    world.age(61)
    world.worker("b", devices=3)
    assert not place(world.database, again=lambda: asked.append("again"))
    assert asked
    assert [claim.job_id for claim in world.start()] == jobs[:3]


def test_the_statements_of_a_round_do_not_grow_with_the_jobs_that_it_starts_or_preempts(world, monkeypatch):
    monkeypatch.setattr(rounds, "GAP_SECONDS", float("inf"))
    sent, counts = [], []
    event.listen(world.database.engine, "before_cursor_execute", lambda *call: sent.append(call[2]))
    for size in (2, 12):
        world.worker("a", devices=size)
        jobs = [world.submit() for _ in range(size)]
        sent.clear()
        claims = [Claim(world.database, Ticket.new(*delivery)) for delivery in place(world.database)]
        starting = list(sent)
        for claim in claims:
            claim.take()
        jobs.append(world.submit(devices=size, priority=1))
        sent.clear()
        place(world.database)
        # SQLite cannot number several new rows in one statement.
        counts.append(
            [sum(each.startswith(("SELECT", "UPDATE", "DELETE")) for each in some) for some in (starting, sent)]
        )
        assert [world.jobs.get(job_id).state for job_id in jobs] == ["stopping"] * size + ["queued"]
        for job_id in jobs:
            world.jobs.cancel(job_id)
        for claim in claims:
            claim.end(Outcome.STOPPED)
    assert counts[0] == counts[1]


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_rounds_that_wait_for_the_lock_together_run_as_one(world, monkeypatch):
    monkeypatch.setattr(rounds, "MAX_MOVES", 1)
    monkeypatch.setattr(rounds, "GAP_SECONDS", float("inf"))
    world.worker("a", devices=3)
    jobs = [world.submit() for _ in range(3)]
    waiters = text("SELECT count(*) FROM pg_locks WHERE NOT granted")
    with ThreadPoolExecutor(3) as pool, world.database.write() as session:
        session.execute(select(Round).with_for_update())
        calls = [pool.submit(place, world.database) for _ in jobs]
        until(lambda: session.scalar(waiters) == 3)
    assert [delivery.job_id for call in calls for delivery in call.result()] == jobs[:1]


def test_a_heartbeat_brings_back_a_forgotten_worker_and_does_not_end_a_drain(world):
    offer = world.worker("a")
    with world.database.write() as session:
        session.execute(delete(Worker))
    for draining in (True, False):
        assert world.workers.renew(offer, draining=draining) == {}
        assert [(worker.name, worker.draining) for worker, *_ in world.workers.listed()] == [("a", True)]


def test_a_write_sent_again_after_a_broken_connection_counts_once_and_a_replayed_epoch_leaves_one_row(world):
    world.worker("a")
    job_id = world.submit()
    (claim,) = world.start()
    claim.take()
    records = [EventReport(kind="note", message="once"), epoch_report(1, 5, 1.0, {"x": None})]
    claim.write(1, records)
    claim.write(1, records)
    claim.write(2, [epoch_report(1, 5, 2.0, {"x": 1.0})])
    assert world.events(job_id).count("once") == 1
    assert [epoch.values for epoch in world.jobs.history(job_id, Metrics.number, Window()).items] == [{"x": 1.0}]


def test_a_worker_whose_lease_lapsed_can_change_nothing_even_when_the_job_comes_back_to_it(world):
    offer = world.worker("a")
    job_id = world.submit()
    (stale,) = world.start()
    world.age(61)
    assert not world.start()
    assert world.workers.renew(offer, draining=False) == {}
    (fresh,) = world.start()

    for attempt in (stale.take, lambda: stale.write(1, [checkpoint(stale, 9)]), lambda: stale.end(Outcome.FINISHED)):
        with pytest.raises(SupersededError):
            attempt()
    assert (world.jobs.get(job_id).state, fresh.attempt) == ("running", 2)


def test_time_in_which_no_round_ran_does_not_count_against_a_lease(world):
    world.worker("a")
    job_id = world.submit()
    world.start()
    world.age(600, rounds_ran=False)
    place(world.database)
    assert world.jobs.get(job_id).state == "running"
    world.age(61)
    place(world.database)
    assert world.jobs.get(job_id).state == "queued"


def test_an_unclaimed_attempt_is_offered_by_the_heartbeat_and_then_placed_again_at_no_cost(world):
    offer = world.worker("a")
    job_id = world.submit()
    for attempt in range(1, 6):
        assert [delivery.attempt for delivery in place(world.database)] == [attempt]
        world.age(3)
        assert world.workers.renew(offer, draining=False) == {(job_id, attempt): Directive.CLAIM}
        world.age(3)


def test_only_lost_attempts_in_a_row_without_a_checkpoint_count_toward_the_limit(world):
    offer = world.worker("a")
    job_id = world.submit()

    def attempt(outcome, step=None):
        world.age(4)
        world.workers.renew(offer, draining=False)
        (claim,) = world.start()
        claim.write(1, [checkpoint(claim, step)] if step else [])
        claim.end(outcome, "the cause")
        return world.jobs.get(job_id)

    for outcome, step in [(Outcome.LOST, None)] * 2 + [(Outcome.LOST, 5)] + [(Outcome.LOST, None)] * 2:
        assert attempt(outcome, step).state == "queued"
    assert not world.start()
    assert world.jobs.get(job_id).reason == "waiting a moment before the next attempt"
    for _ in range(4):
        assert attempt(Outcome.STOPPED).state == "queued"
    assert attempt(Outcome.LOST).error["kind"] == "retries_exhausted"
    world.jobs.resume(job_id, JobChanges())
    assert attempt(Outcome.LOST).state == "queued"


def test_a_job_outlasts_five_lost_machines_in_a_row_but_not_six(world):
    offer = world.worker("a")
    job_id = world.submit()
    states = []
    for _ in range(6):
        world.age(5)
        world.workers.renew(offer, draining=False)
        assert world.start()
        world.age(61)
        place(world.database)
        states.append(world.jobs.get(job_id).state)
    assert states == ["queued"] * 5 + ["failed"]


def test_a_gang_ends_when_all_its_workers_have_and_the_best_informed_is_believed(world):
    first, second = world.worker("a"), world.worker("b")
    job_id = world.submit(devices=2)
    leader, follower = world.start()
    leader.end(Outcome.CUT_OFF, "lost touch")
    assert world.jobs.get(job_id).state == "running"
    assert world.workers.renew(first, draining=False) == {}
    assert world.workers.renew(second, draining=False) == {(job_id, 1): Directive.ABORT}
    follower.end(Outcome.FAILED, "a bad row", "data")
    assert world.jobs.get(job_id).error == {"kind": "data", "message": "a bad row"}


@pytest.mark.parametrize(
    ("requests", "outcome", "state"),
    [
        (["pause"], Outcome.LOST, "paused"),
        (["pause"], Outcome.FINISHED, "succeeded"),
        (["pause", "cancel"], Outcome.STOPPED, "cancelled"),
        (["cancel", "cancel"], Outcome.FINISHED, "cancelled"),
    ],
)
def test_a_request_to_stop_that_races_with_the_end_of_an_attempt(world, requests, outcome, state):
    world.worker("a")
    job_id = world.submit()
    (claim,) = world.start()
    for request in requests:
        assert getattr(world.jobs, request)(job_id).state == "stopping"
    with pytest.raises(ConflictError):
        world.jobs.resume(job_id, JobChanges())
    claim.end(outcome)
    assert world.jobs.get(job_id).state == state


def test_a_job_cancelled_before_its_message_arrives_never_starts(world):
    world.worker("a")
    job_id = world.submit()
    (delivery,) = place(world.database)
    assert world.jobs.cancel(job_id).state == "cancelled"
    with pytest.raises(SupersededError):
        Claim(world.database, Ticket.new(*delivery)).take()


def test_a_worker_learns_that_another_has_taken_its_name(world):
    offer = world.worker("a")
    world.workers.register(WorkerInfo("newer", "a", "cpu", 1, "p", 1, 60))
    with pytest.raises(ConflictError, match='another worker has registered as "a"'):
        world.workers.renew(offer, draining=False)


def test_only_the_objects_of_listed_checkpoints_outlive_a_lost_attempt(world, tmp_path):
    storage = Storage((tmp_path / "objects").as_uri())
    world.worker("a")
    job_id = world.submit()
    (claim,) = world.start()
    for step in range(1, 8):
        storage.put(f"jobs/{job_id}/attempt-1/step-{step}/0/data", io.BytesIO(b"x"))
    claim.write(1, [checkpoint(claim, step, improved=step <= 2) for step in range(1, 7)])
    claim.abandon_objects()
    garbage.collect(world.database, storage)
    assert list(tmp_path.rglob("step-7")), "the attempt is live, and may yet commit it"
    claim.end(Outcome.LOST)
    garbage.collect(world.database, storage)
    storage.put(f"jobs/{job_id}/attempt-1/step-8/0/data", io.BytesIO(b"from a worker that woke, and then died"))
    world.age(61)
    garbage.collect(world.database, storage)
    assert [each.step for each in Checkpoints(world.database).all(job_id)] == [2, 4, 5, 6]
    assert sorted(path.name for path in tmp_path.rglob("step-*")) == ["step-2", "step-4", "step-5", "step-6"]


def test_users_take_turns_from_round_to_round_and_priority_still_goes_first(world):
    world.worker("a")
    for name in ("ada", "bob"):
        Users(world.database).create(name, {})
    names = {world.submit(owner="ada"): f"ada{index}" for index in range(4)}
    (claim,) = world.start()
    names |= {world.submit(owner="bob"): f"bob{index}" for index in range(2)}
    names[world.submit(owner="bob", priority=-1)] = "low"
    order = []
    for _ in range(6):
        claim.end(Outcome.FINISHED)
        (claim,) = world.start()
        order.append(names[claim.job_id])
    assert order == ["bob0", "ada1", "bob1", "ada2", "ada3", "low"]


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_each_set_of_filters_has_an_index_that_gives_its_jobs_in_order(world):
    filters, sent = {"owner": "ada", "name": "n", "kind": "vae", "state": "failed"}, []
    event.listen(world.database.engine, "before_cursor_execute", lambda *call: sent.append(call[2:4]))
    for chosen in (each for size in range(1, 5) for each in itertools.combinations(filters, size)):
        world.jobs.page("admin", Window(), **{name: filters[name] for name in chosen})
        statement, parameters = sent[-1]
        with world.database.engine.connect() as connection:
            (step,) = connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {statement}", parameters)  # a sort would be two
        assert set(re.findall(r"(\w+)=\?", step.detail)) == set(chosen)
