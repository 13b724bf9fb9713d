"""Debian's Chromium, driven by Playwright, which reaches nothing but the loopback address."""

import re
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.harness.compose import program
from tests.harness.processes import clean_environment

BROWSER = "chromium-headless-shell"
"""The whole browser draws a window of its own for each test, which takes longer than most tests do."""
PATIENCE_MS = 90_000

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    path = program(BROWSER)
    with sync_playwright() as playwright:
        arguments = [*_OFFLINE, "--disable-gpu"]
        with playwright.chromium.launch(executable_path=path, args=arguments, env=clean_environment()) as browser:
            yield browser


class Tab:
    """A page of the dashboard at `url`, and all that goes wrong in it."""

    def __init__(self, context, url):
        context.set_default_timeout(PATIENCE_MS)
        self.url = url
        self.page = context.new_page()
        self.refusals = set()
        """The statuses that a test provokes. Chromium logs each refused request as an error."""
        self.outage = False
        """Whether the test takes the service away."""
        self._errors = []
        self._addresses = []
        self.page.on("console", lambda line: line.type in ("error", "warning") and self._errors.append(line.text))
        self.page.on("pageerror", lambda error: self._errors.append(error.stack or error.message))
        self.page.on("request", lambda request: self._addresses.append(request.url))

    def visit(self, address):
        self.page.goto(f"{self.url}/#/{address}")

    def faults(self):
        """Chromium reports a breach of the content security policy in the console, so those are among them."""
        foreign = [each for each in self._addresses if not each.removeprefix("blob:").startswith(f"{self.url}/")]
        return foreign + [text for text in self._errors if not self._is_provoked(text)]

    def _is_provoked(self, text):
        refused = re.match(r"Failed to load resource: the server responded with a status of (\d+)", text)
        return (self.outage and "net::ERR_" in text) or (refused and int(refused[1]) in self.refusals)
