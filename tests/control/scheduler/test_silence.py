"""Whose silence ends a token worker's lease. The rounds here run on a clock that the test moves."""

import pytest
from sqlalchemy import select, update

from paceline.plane.interface import Ticket, WorkerInfo
from paceline.plane.pools import PoolInfo, PoolReport
from paceline.settings import Settings
from paceline.spec import parse_job
from paceline_control.scheduler import rounds
from paceline_control.scheduler.rounds import place
from paceline_control.services import Services
from paceline_control.store.models import Allocation, Pool, Round, Worker
from paceline_control.store.queue.attempts import Claim
from paceline_control.store.workers import Heartbeat
from tests.api.acting import WINE

TICK = 3


class Site:
    def __init__(self, services):
        self.services, self.infos = services, {}
        services.worker_tokens.create("lab", [])

    def busy(self, name, claimed=True, **spec):
        """The id of the job that a new token worker holds."""
        info = self.infos[name] = WorkerInfo(f"id-{name}", name, "cpu", 1, "p", 1, 15, labels={"name": name})
        self.services.workers.register(info, "lab")
        job_id = self.services.jobs.submit("admin", parse_job(WINE | spec)).id
        place(self.services.database)
        if claimed:
            Claim(self.services.database, Ticket.new(info.id, job_id, 1)).take()
        return job_id

    def direct(self):
        self.infos["direct"] = WorkerInfo("id-direct", "direct", "cpu", 2, "p", 1, 15)
        self.services.workers.register(self.infos["direct"])

    def live(self, seconds, heard=(), in_api=True):
        """Returns the names of the token workers that still hold their jobs."""
        database = self.services.database
        for _ in range(seconds // TICK):
            with database.write() as session:
                session.execute(update(Round).values(ran_at=Round.ran_at - TICK, served_at=Round.served_at - TICK))
                session.execute(update(Pool).values(seen_at=Pool.seen_at - TICK))
                session.execute(update(Allocation).values(placed_at=Allocation.placed_at - TICK))
                earlier = {"seen_at": Worker.seen_at - TICK, "lease_until": Worker.lease_until - TICK}
                session.execute(update(Worker).values(earlier))
            self.services.workers.renew_all([Heartbeat(self.infos[name], "lab", False) for name in heard])
            if "direct" in self.infos:
                self.services.workers.renew(self.infos["direct"], draining=False)
            place(database, in_api=in_api)
        with database.read() as session:
            return set(session.scalars(select(Worker.name).join(Allocation).where(Worker.token == "lab")))


@pytest.fixture
def site(database_url, tmp_path, monkeypatch):
    monkeypatch.setattr(rounds, "GAP_SECONDS", 8)  # so that a tick is not taken for an outage
    services = Services(Settings(home=tmp_path, database_url=database_url), timers=False)
    yield Site(services)
    services.database.engine.dispose()


def test_two_minutes_cut_off_from_all_workers_end_no_lease_though_some_are_slow_to_come_back(site):
    site.busy("a"), site.busy("b"), site.busy("dead"), site.direct()
    assert site.live(120) == site.live(3, heard="a") == {"a", "b", "dead"}
    assert site.live(9, heard="ab") == {"a", "b"}


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
class TestOnSqlite:
    def test_while_others_are_heard_a_lease_lapses_on_time(self, site):
        site.busy("a"), site.busy("b")
        assert (site.live(6, heard="a"), site.live(12, heard="a")) == ({"a", "b"}, {"a"})

    def test_while_no_api_runs_other_workers_rounds_end_no_lease(self, site):
        site.busy("a"), site.direct()
        assert site.live(30, in_api=False) == site.live(3) == {"a"}
        assert site.live(15) == set()

    def test_a_lone_worker_is_waited_for_only_if_no_other_can_do_its_job_and_not_for_ever(self, site):
        site.busy("a", resources={"require": {"name": "a"}}), site.direct()
        assert (site.live(120), site.live(72)) == ({"a"}, set())

    def test_a_pool_that_has_fallen_silent_with_its_only_worker_is_no_reason_to_give_that_up(self, site):
        site.busy("a")
        pool = PoolInfo(id="1", name="pool", backend="command", max_workers=2, devices=1, accelerator="cpu")
        site.services.pools.report(PoolReport(pool=pool, pilots=[]), "lab")
        assert site.live(24) == {"a"}

    def test_an_offer_that_its_worker_has_heard_waits_longer_for_its_claim_than_one_to_a_silent_worker(self, site):
        jobs = [site.busy(name, claimed=False) for name in "ab"]
        assert site.live(9, heard="a") == {"a"}
        assert [site.services.jobs.get(each).attempt for each in jobs] == [1, 1]
        assert [site.services.jobs.get(each).state for each in jobs] == ["running", "queued"]
