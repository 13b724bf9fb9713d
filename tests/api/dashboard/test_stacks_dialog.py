"""A running job's stacks, from its page."""

from playwright.sync_api import expect

from tests.e2e.inside.visiting import started


def test_a_running_jobs_page_shows_where_its_processes_are(page, tab, client):
    (job_id,) = started(client, env={"RANK": "3"})
    tab.visit(f"jobs/{job_id}")
    page.get_by_role("button", name="Stacks").click()
    stacks = page.get_by_role("region", name="Stacks")
    expect(stacks.get_by_text("Rank 3, process")).to_be_visible()
    expect(stacks.locator("pre")).to_have_text(["wait_for_ever <string>:8", "<module> <string>:10"])
    page.get_by_role("button", name="Close").click()
    client.cancel(job_id)
    expect(page.get_by_role("button", name="Stacks")).to_have_count(0)
