"""Device-hours, on a database whose clock the test moves."""

import csv
import io
import json
import time
from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sqlalchemy import delete, update
from typer.testing import CliRunner

from paceline.plane.interface import Ticket, WorkerInfo
from paceline.states import Outcome
from paceline.usage import PeriodError, period
from paceline_cli.main import app
from paceline_control.plane import StorePlane
from paceline_control.scheduler.rounds import place
from paceline_control.store.accounts import usage
from paceline_control.store.models import Stint, Worker
from paceline_control.sweeps.driver import advance
from tests.api.acting import WINE, Running, on_sqlite, post

HOUR = 3600
MARCH = datetime(2026, 3, 1, tzinfo=UTC).timestamp()


def pass_hours(backend, hours, answering=True):
    with backend.database.write() as session:
        back = hours * HOUR
        session.execute(update(Stint).values(began_at=Stint.began_at - back, ended_at=Stint.ended_at - back))
        if not answering:
            session.execute(update(Worker).values(seen_at=Worker.seen_at - back, lease_until=Worker.lease_until - back))


def hours(client, by="user", **more):
    """To a tenth of an hour, so that the time that the test takes plays no part."""
    items = client.get("/v1/usage", params={"by": by, **more}).raise_for_status().json()["items"]
    return [
        (*(each[name] for name in by.split(",")), round(each["device_seconds"] / HOUR, 1), each["jobs"])
        for each in items
    ]


def record(backend, *stints):
    """Each is a job, its project, its devices, and the hours since the start of March 2026 from and to which it ran."""
    with backend.database.write() as session:
        session.execute(delete(Stint))
        for job, project, devices, began, ended in stints:
            times = {"began_at": MARCH + began * HOUR, "ended_at": MARCH + ended * HOUR}
            names = {"job_id": job, "worker_id": "w", "owner": "ada", "project": project, "device": "cpu"}
            session.add(Stint(**names, devices=devices, **times))


def test_a_job_counts_while_it_runs_with_the_devices_of_each_attempt_and_after_it_is_deleted(backend, http, ada):
    job_id = post(ada, resources={"devices": 4, "min_devices": 1}, batch_size=8)
    assert hours(ada) == []
    first = Running(backend, devices=4)
    first.plane.claim(first.ticket)  # its answer was lost
    pass_hours(backend, 2)
    assert hours(ada) == [("ada", 8, 1)]
    first.claim.end(Outcome.STOPPED)
    pass_hours(backend, 5)
    second = Running(backend, devices=1)
    pass_hours(backend, 3)
    second.claim.end(Outcome.FINISHED)
    pass_hours(backend, 10)
    assert hours(ada, since="12h") == [("ada", 2, 1)]
    ada.delete(f"/v1/jobs/{job_id}").raise_for_status()
    http.patch("/v1/users/ada", json={"disabled": True}).raise_for_status()
    assert hours(http, "user,project,device") == [("ada", None, "cpu", 11, 1)]


def test_a_lost_worker_counts_until_it_was_last_heard_and_one_that_never_claimed_does_not_count(backend, ada):
    job_id = post(ada)
    Running(backend)
    pass_hours(backend, 1)
    pass_hours(backend, 48, answering=False)
    assert hours(ada) == [("ada", 1, 1)]
    place(backend.database)
    assert ada.get(f"/v1/jobs/{job_id}").json()["state"] == "queued"
    backend.workers.register(WorkerInfo("deaf", "deaf", "cpu", 1, "p", 1, 60))
    assert place(backend.database)
    pass_hours(backend, 7)
    assert (hours(ada), hours(ada, since="1d")) == ([("ada", 1, 1)], [])


def test_a_gang_is_one_job_and_each_of_its_workers_counts_for_as_long_as_it_takes_part(backend, ada):
    post(ada, resources={"devices": 3})
    for name, devices in (("one", 1), ("two", 2)):
        backend.workers.register(WorkerInfo(name, name, "cuda", devices, "NVIDIA H100 with torch 2.13", 1, 60))
    plane, tickets = StorePlane(backend), sorted(Ticket.new(*each) for each in place(backend.database))
    for ticket in tickets:
        plane.claim(ticket)
    for ticket in tickets:
        pass_hours(backend, 1)
        plane.end(ticket, Outcome.FINISHED, None, None)
    assert hours(ada, "device") == [("NVIDIA H100", 1 + 2 * 2, 1)]


def test_hours_stay_with_the_project_of_their_time_and_only_its_members_see_them(backend, http, ada, user):
    bob, cy = user("bob"), user("cy")
    ada.post("/v1/projects", json={"name": "team"}).raise_for_status()
    ada.put("/v1/projects/team/members/bob").raise_for_status()
    job_id = post(ada)
    job = Running(backend)
    pass_hours(backend, 1)
    ada.patch(f"/v1/jobs/{job_id}", json={"project": "team"}).raise_for_status()
    assert [each[:2] for each in hours(bob, "user,project")] == [("ada", "team")]
    assert hours(cy) == []
    ada.delete("/v1/projects/team").raise_for_status()
    cy.post("/v1/projects", json={"name": "team"}).raise_for_status()
    assert hours(bob) == hours(cy) == []
    pass_hours(backend, 2)
    job.claim.end(Outcome.FINISHED)
    assert hours(ada, "project") == hours(http, "project") == [("team", 2, 1), (None, 1, 1)]
    assert hours(ada) == [("ada", 3, 1)]


