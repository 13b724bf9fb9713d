"""Pools and their pilots against the store, on SQLite and on PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import select, update

from paceline.errors import ConflictError
from paceline.plane.interface import Ticket, WorkerInfo
from paceline.plane.pools import SILENT_SECONDS, Pilot, PoolInfo, PoolReport
from paceline.settings import Settings
from paceline.spec import parse_job
from paceline.states import Outcome
from paceline_control.scheduler.rounds import place
from paceline_control.store import pools
from paceline_control.store.accounts.projects import Projects
from paceline_control.store.accounts.worker_tokens import WorkerTokens
from paceline_control.store.models import Allocation, Drain, Job, Pool, Round, Worker
from paceline_control.store.queue.attempts import Claim
from paceline_control.store.queue.jobs import Jobs
from paceline_control.store.queue.warnings import warnings_for
from paceline_control.store.workers import Heartbeat
from tests.api.acting import on_sqlite
from tests.control.test_store import World, checkpoint

GB = 10**9


class Site(World):
    """A pool of up to two workers with two devices each, whose backend the test plays."""

    def __init__(self, url):
        super().__init__(url)
        self.pools, self.tokens = pools.Pools(self.database), WorkerTokens(self.database)
        self.jobs = Jobs(self.database, Settings(allow_user_code=True))
        self.tokens.create("lab", [])
        self.info = PoolInfo(id="first", name="lab", backend="slurm", max_workers=2, devices=2)
        self.pilots = {}
        self.report()

    def report(self, fault=None, token="lab", **changes):
        pilots = self.pilots and [Pilot(id=name, state=state, detail="Priority") for name, state in self.pilots.items()]
        listed = None if self.pilots is None else list(pilots)
        return self.pools.report(
            PoolReport(pool=self.info.model_copy(update=changes), pilots=listed, fault=fault), token
        )

    def orders(self, fault=None):
        """What it is told once a round has seen its report."""
        self.report(fault)
        self.start()
        orders = self.report(fault)
        return orders.start, orders.stop

    def join(self, pilot, life="", **more):
        self.pilots[pilot] = "running"
        offer = WorkerInfo(f"id-{pilot}{life}", pilot + life, "cpu", 2, "p", 1, 60, pool="lab", pilot=pilot, **more)
        self.workers.register(offer, "lab")
        return offer

    def start(self):
        place(self.database)
        with self.database.read() as session:
            new = session.scalars(select(Allocation).where(Allocation.claim.is_(None))).all()
        claims = [Claim(self.database, Ticket.new(each.worker_id, each.job_id, each.attempt)) for each in new]
        self.assignments = [claim.take() for claim in claims]
        return claims

    def script(self, command="true", **fields):
        return self.jobs.submit("admin", parse_job({"command": command, **fields})).id

    def wait(self, seconds):
        self.age(seconds)
        with self.database.write() as session:
            session.execute(
                update(Pool).values(seen_at=Pool.seen_at - seconds, surplus_since=Pool.surplus_since - seconds)
            )
            for pool in session.scalars(select(Pool)):
                pool.pilots = [each | {"since": each["since"] - seconds} for each in pool.pilots]


@pytest.fixture
def site(database_url):
    site = Site(database_url)
    yield site
    site.database.engine.dispose()


def test_a_pending_pilot_counts_as_capacity_and_is_cancelled_with_its_job(site):
    assert site.orders() == (0, [])
    job_id = site.submit(2)
    assert site.orders() == (1, [])
    assert site.jobs.get(job_id).reason == 'waiting for the pool "lab", which is starting a worker for it'
    site.pilots["1"] = "pending"
    assert site.orders() == (0, [])
    assert site.jobs.get(job_id).reason.endswith("for it: Priority")
    site.jobs.pause(job_id)
    assert site.orders() == (0, [])
    site.wait(pools.SURPLUS_SECONDS)
    assert site.orders() == (0, ["1"])


def test_no_second_pilot_is_started_as_the_first_joins_nor_while_pilots_cannot_be_listed(site):
    site.submit(2)
    site.pilots["1"] = "pending"
    site.orders()
    site.join("1")
    assert (site.report().start, site.report().joined) == (0, ["1"])
    site.submit(2)
    site.pilots = None
    assert site.orders() == (0, [])


def test_the_first_pilot_of_a_gang_may_not_leave_until_the_job_is_gone(site):
    job_id = site.submit(4)
    assert site.orders() == (2, [])
    site.pilots["2"] = "pending"
    first = site.join("1")
    assert not site.pools.let_go_if_idle(first.id)
    assert site.orders() == (0, [])
    assert not site.pools.let_go_if_idle(first.id)
    site.jobs.cancel(job_id)
    site.start()
    assert site.pools.let_go_if_idle(first.id)


def test_a_worker_either_gets_a_job_or_leaves_and_never_both(site):
    for number in range(10):
        offer = site.join(str(number))
        site.start()
        job_id = site.submit(2)
        with ThreadPoolExecutor(2) as threads:
            leaves, claims = threads.submit(site.pools.let_go_if_idle, offer.id), threads.submit(site.start)
        assert leaves.result() != bool(claims.result() or site.start())
        for claim in claims.result():
            claim.end(Outcome.FINISHED)
        site.jobs.cancel(job_id) if leaves.result() else site.workers.retire(offer.id)


def test_a_pilot_whose_worker_is_gone_or_never_came_is_stopped_and_leaves_no_row(site):
    left, _ = site.join("left", identity="its own"), site.join("lost")
    site.pilots["hung"] = "running"
    site.workers.set_draining("left", True)
    site.workers.retire(left.id)
    site.report()
    site.wait(pools.EXIT_SECONDS + 1)
    assert site.orders() == (0, ["left"])
    site.wait(pools.JOIN_SECONDS)
    assert site.orders() == (0, ["left", "lost", "hung"])
    site.pilots.clear()
    site.report()
    with site.database.read() as session:
        assert not session.scalars(select(Worker)).all() + session.scalars(select(Drain)).all()


def test_a_requeued_pilot_is_not_taken_for_its_old_worker(site):
    job_id, old = site.submit(2), site.join("7")
    (claim,) = site.start()
    site.report()
    site.workers.renew_all([Heartbeat(old, "lab", True)])
    claim.end(Outcome.STOPPED)
    site.workers.retire(old.id)
    site.pilots["7"] = "pending"
    site.wait(10)
    assert site.orders() == (0, [])
    site.pilots["7"] = "running"
    assert site.orders() == (0, [])
    site.join("7", life="-again")
    assert site.start()
    assert site.jobs.get(job_id).workers == ["7-again"]


def lose_a_pilot(site, number, saves):
    site.pilots.clear()
    site.wait(10)
    site.join(str(number))
    (claim,) = site.start()
    claim.write(1, [checkpoint(claim, number)] * saves)
    site.wait(60 + 1)
    site.report()
    site.start()


@on_sqlite
def test_lost_pilots_end_a_job_only_if_dozens_in_a_row_bring_no_checkpoint(site):
    job_id = site.submit()
    for number in range(1, 20):
        lose_a_pilot(site, number, saves=False)
    lose_a_pilot(site, 20, saves=True)
    for number in range(21, 21 + 47):
        lose_a_pilot(site, number, saves=False)
    assert site.jobs.get(job_id).state == "queued"
    lose_a_pilot(site, 100, saves=False)
    assert site.jobs.get(job_id).error["kind"] == "retries_exhausted"


def test_a_job_says_why_pilots_die_and_that_a_pool_is_silent(site):
    job_id = site.submit()
    assert site.orders(fault="paceline: command not found") == (1, [])
    assert site.jobs.get(job_id).reason.endswith("cannot start a worker: paceline: command not found")
    site.wait(SILENT_SECONDS + 1)
    site.start()
    assert site.jobs.get(job_id).reason == 'needs a worker of the pool "lab", which has stopped reporting'
    assert site.pools.listed()[0].silent


def test_a_pool_is_not_taken_for_silent_after_an_outage_of_the_service(site):
    site.submit()
    site.start()
    site.wait(120)
    with site.database.write() as session:
        session.execute(update(Round).values(ran_at=Round.ran_at - 120, served_at=Round.served_at - 120))
    site.start()
    assert site.report().start == 1


def test_a_pool_learns_what_its_workers_have_and_forgets_it_with_its_recipe(site):
    job_id = site.script(resources={"memory": "64GB"})
    assert site.orders() == (1, [])
    site.join("1", memory=32 * GB)
    assert site.orders() == (0, [])
    assert site.jobs.get(job_id).reason == "no worker or pool has 64 GB of memory (the most is 32 GB)"
    site.info = site.info.model_copy(update={"id": "restarted", "max_workers": 3})
    assert site.orders() == (0, [])
    site.info = site.info.model_copy(update={"recipe": "--mem=128G"})
    assert site.orders() == (1, [])


def test_the_newest_process_of_a_pool_wins_and_another_token_cannot_take_its_name(site):
    site.report(id="second")
    with pytest.raises(ConflictError, match="taken over"):
        site.report()
    site.tokens.create("other", [])
    with pytest.raises(ConflictError, match="another token"):
        site.report(token="other", id="third")


def test_a_token_with_projects_gets_pilots_and_jobs_only_of_those(site):
    for name in ("ours", "theirs"):
        Projects(site.database).create("admin", name)
    site.tokens.revoke("lab")
    site.tokens.create("lab", ["ours"])
    others = [site.script(), site.script(project="theirs")]
    assert site.orders() == (0, [])
    ours = site.script(project="ours")
    assert site.orders() == (1, [])
    site.join("1")
    assert [claim.job_id for claim in site.start()] == [ours]
    assert all("no worker or pool has a token for" in site.jobs.get(each).reason for each in others)


def test_a_check_knows_of_pools_and_of_requirements(site):
    def warnings(command="true", **resources):
        spec = parse_job({"command": command, "resources": resources})
        return warnings_for(site.database, site.jobs, "admin", spec, None)

    assert warnings(devices=4) == warnings(devices=0) == []
    assert "needs 5 devices and the most available is 4" in warnings(devices=5)[0]
    assert "needs 3 devices on one worker" in warnings("torchrun --standalone t.py", devices=3)[0]
    assert warnings(require={"gpu": "H100"}) == ["It would wait, as no worker or pool has the label gpu=H100."]


def test_cpus_are_dealt_to_a_jobs_ranks_and_a_worker_that_runs_no_code_gets_no_script(site):
    site.join("1", cpus=16, runs_own_code=False)
    site.script(resources={"devices": 2, "cpus": 6})
    assert not site.start()
    site.join("2", cpus=16)
    assert site.start()
    assert site.assignments[0].threads == 3


def test_an_elastic_job_that_is_shrunk_again_and_again_for_a_job_with_requirements_gets_a_rest(site):
    site.join("1")
    spec = {"trainer": "supervised", "data": "builtin:wine", "resources": {"devices": 2, "min_devices": 1}}
    elastic = site.jobs.submit("admin", parse_job(spec)).id
    site.start()
    with site.database.write() as session:
        session.execute(update(Job).values(bounces=4))
    site.script(resources={"cpus": 1})
    site.start()
    assert site.jobs.get(elastic).state == "running"
    with site.database.write() as session:
        session.execute(update(Allocation).values(placed_at=Allocation.placed_at - 32))
    site.start()
    assert site.jobs.get(elastic).state == "stopping"
