"""What a page keeps, says and asks when things do not go straight ahead."""

import csv
import re

import pytest
from playwright.sync_api import expect

from tests.api.dashboard.pages import (
    TOO_LARGE,
    chart,
    confirm,
    expect_heading,
    open_view,
    press,
)
from tests.e2e.commands import python
from tests.e2e.specs import STEPS_AN_EPOCH, WINE, digits
from tests.harness.processes import until
from tests.harness.results import train
from tests.harness.services import paceline


def editor(page):
    return page.get_by_label("Spec, as YAML")


def test_a_comparison_lists_only_what_differs_and_outlives_one_of_its_jobs(tab, page, client):
    tab.refusals = {404}
    done = [train(client, WINE | {"name": name, "seed": seed})["id"] for seed, name in enumerate(("one", "two"))]
    waiting = client.submit(TOO_LARGE | {"name": "three", "tags": ["a"]})["id"]
    tab.visit(f"compare?jobs={','.join([*done, waiting])}")
    differences = page.get_by_role("rowgroup", name="Where the specs differ").locator("[scope=row]")
    expect(differences).to_have_text(["seed", "resources.devices"])

    client.delete(done[1])
    for _ in range(2):
        expect(page.locator(".notice")).to_have_text(f"Left out, as deleted or no longer shared: {done[1]}.")
        expect(page.get_by_role("columnheader")).to_have_text(["one", "three"])
        page.reload()
    tab.visit(f"jobs/{waiting}")
    expect(page.locator(".notice")).to_contain_text("The most that is available is 2. Pause it and resume it with 2")


def test_the_preview_says_auto_and_a_job_and_a_comparison_show_what_was_decided(tab, page, client, tmp_path):
    jobs = []
    for rows in (40, 2000):
        (table := tmp_path / f"{rows}.csv").write_text(
            "x,y\n" + "".join(f"{n % 37 / 7},{n % 37 > 9}\n" for n in range(rows))
        )
        jobs.append(train(client, {"trainer": "supervised", "data": {"train": table, "split": "random"}}))
    tab.visit(f"new?clone={jobs[0]['id']}")
    expect(page.locator("pre.listing")).to_contain_text("epochs: auto")
    tab.visit(f"compare?jobs={jobs[0]['id']},{jobs[1]['id']}")
    expect(page.get_by_role("row", name=re.compile("^epochs")).locator("td")).to_have_text(["100", "91"])
    tab.visit(f"jobs/{jobs[1]['id']}/spec")
    row = page.get_by_role("table", name="What was decided").get_by_role("row", name=re.compile("^epochs"))
    expect(row).to_contain_text("1,800 training rows")


def test_a_legend_gives_an_older_value_its_own_step_and_a_link_keeps_the_charts_settings(tab, page, client):
    source = """
        for step in range(10, 60, 10):
            job.report({"train/loss": 1 / step} | ({"val/loss": 0.5} if step == 20 else {}), step=step)
    """
    tab.visit(f"jobs/{train(client, python(source))['id']}")
    loss = chart(page, "loss")
    expect(loss.locator("figcaption")).to_contain_text("step 50")
    expect(loss.locator(".legend button")).to_have_text(["train0.02", "val0.5at step 20"])

    page.get_by_label("Log scale").check()
    page.get_by_label("Smoothing").fill("3")
    loss.get_by_role("button", name="val").click()
    (plot := loss.locator(".u-over")).drag_to(
        plot, source_position={"x": 40, "y": 40}, target_position={"x": 200, "y": 40}
    )
    open_view(page, "Events")
    open_view(page, "Curves")
    (other := page.context.new_page()).goto(page.url)
    expect(other.get_by_label("Log scale")).to_be_checked()
    expect(other.get_by_label("Smoothing")).to_have_value("3")
    expect(other.get_by_role("button", name="val")).to_have_attribute("aria-pressed", "false")
    expect(other.get_by_role("button", name="Reset zoom")).to_be_visible()


def test_checkpoints_say_whose_scores_they_show_and_a_download_predicts_or_says_why_not(
    site, tab, page, client, tmp_path
):
    more = {
        "early_stopping": {"patience": 1, "min_delta": 9},
        "checkpoint": {"every_steps": STEPS_AN_EPOCH + 30, "keep_last": 9},
    }
    job = train(client, digits(epochs=9) | more)
    tab.visit(f"jobs/{job['id']}/checkpoints")
    expect(page.locator(".notice")).to_contain_text("Stopping early, after epoch 2")
    rows = page.get_by_role("row")
    expect(rows.filter(has_text="from epoch 1")).to_contain_text(f"Step {STEPS_AN_EPOCH + 30}")

    with page.expect_download() as download:
        press(rows.filter(has_text="Best"), "Download")
    download.value.save_as(archive := tmp_path / download.value.suggested_filename)
    paceline("predict", archive, "builtin:digits", "--out", tmp_path / "p.csv", environment=site.environment)
    with (tmp_path / "p.csv").open() as table:
        assert [row["prediction"] for row in csv.DictReader(table)][:2] == ["0", "1"]

    tab.refusals = {404}
    page.route(re.compile("/v1/"), lambda route: None)  # so that the page does not learn of it first
    client.delete(job["id"])
    press(rows.filter(has_text="Best"), "Download")
    expect(page.locator(".toast")).to_have_text(f'No job "{job["id"]}"')
    assert page.url.endswith("/checkpoints")


