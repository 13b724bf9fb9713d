"""By default, no user's job ranks above another's."""

import pytest

from paceline.settings import Settings
from paceline.spec import JobChanges, parse_job
from paceline.states import Outcome
from paceline_control.scheduler.rounds import place
from paceline_control.services import Services
from paceline_control.store.models import Event
from paceline_control.store.pages import Window
from paceline_control.sweeps.driver import advance
from paceline_migrations import upgrade
from tests.api.acting import WINE, Running


@pytest.fixture
def team(database_url, tmp_path):
    service = Services(Settings(home=tmp_path, database_url=database_url, allow_user_code=True), timers=False)
    upgrade(service.database)
    for name in ("ada", "bob"):
        service.users.create(name, {})
    yield service
    service.database.engine.dispose()


def submit(service, owner, **more):
    return service.jobs.submit(owner, parse_job(WINE | more)).id


def state_after_a_round(service, job_id):
    place(service.database)
    return service.jobs.get(job_id).state


def test_a_high_priority_preempts_nobody_by_a_job_a_resume_or_a_sweep_until_it_is_allowed(team):
    hers = submit(team, "ada")
    Running(team)
    his = submit(team, "bob", priority=1_000_000)
    assert "counts as 0" in team.jobs.history(his, Event.number, Window()).items[-1].message
    assert state_after_a_round(team, hers) == "running"
    team.jobs.pause(his)
    team.jobs.resume(his, JobChanges())
    team.sweeps.submit("bob", WINE | {"sweep": {"parameters": {"priority": [5, 6]}, "search": "grid"}})
    while advance(team.database, team.jobs):
        pass
    assert len(team.jobs.page("bob", Window(), state="queued").items) == 3
    assert state_after_a_round(team, hers) == "running"

    team.users.change("bob", None, {"priority": 1})
    assert state_after_a_round(team, hers) == "stopping"


def test_a_lower_limit_holds_for_jobs_that_are_already_queued_or_running(team):
    team.users.change("bob", None, {"priority": 9})
    running = submit(team, "bob", priority=9)
    attempt = Running(team)
    submit(team, "bob", priority=9)
    team.users.change("bob", None, {"priority": None})
    urgent = submit(team, "admin", priority=1)
    assert state_after_a_round(team, running) == "stopping"
    attempt.claim.end(Outcome.STOPPED)
    assert state_after_a_round(team, urgent) == "running"
