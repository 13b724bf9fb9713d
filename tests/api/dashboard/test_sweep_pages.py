"""A sweep in the list and on its page. Its trials are scripts, which start quickly."""

import os

from playwright.sync_api import expect

from tests.api.dashboard.pages import TOO_LARGE, chart, confirm, expect_heading, expect_state, fill_in, press
from tests.harness.processes import clean_environment
from tests.harness.services import paceline

ECHOES = {
    "name": "echoes",
    "command": "echo loss $X",
    "metrics": {"loss": r"loss (\S+)"},
    "sweep": {"parameters": {"env.X": [3, 1, 2]}, "search": "grid", "metric": "loss"},
}


def test_a_sweep_that_cannot_be_placed_is_listed_as_queued_with_the_reason(site, tab, page, user, client):
    site.client.change_user(user["name"], queued_jobs=0)
    client.submit(TOO_LARGE | {"name": "stuck", "sweep": {"parameters": {"seed": [1]}, "trials": 1}})
    tab.visit("jobs?state=queued")
    row = page.locator("tbody tr")
    expect(row).to_contain_text("queued_jobs limit of 0")
    assert client.jobs() == []
    site.client.change_user(user["name"], queued_jobs=None)
    expect(row).to_contain_text("needs 4 devices")
    page.get_by_role("link", name="stuck").click()
    expect_state(page, "Queued")
    expect(page.locator(".notice")).to_contain_text("Cancel it and clone it with 2 or fewer")
    expect(page.get_by_role("table", name="Trials").locator(".badge")).to_have_text("Queued")


def test_a_sweep_is_found_keeps_its_sort_and_asks_before_its_winner_is_deleted(site, tab, page, client):
    sweep = client.wait(client.submit(ECHOES)["id"], 120)
    tab.visit(f"sweeps/{sweep['id']}")
    press(page, "Edit")
    fill_in(page, "Save", Name="renamed", Tags="grid")
    for query in ("search=renamed", f"search={sweep['id'][8:16]}", "state=succeeded", "tag=grid", "kind=sweep"):
        tab.visit("projects")
        expect_heading(page, "Projects")
        tab.visit(f"jobs?{query}")
        expect(page.locator("tbody a.name")).to_have_text(["renamed"])

    page.get_by_role("link", name="renamed").click()
    table = page.get_by_role("table", name="Trials")
    values, winner = table.locator("td:nth-child(3)"), f"Trial {sweep['best_trial']}"
    expect(values).to_have_text(["1", "2", "3"])
    expect(chart(page, "env.X").locator("text[text-anchor=middle]")).to_have_text(["1", "2", "3"])
    page.set_viewport_size({"width": 360, "height": 740})
    assert values.first.evaluate("(cell) => cell.getBoundingClientRect().right <= innerWidth")
    assert chart(page, "Parallel coordinates").locator("text.title").first.bounding_box()["height"] > 10
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    press(table, "loss")
    expect(values).to_have_text(["3", "2", "1"])
    table.get_by_role("link", name=winner).click()
    expect(page.get_by_role("link", name="its sweep")).to_be_visible()
    page.go_back()
    expect(values).to_have_text(["3", "2", "1"])

    keyboard, terminal = os.openpty()
    with os.fdopen(keyboard, "wb", buffering=0) as typed, os.fdopen(terminal, "rb") as stdin:
        typed.write(b"n\n")
        service = clean_environment(PACELINE_URL=site.url, PACELINE_TOKEN=site.token)
        asked = paceline("delete", sweep["best_job"], environment=service, check=False, stdin=stdin)
    assert (asked.returncode, "is the winner of" in asked.stderr) == (1, True)

    table.get_by_role("link", name=winner).click()
    expect(page.get_by_role("link", name="its sweep")).to_be_visible()
    press(page, "Delete")
    expect(page.get_by_role("dialog")).to_contain_text("It is the winner, so the sweep will have no model")
    confirm(page, "Delete")
    expect(page.get_by_text(f"{winner} (deleted)")).to_have_count(2)