def test_the_list_keeps_its_page_and_ticks_and_finds_an_umlaut_or_part_of_an_id(page, client):
    first, *_ = (client.submit(TOO_LARGE | {"name": f"über-{n}" if n < 2 else "later"})["id"] for n in range(52))
    press(page, "Older")
    page.get_by_label("Select über-1").check()
    page.get_by_role("link", name="über-0").click()
    expect_heading(page, "über-0")
    page.go_back()
    expect(page.get_by_label("Select über-1")).to_be_checked()
    for search, rows in {first[7:15]: 1, "Ü": 2}.items():
        page.get_by_label("Search by name or id").fill(search)
        expect(page.locator("tbody tr")).to_have_count(rows)
        expect(page.get_by_role("link", name="über-0")).to_be_visible()


def test_a_clone_is_the_spec_as_given_and_what_is_typed_is_kept_or_asked_about(tab, page, client):
    job_id = train(client, {"trainer": "supervised", "data": WINE["data"], "epochs": 2, "name": "mine"})["id"]
    given = f"# A clone of {job_id}.\nname: mine\ntrainer: supervised\ndata:\n  train: builtin:wine\nepochs: 2\n"
    for _ in range(2):
        tab.visit(f"jobs/{job_id}")
        page.get_by_role("link", name="Clone").click()
        expect(editor(page)).to_have_value(given)
        editor(page).fill(typed := f"{given}seed: 5\n")
        page.reload()
        expect(editor(page)).to_have_value(typed)
    page.get_by_label("Start from").select_option("Classify digits")
    confirm(page, "Keep it")
    expect(editor(page)).to_have_value(typed)
    expect(page.get_by_label("Start from")).to_have_value("A clone of mine")
    page.get_by_label("Start from").select_option("Classify digits")
    confirm(page, "Replace it")
    expect(editor(page)).to_have_value(re.compile("^name: digits"))


def test_a_warning_or_a_refusal_is_never_replaced_by_the_spec_is_valid(site, tab, page, user, client, tmp_path):
    tab.refusals, verdict = {429}, page.locator(".notice")
    (broken := tmp_path / "broken.npz").write_bytes(b"PK\x03\x04 cut short")
    client.upload(broken, "broken")
    tab.visit("new")
    for data, more, words in [("broken", "", "cannot be read"), ("builtin:wine", ", resources: {devices: 3}", "is 2")]:
        editor(page).fill(f"{{trainer: supervised, data: '{data}'{more}}}")
        expect(verdict).to_have_text(re.compile(f"The job would not run now.*{words}"))

    held = []
    page.route(re.compile("/specs/check"), lambda route: held.append((route, route.fetch())), times=1)
    editor(page).fill("{trainer: supervised, data: 'builtin:wine'}")
    until(lambda: page.wait_for_timeout(20) or held)
    site.client.change_user(user["name"], queued_jobs=0)
    press(page, "Start job")
    expect(verdict).to_contain_text("queued_jobs limit of 0")
    with page.expect_request_finished(lambda request: request.url.endswith("/specs/check")):
        held[0][0].fulfill(response=held[0][1])
    page.wait_for_timeout(300)
    expect(verdict).to_contain_text("queued_jobs limit of 0")


def test_an_upload_that_is_cancelled_while_it_is_stored_is_not_kept(tab, page, client, tmp_path):
    (table := tmp_path / "table.csv").write_text("x,y\n1,2\n")
    tab.visit("datasets")
    page.get_by_role("button", name="Upload a dataset").first.click()
    page.get_by_label("Files").set_input_files(table)
    cancel_when_storing = """(dialog) => new MutationObserver(() => /Storing/.test(dialog.innerText) && dialog.close())
        .observe(dialog, { childList: true, subtree: true, characterData: true })"""
    page.get_by_role("dialog").evaluate(cancel_when_storing)
    with page.expect_request_finished(lambda request: request.method == "DELETE"):
        press(page.get_by_role("dialog"), "Upload")
    assert client.datasets() == []


@pytest.mark.parametrize("width", [1280, 360])
def test_a_table_of_many_columns_is_read_and_asks_for_its_target(tab, page, client, tmp_path, width):
    names = [f"sensor reading number {number}" for number in range(400)]
    (table := tmp_path / "wide.csv").write_text(",".join(names) + "\n" + ",".join("1" * 400) + "\n")
    client.upload(table)
    page.set_viewport_size({"width": width, "height": 740})
    tab.visit("datasets")
    press(page, "Show all 400 columns")
    expect(page.get_by_role("list", name="Columns").get_by_role("listitem")).to_have_text(names)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    confirm(page, "Close")
    press(page, "Train on it")
    page.get_by_label("Find a column").fill("NUMBER 217")
    page.get_by_role("radio").check()
    confirm(page, "Continue")
    expect(editor(page)).to_have_value(re.compile('target: "sensor reading number 217"'))
