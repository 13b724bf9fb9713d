"""What users type into dialogs, and how they press their buttons."""

from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from paceline import Client
from tests.api.dashboard.pages import TOO_LARGE, confirm, fill_in, press
from tests.harness.webhook import Webhook


@pytest.fixture
def admin_page(site, tab):
    tab.page.goto(f"{tab.url}/#token={quote(site.token)}")
    expect(tab.page.get_by_role("link", name="Users")).to_be_visible()
    return tab.page


def held(page, address):
    """The requests to this address, which wait until the test lets them go on."""
    routes = []
    page.route(address, lambda route: routes.append(route))
    return routes


def expect_refusal(page, confirmation, words, **fields):
    dialog = page.get_by_role("dialog")
    for label, text in fields.items():
        dialog.get_by_label(label).fill(text)
    press(dialog, confirmation)
    expect(dialog.get_by_role("alert")).to_contain_text(words)


def test_an_amount_is_saved_as_it_was_meant_or_refused_in_plain_words(site, tab, admin_page, user, client):
    page, tab.refusals = admin_page, {422}
    tab.visit("users")
    press(page.get_by_role("row").filter(has=page.get_by_text(user["name"], exact=True)), "Limits")
    expect_refusal(page, "Save", "Storage: must have no comma", Storage="1,000 GB")
    expect_refusal(page, "Save", "Storage: needs its unit, as in 50 GB", Storage="50")
    expect_refusal(page, "Save", "Storage: must have no comma", Storage="2,5GB")
    assert client.me()["limits"]["stored_bytes"] is None
    fill_in(page, "Save", Storage="2.5GB")
    assert client.me()["limits"]["stored_bytes"] == 2_500_000_000

    job_id = client.pause(client.submit(TOO_LARGE)["id"])["id"]
    tab.visit(f"jobs/{job_id}")
    press(page, "Resume")
    page.get_by_role("dialog").get_by_label("Epochs").clear()
    page.keyboard.type("2,5")
    expect_refusal(page, "Resume", "Epochs: must be a number, written with a decimal point")
    fill_in(page, "Resume", Epochs="2.5")
    assert client.job(job_id)["spec"]["epochs"] == 2.5


def test_a_name_that_is_taken_or_cannot_be_one_is_refused_with_the_rule(site, tab, admin_page):
    page, tab.refusals, rule = admin_page, {409, 422}, "must begin with a letter or a digit"
    before = site.client.create_channel("taken", Webhook().url)
    tab.visit("channels")
    press(page, "New channel")
    for name in (" ", "a/b", ".."):
        expect_refusal(page, "Create", f"Name: {rule}", Name=name, URL=Webhook().url)
    expect_refusal(page, "Create", 'There is already a channel "taken"', Name="taken")
    assert before in site.client.channels()
    site.client.delete_channel("taken")

    site.client.create_project("named")
    tab.visit("projects")
    press(page.get_by_role("region", name="named", exact=True), "Add a member")
    for name in (" ", "a/b", ".", ".."):
        expect_refusal(page, "Add", f"User: {rule}", User=name)
    site.client.delete_project("named")


def test_a_button_acts_once_for_a_double_click_and_shows_that_it_is_at_work(site, tab, admin_page, client):
    page = admin_page
    with Webhook().up() as hook:
        site.client.set_channel("twice", hook.url)
        tab.visit("channels")
        test = page.get_by_role("row").filter(has_text="twice").get_by_role("button", name="Test")
        tests = held(page, "**/twice/test")
        test.dblclick()
        expect(test).to_have_attribute("aria-busy", "true")
        test.press("Enter")
        tests[0].continue_()
        expect(page.get_by_text("Delivered to twice.")).to_be_visible()
        expect(test).not_to_have_attribute("aria-busy", "true")
        test.dispatch_event("click", {"detail": 2})  # the second of a double click, after quick work
        site.client.delete_channel("twice")
        tab.visit(f"jobs/{client.submit(TOO_LARGE)['id']}")
    page.get_by_role("button", name="Edit").dblclick()
    confirm(page, "Cancel")
    assert len(tests) == len(hook.received) == 1


def test_a_token_that_is_being_replaced_cannot_be_kept_and_is_shown_even_after_escape(site, tab, admin_page):
    page, name = admin_page, site.client.create_user("impatient")["name"]
    tab.visit("users")
    replacing = held(page, "**/token")
    press(page.get_by_role("row").filter(has_text=name), "New token")
    press(page, "Replace it")
    expect(page.get_by_role("button", name="Keep it")).to_be_disabled()
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_have_count(0)
    replacing[0].continue_()
    with Client(site.url, page.get_by_role("textbox", name="Token").input_value()) as renewed:
        assert renewed.me()["name"] == name
