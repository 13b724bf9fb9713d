"""What the dashboard's tests do on a page, and read off it."""

import re

from playwright.sync_api import expect

from tests.e2e.specs import WINE

MARKUP = "<img src=x onerror=alert(1)><b id=planted>&amp;"
TOO_LARGE = WINE | {"resources": {"devices": 4}}


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def confirm(page, name):
    """A closed dialog loses its role at once, and leaves the page a little later."""
    press(page.get_by_role("dialog"), name)
    expect(page.locator("dialog")).to_have_count(0)


def fill_in(page, confirmation, **fields):
    for label, text in fields.items():
        page.get_by_role("dialog").get_by_label(label).fill(text)
    confirm(page, confirmation)


def open_view(page, name):
    page.get_by_role("tab", name=name).click()
    return page.get_by_role("tabpanel", name=name)


def expect_state(page, state):
    expect(page.locator(".heading").get_by_role("status")).to_have_text(state)


def expect_heading(page, name):
    expect(page.get_by_role("heading", name=name, exact=True)).to_be_visible()


def chart(page, title):
    return page.get_by_role("figure").filter(has=page.get_by_role("heading", name=title, exact=True))


def expect_curve(page, title, description):
    expect(chart(page, title).get_by_role("img")).to_have_accessible_name(re.compile(description))


def pixels_of_each_line(figure):
    """How many pixels of the canvas have the colour of each entry in the legend."""
    return figure.evaluate("""(figure) => {
        const canvas = figure.querySelector("canvas");
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return [...figure.querySelectorAll(".swatch")].map((swatch) => {
            const ink = getComputedStyle(swatch).backgroundColor.match(/\\d+/g);
            const inked = (_, at) => at % 4 === 0 && ink.every((part, k) => Math.abs(part - data[at + k]) < 4);
            return data.filter(inked).length;
        });
    }""")


def val_in_legend(page):
    return float(chart(page, "loss").locator(".legend b").last.inner_text())


def start_job(page):
    press(page, "Start job")
    page.wait_for_url(re.compile("#/jobs/job-"))
    return page.url.rpartition("/")[2]


def saved(page, button):
    with page.expect_download() as download:
        button.click()
    return download.value.path()


def stat(page, term):
    return page.locator(".stats > div").filter(has=page.get_by_role("term").filter(has_text=term)).locator("dd")
