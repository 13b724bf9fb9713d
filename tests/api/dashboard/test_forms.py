"""What users type into dialogs, and how they press their buttons."""

from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from paceline import Client
from tests.api.dashboard.pages import TOO_LARGE, confirm, press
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
