import itertools
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from paceline import Client
from tests.api.dashboard.browser import BROWSER, PATIENCE_MS, Tab, chromium
from tests.harness import images
from tests.harness.compose import program
from tests.harness.services import HOOKS, Embedded, assert_nothing_is_left

expect.set_options(timeout=PATIENCE_MS)

_numbers = itertools.count()


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session, as Playwright holds this thread's event loop while it runs."""
    with chromium() as started:
        yield started


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """`paceline up`, with two devices. It starts only where there is a browser."""
    program(BROWSER)
    settings = {"PYTHONPATH": HOOKS, "PACELINE_MAX_STREAMS": 4, "PACELINE_ALLOW_USER_CODE": True, "PATH": images.PATH}
    settings["HF_HUB_OFFLINE"] = 1  # the editor checks the examples that name a model of the Hub
    with Embedded(tmp_path_factory.mktemp("site"), "--devices", 2, "--accelerator", "cpu", **settings) as service:
        yield service


@pytest.fixture
def user(site):
    """A new user, who has nothing yet."""
    return site.client.create_user(f"user-{next(_numbers)}")


@pytest.fixture
def client(site, user):
    with Client(site.url, user["token"]) as own:
        yield own
    assert_nothing_is_left(site.client, [site.process])


@pytest.fixture
def tab(browser, site, client):
    """Every test fails on an error in the console, a breach of the policy, or a request to another host."""
    with browser.new_context() as context:
        opened = Tab(context, site.url)
        yield opened
        assert opened.faults() == []


@pytest.fixture
def page(tab, user):
    """Signed in by a link, as `paceline up` prints one."""
    tab.page.goto(f"{tab.url}/#token={quote(user['token'])}")
    expect(tab.page.get_by_role("button", name=user["name"])).to_be_visible()
    return tab.page
