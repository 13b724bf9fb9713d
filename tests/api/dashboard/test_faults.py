"""The dashboard on a real cluster, when a worker or the API goes away."""

import re
import signal
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.api.dashboard.browser import Tab
from tests.api.dashboard.pages import expect_heading, expect_state, press
from tests.e2e.specs import WINE, held_job
from tests.harness.processes import until
from tests.harness.results import succeed


@pytest.fixture
def tab(browser, cluster):
    with browser.new_context() as context:
        opened = Tab(context, cluster.apis[0].url)
        opened.page.goto(f"{opened.url}/#token={quote(cluster.token)}")
        expect_heading(opened.page, "Jobs")
        yield opened
        assert opened.faults() == []


def test_a_killed_worker_shows_as_lost_with_its_job_and_a_drain_outlasts_its_restart(tab, cluster, tmp_path):
    page, client = tab.page, cluster.client
    job, script = held_job(client, tmp_path)
    (name,) = job["workers"]
    tab.visit("workers")
    card = page.get_by_role("region", name=name)
    expect(card).to_contain_text("Ready")
    cluster.workers[name].kill()

    expect(card).to_contain_text(re.compile(r"Lost.*Last seen .*\d\d:\d\d:\d\d"))
    succeed(client, job["id"])
    expect(card.get_by_role("link", name=script.name)).to_be_visible()
    (lost,) = (
        each for each in client.workers(include_lost=True) if each not in client.workers() and each["name"] == name
    )
    assert (lost["state"], lost["last_seen"], lost["jobs"][0]["job_id"]) == ("lost", lost["seen_at"], job["id"])
    try:
        press(card, "Drain")
        expect(card).to_contain_text("It takes no new jobs")
        cluster.await_workers()
        expect(card).to_contain_text("Drained")
        assert sorted(each["state"] for each in client.workers(include_lost=True)) == ["draining", "ready"]
        press(card, "Undrain")
        expect(card).to_contain_text("Ready")
    finally:
        client.undrain(name)


@pytest.mark.thorough
def test_a_hang_is_noticed_and_pages_recover_by_themselves_from_it_and_from_a_restart(tab, cluster):
    page, client, api, tab.outage = tab.page, cluster.client, cluster.apis[0], True
    jobs = [client.submit(WINE | {"resources": {"devices": 9}})["id"] for _ in range(2)]
    notice = page.get_by_text("The service is not answering")
    tab.visit(f"jobs/{jobs[0]}")
    expect_state(page, "Queued")
    api.signal_all(signal.SIGSTOP)
    try:
        expect(notice).to_be_visible(timeout=15_000)
    finally:
        api.signal_all(signal.SIGCONT)
    client.cancel(jobs[0])
    expect_state(page, "Cancelled")
    expect(notice).to_be_hidden()

    api.kill()
    tab.visit(f"compare?jobs={','.join(jobs)}")
    expect(notice).to_be_visible()
    api.start()
    expect(page.get_by_role("table", name="The jobs side by side")).to_contain_text("Cancelled")
    expect(notice).to_be_hidden()
    until(api.healthy)
