"""Projects, and the administrator's pages."""

from urllib.parse import quote

from playwright.sync_api import expect

from paceline import Client
from tests.api.dashboard.pages import MARKUP, TOO_LARGE, confirm, expect_heading, fill_in, press
from tests.harness.webhook import Webhook


def test_a_job_is_renamed_tagged_and_shared_and_a_member_can_only_build_on_it(site, tab, page, user, client):
    colleague = site.client.create_user("a colleague")
    tab.visit("projects")
    page.get_by_role("button", name="New project").first.click()
    fill_in(page, "Create", Name="vision")
    press(page, "Add a member")
    fill_in(page, "Add", User="a colleague")
    job_id = client.submit(TOO_LARGE)["id"]
    tab.visit(f"jobs/{job_id}")
    press(page, "Edit")
    page.get_by_role("dialog").get_by_role("combobox").select_option("vision")
    fill_in(page, "Save", Name="renamed", Tags=f"a, {MARKUP}")
    expect_heading(page, "renamed")
    assert [client.job(job_id)[key] for key in ("project", "tags")] == ["vision", ["a", MARKUP]]
    client.submit(TOO_LARGE)
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator("tbody tr")).to_have_count(1)

    with Client(site.url, colleague["token"]) as other:
        theirs = other.submit(TOO_LARGE | {"project": "vision"})["id"]
    tab.visit(f"jobs/{theirs}")
    expect(page.locator(".heading .actions > *")).to_have_text(["Clone"])
    tab.visit("projects")
    press(page, "Remove")
    confirm(page, "End it")
    expect(page.get_by_role("listitem")).to_have_count(1)
    assert client.project("vision")["members"] == [user["name"]]
    tab.visit("users")
    expect_heading(page, "Not for you")


def test_the_administrator_makes_limits_and_disables_a_user_and_tests_a_channel(site, tab):
    page = tab.page
    page.goto(f"{tab.url}/#token={quote(site.token)}")
    page.get_by_role("link", name="Users").click()
    press(page, "New user")
    for label, text in {"Name": "Zoë Ruiz", "Storage": "1234567"}.items():
        page.get_by_label(label).fill(text)
    press(page, "Create")
    token = page.get_by_label("Token").and_(page.get_by_role("textbox")).input_value()
    confirm(page, "Done")
    row = page.get_by_role("row").filter(has_text="Zoë Ruiz")
    press(row, "Limits")
    fill_in(page, "Save", Devices="3")
    expect(row).to_contain_text("0 of 3")
    with Client(site.url, token) as made:
        assert made.me()["limits"] == {"devices": 3, "queued_jobs": None, "stored_bytes": 1234567, "priority": None}
    press(row, "Disable")
    expect(row).to_contain_text("Disabled")

    with Webhook().up() as hook:
        page.get_by_role("link", name="Channels").click()
        press(page, "New channel")
        fill_in(page, "Create", Name="runs", URL=hook.url)
        press(page, "Test")
        expect(page.get_by_text("Delivered to runs.")).to_be_visible()
    assert len(hook.received) == 1