def test_a_sweeps_running_trial_follows_it_into_a_project(backend, ada):
    ada.post("/v1/projects", json={"name": "team"}).raise_for_status()
    sweep = ada.post("/v1/sweeps", json=WINE | {"sweep": {"parameters": {"seed": [1]}}}).json()["id"]
    while advance(backend.database, backend.jobs):
        pass
    Running(backend)
    pass_hours(backend, 1)
    ada.patch(f"/v1/sweeps/{sweep}", json={"project": "team"}).raise_for_status()
    pass_hours(backend, 2)
    assert hours(ada, "project") == [("team", 2, 1), (None, 1, 1)]


ENDS = st.lists(st.integers(0, 12), min_size=2, max_size=2, unique=True).map(sorted)


@settings(max_examples=30, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from(["p", None]), st.integers(0, 8), ENDS)), ENDS)
def test_a_period_has_the_hours_that_lie_in_it(backend, stints, ends):
    record(backend, *((*each[:3], *each[3]) for each in stints))
    by_hour = [(job, project, size) for hour in range(*ends) for job, project, size, (a, b) in stints if a <= hour < b]
    expected = {
        name: (sum(n for _, p, n in by_hour if p == name) * HOUR, len({job for job, p, _ in by_hour if p == name}))
        for _, name, _ in by_hour
    }
    found = usage.totals(backend.database, "admin", ["project"], *(MARCH + each * HOUR for each in ends))
    assert {each["project"]: (each["device_seconds"], each["jobs"]) for each in found} == expected


@pytest.fixture
def in_tokyo(monkeypatch):
    monkeypatch.setenv("TZ", "JST-9")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


@on_sqlite
def test_the_command_reads_dates_in_its_machines_zone_and_the_api_in_utc(backend, http, in_tokyo):
    record(backend, ("a", "=cmd|calc", 2, -24, 24), ("b", None, 1, 20, 30))

    def run(*words):
        environment = {"PACELINE_URL": str(http.base_url), "PACELINE_TOKEN": "the-token"}
        return CliRunner().invoke(app, ["usage", *words], env=environment, catch_exceptions=False)

    done = run("--since", "1 March 2026", "--by", "User, project")
    assert done.stderr == "From 2026-03-01 00:00 JST to now.\n"
    assert [line.split() for line in done.stdout.splitlines()] == [
        ["user", "project", "device-hours", "jobs"],
        ["ada", "=cmd|calc", "66.00", "1"],
        ["ada", "(none)", "10.00", "1"],
        ["total", "76.00"],
    ]
    assert json.loads(run("--until", "2026-03-01", "--json").stdout) == [
        {"user": "ada", "device_seconds": 2 * 39 * HOUR, "jobs": 1}
    ]
    assert hours(http, since="2026-03-01", until="2026-03-01") == [("ada", 48 + 4, 2)]
    rows = [["project", "device_hours", "jobs"], ["'=cmd|calc", "96.000000", "1"], ["", "10.000000", "1"]]
    for text in (run("--by", "project", "--csv").stdout, http.get("/v1/usage?by=project&format=csv").text):
        assert list(csv.reader(io.StringIO(text))) == rows
    for query, fault in (
        ("by=usr", 'did you mean "user"'),
        ("since=soon", "is no date"),
        ("since=1d&until=2d", "before"),
    ):
        assert (refusal := http.get(f"/v1/usage?{query}")).status_code == 422
        assert fault in refusal.json()["detail"]


BERLIN = ZoneInfo("Europe/Berlin")
SPELLINGS = {
    ("2026-03-28 23:00", "2026-03-29 22:00"): [  # the clocks go forward on that day
        *("2026-03-29", " 2026/3/29 ", "20260329", "29.03.2026", "3/29/2026", "29 March 2026", "MAR 29, 2026"),
        *("29-Mar-2026", date(2026, 3, 29)),
    ],
    ("2026-01-31 23:00", "2026-02-28 23:00"): ["2026-02", "2/2026", "february 2026", "Feb 2026"],
    ("2026-11-30 23:00", "2026-12-31 23:00"): ["2026-12"],
    ("2023-12-31 23:00", "2024-12-31 23:00"): ["2024"],
    ("2026-03-02 23:00", "2026-03-03 23:00"): ["3/3/2026"],
    ("2026-07-01 12:00", "2026-07-01 12:00"): [
        *("2026-07-01 14:00", "2026/07/01 14:00:00", "2026-07-01t12:00z", "2026-07-01T08:00-04:00"),
        datetime(2026, 7, 1, 14),
    ],
}


@pytest.mark.parametrize(("ends", "typed"), [(ends, each) for ends, many in SPELLINGS.items() for each in many])
def test_a_date_is_read_however_it_is_typed(ends, typed):
    assert period(typed, typed, BERLIN) == tuple(datetime.fromisoformat(f"{each}Z") for each in ends)


def test_words_count_from_now():
    start, end = period("2 weeks ago", "now")
    assert (end - start).days == 14
    start, end = period("Yesterday", "today", UTC)
    assert (start.hour, start.minute, (end - start).days) == (0, 0, 2)
    start, end = period("last month", "last-month", UTC)
    assert (start.day, end.day, start.month % 12 + 1) == (1, 1, end.month)
    assert end == period("this month", None, UTC)[0]


@pytest.mark.parametrize(
    ("typed", "fault"),
    [("3/4/2026", "the day or the month first")]
    + [(each, "is no date") for each in ("2026-02-30", "3/4/26", "March", "14:00", "9999", "0001-01-01", "nan", "7m")],
)
def test_a_date_that_is_in_doubt_is_refused(typed, fault):
    with pytest.raises(PeriodError, match=f"since: .*{fault}"):
        period(typed, None, BERLIN)
