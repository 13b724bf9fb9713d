"""Worker tokens, pools, labels and usage."""

import shlex
from datetime import datetime
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from paceline.settings import Settings
from paceline_control.store.database import Database
from paceline_control.store.models import Stint
from tests.api.dashboard.browser import BROWSER, Tab
from tests.api.dashboard.pages import MARKUP, confirm, expect_heading, press, saved
from tests.harness.compose import program
from tests.harness.processes import Process, clean_environment
from tests.harness.services import Embedded, http_client


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Of its own, as a pool changes why other tests' jobs wait."""
    program(BROWSER)
    with Embedded(tmp_path_factory.mktemp("fleet"), "--devices", 1, PACELINE_ALLOW_USER_CODE=True) as service:
        yield service


def test_a_machine_joins_with_the_command_that_is_shown_once_and_is_cut_off_by_a_revoke(site, tab, tmp_path):
    site.client.create_project("vision")
    page = tab.page
    page.goto(f"{tab.url}/#token={quote(site.token)}")
    page.get_by_role("link", name="Workers").click()
    page.get_by_role("link", name="Worker tokens").click()
    press(page, "New token")
    page.get_by_label("Name").fill("lab")
    page.get_by_label("vision").check()
    press(page, "Create")
    words = shlex.split(page.get_by_label("Run this on the machine").input_value().replace("\\\n", ""))
    confirm(page, "Done")
    given = dict(word.split("=", 1) for word in words[:2])
    assert given["PACELINE_WORKER_TOKEN"] not in page.content()

    command = [program(words[2]), *words[3:], "--name", "box", "--devices", 1, "--label", f"site={MARKUP}"]
    worker = Process(command, clean_environment(PACELINE_HOME=tmp_path, **given), tmp_path / "log").start()
    try:
        resources = {"devices": 0, "cpus": 1, "memory": "1GB", "require": {"site": [MARKUP, "b"]}}
        site.client.submit({"name": "nap", "command": "sleep 600", "project": "vision", "resources": resources})
        tab.visit("workers")
        card = page.get_by_role("region", name="box")
        expect(card.get_by_text(f"site={MARKUP}")).to_be_visible()
        expect(card).to_contain_text("joined with the token lab")
        card.get_by_role("link", name="nap").click()
        expect(page.get_by_text(f"needs site={MARKUP} or b, 1 core, 1 GB of memory")).to_be_visible()

        tab.visit("workers/tokens")
        expect(page.get_by_role("row").filter(has_text="lab")).to_contain_text("vision")
        press(page, "Revoke")
        expect(page.get_by_role("dialog")).to_contain_text("This cuts off 1 worker")
        confirm(page, "Keep it")
        assert len(site.client.worker_tokens()) == 1
        press(page, "Revoke")
        confirm(page, "Revoke")
        expect_heading(page, "No worker tokens yet")
        assert "box" not in [each["name"] for each in site.client.workers()]
    finally:
        worker.kill()


def test_a_user_sees_a_pools_pending_workers_and_its_fault_and_no_tokens(site, tab, page):
    pool = {"id": "p", "name": "a100", "backend": "slurm", "max_workers": 4, "devices": 8, "labels": {"gpu": "A100"}}
    report = {"pool": pool, "pilots": [{"id": "4711", "state": "pending", "detail": "Priority"}], "fault": MARKUP}
    with http_client(site.url, site.client.create_worker_token("cluster")["token"]) as http:
        http.post("/v1/pools/reports", json=report).raise_for_status()
    tab.visit("workers")
    card = page.get_by_role("region", name="Pool a100")
    for text in ("0 running, 1 pending, at most 4", "8 devices", "gpu=A100", "4711", "Pending: Priority", MARKUP):
        expect(card).to_contain_text(text)
    expect(page.get_by_role("link", name="Worker tokens")).to_have_count(0)
    tab.visit("workers/tokens")
    expect_heading(page, "Not for you")


def test_usage_is_for_whole_days_in_the_browsers_zone_and_downloads_as_it_is_shown(site, browser, user):
    database = Database(Settings(home=site.home).database)
    start = datetime.fromisoformat("2026-02-28T12:00Z").timestamp()  # three hours before March begins in Tokyo
    with database.write() as session:
        for owner, project, devices in ((user["name"], MARKUP, 2), (user["name"], None, 1), ("admin", None, 8)):
            held = {"device": "cpu", "devices": devices, "began_at": start, "ended_at": start + 40 * 3600}
            session.add(Stint(job_id=f"job-{devices}", worker_id="w", owner=owner, project=project, **held))
    database.engine.dispose()
    with browser.new_context(timezone_id="Asia/Tokyo") as context:
        page = (tab := Tab(context, site.url)).page
        page.clock.set_fixed_time("2026-03-31T20:00Z")  # April in Tokyo
        page.goto(f"{tab.url}/#token={quote(user['token'])}")
        page.get_by_role("link", name="Usage").click()
        expect(page.get_by_role("cell")).to_have_text([user["name"], "120.00", "2", ""])
        press(page, "This month")
        expect_heading(page, "No job ran in this period")
        press(page, "Last month")
        expect(page.get_by_role("cell", name="111.00")).to_be_visible()
        page.get_by_label("To", exact=True).fill("2026-03-01")
        page.get_by_label("Project").check()
        page.get_by_label("User").uncheck()
        page.reload()
        expect(page.get_by_role("cell")).to_have_text([MARKUP, "48.00", "1", "", "No project", "24.00", "1", ""])
        lines = saved(page, page.get_by_role("button", name="Download CSV")).read_text().splitlines()
        assert lines == ["project,device_hours,jobs", f"{MARKUP},48.000000,1", ",24.000000,1"]
        assert tab.faults() == []
