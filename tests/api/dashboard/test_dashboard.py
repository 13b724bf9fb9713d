"""The dashboard as people use it, in Chromium, on `paceline up`."""

import csv
import hashlib
import json
import os
import re
import signal
import tarfile
import threading
from contextlib import ExitStack
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import yaml
from playwright.sync_api import expect

from paceline.formats.figures import Completion, Completions, files_of
from tests.api.dashboard.pages import (
    MARKUP,
    TOO_LARGE,
    chart,
    confirm,
    expect_curve,
    expect_heading,
    expect_state,
    open_view,
    pixels_of_each_line,
    press,
    saved,
    start_job,
    val_in_legend,
)
from tests.e2e.commands import python
from tests.e2e.specs import HOLD, LAST_BEFORE_HOLD, STEPS_AN_EPOCH, WINE, digits, held_job
from tests.harness.processes import until
from tests.harness.results import result_of, succeed, train
from tests.harness.scripts import Script
from tests.harness.services import http_client


def test_only_a_good_token_signs_in_and_one_that_is_replaced_signs_out(site, tab, user):
    page, tab.refusals = tab.page, {401}
    tab.visit("datasets")
    page.get_by_label("Token").fill("wrong")
    press(page, "Sign in")
    expect(page.get_by_role("alert")).to_contain_text("The token is wrong")
    page.get_by_label("Token").fill(user["token"])
    press(page, "Sign in")
    expect_heading(page, "No datasets yet")
    page.reload()
    expect_heading(page, "No datasets yet")

    site.client.replace_token(user["name"])

    tab.visit("jobs")
    expect(page.get_by_role("alert")).to_contain_text("no longer valid")
    assert page.evaluate("localStorage.length") == 0


def test_a_link_leaves_no_token_in_the_address_and_signing_out_forgets_it(site, page, user):
    assert page.url == f"{site.url}/#/jobs"
    expect_heading(page, "No jobs yet")
    press(page, user["name"])
    press(page, "Sign out")
    page.reload()
    expect_heading(page, "Sign in to Paceline")


def test_every_example_is_valid_and_a_mistake_is_named_as_it_is_typed(tab, page, client, tmp_path):
    for name, row in {"my-chats": {"prompt": "a", "completion": "b"}, "my-texts": {"text": "a", "label": "b"}}.items():
        (path := tmp_path / f"{name}.jsonl").write_text(json.dumps(row))
        client.upload(path, name)
    page.get_by_role("link", name="Start a job").click()
    editor, picker = page.get_by_label("Spec, as YAML"), page.get_by_label("Start from")
    expect(page.get_by_text("The spec is valid.")).to_be_visible()
    for title in picker.locator("option").all_inner_texts():
        picker.select_option(title)
        expect(page.locator("pre")).to_contain_text(f"name: {yaml.safe_load(editor.input_value())['name']}")

    tab.refusals = {422}
    editor.press("Control+End")
    editor.press_sequentially("epocs: 3")
    expect(page.get_by_role("listitem")).to_contain_text('epocs unknown key; did you mean "epochs"?')
    assert client.jobs() == []


def test_a_submitted_job_draws_its_curve_pauses_resumes_and_is_downloaded(site, tab, page, user, client, tmp_path):
    script = Script(tmp_path, action="hold", at=2 * STEPS_AN_EPOCH + 34)
    page.get_by_role("link", name="New job").click()
    page.get_by_label("Spec, as YAML").fill(yaml.safe_dump(digits(name=script.name, epochs=4)))
    job_id = start_job(page)
    script.await_hold()
    expect_state(page, "Running")
    expect_curve(page, "loss", r"up to epoch 2\.")

    press(page, "Pause")
    expect_state(page, "Paused")
    assert client.job(job_id)["state"] == "paused"
    expect_curve(page, "loss", r"up to epoch 2; paused at 2\.5")
    press(page, "Resume")
    page.get_by_role("dialog").get_by_label("Epochs").fill("5")
    confirm(page, "Resume")
    expect_state(page, "Succeeded")
    expect_curve(page, "loss", r"up to epoch 5; paused at 2\.5")
    assert [count > 100 for count in pixels_of_each_line(chart(page, "loss"))] == [True, True]
    losses = [each["values"]["val/loss"] for each in client.metrics(job_id)]
    assert val_in_legend(page) == pytest.approx(losses[-1], rel=1e-3)

    with saved(page, page.get_by_role("button", name="Download CSV")).open() as table:
        assert [float(row["val/loss"]) for row in csv.DictReader(table)] == losses
    expect(open_view(page, "Events")).to_contain_text("Paused. It will go on from")
    expect(open_view(page, "Spec")).to_contain_text("epochs: 5")
    best = open_view(page, "Checkpoints").get_by_role("row").filter(has_text="Best")
    with tarfile.open(saved(page, best.get_by_role("button", name="Download"))) as archive:
        hashes = {each.name: hashlib.sha256(archive.extractfile(each).read()).hexdigest() for each in archive}
    (stored,) = (each["files"] for each in client.checkpoints(job_id) if each["best"])
    assert hashes == {name: file["sha256"] for name, file in stored.items()}
    assert user["token"] not in site.process.log.read_text()


def test_a_curve_grows_by_the_stream_alone_and_marks_a_recovery(tab, page, client, tmp_path):
    job, script = held_job(client, tmp_path, epochs=5)
    with page.expect_response(re.compile("/stream")):
        tab.visit(f"jobs/{job['id']}")
    press(page, "By epoch")
    expect_curve(page, "loss", r"up to epoch 1\.")
    page.route(re.compile("/metrics"), lambda route: None)  # never answered

    os.kill(script.await_hold(), signal.SIGKILL)

    expect_curve(page, "loss", f"up to epoch 5; recovered at {LAST_BEFORE_HOLD / STEPS_AN_EPOCH:.3f}")
    expect_state(page, "Succeeded")


def test_a_user_with_no_stream_to_spare_still_sees_a_job_go_on(site, tab, page, user, client):
    tab.refusals = {429}
    job_id = client.submit(TOO_LARGE)["id"]
    with http_client(site.url, user["token"]) as http, ExitStack() as streams:
        until(lambda: streams.enter_context(http.stream("GET", f"/v1/jobs/{job_id}/stream")).status_code == 429)
        with page.expect_response(lambda response: response.status == 429):
            tab.visit(f"jobs/{job_id}")
        client.cancel(job_id)
        expect_state(page, "Cancelled")


def test_the_list_says_why_a_job_waits_and_the_workers_show_who_holds_a_device(site, tab, page, client, tmp_path):
    tab.refusals = {404}
    scripts = [Script(tmp_path, action="hold", at=HOLD) for _ in range(2)]
    client.submit(digits(name=scripts[0].name))
    others = site.client.submit(digits(name=scripts[1].name))["id"]
    for script in scripts:
        script.await_hold()
    client.submit(WINE | {"name": "third"})

    rows = page.locator("tbody tr")
    expect(rows).to_have_text([re.compile("third.*waiting for 1 device"), re.compile("Running.*epoch . of 3")])
    page.get_by_label("State").select_option("running")
    expect(rows).to_have_text([re.compile("Running")])
    page.get_by_label("Search by name or id").fill("THI")
    press(page, "Clear filters")
    expect(rows).to_have_count(2)

    page.get_by_role("link", name="Workers").click()
    for holder in (scripts[0].name, "Another user's job"):
        expect(page.get_by_role("listitem").filter(has_text=holder)).to_have_count(1)
    tab.visit(f"jobs/{others}")
    expect_heading(page, "Not found")


def test_a_job_is_cancelled_and_deleted_once_that_is_confirmed(tab, page, client):
    tab.refusals = {404}  # the page may ask after the job once more as it goes
    job_id = client.submit(TOO_LARGE)["id"]
    tab.visit(f"jobs/{job_id}")
    expect(page.get_by_text("Needs 4 devices; the cluster has 2.")).to_be_visible()
    press(page, "Cancel")
    confirm(page, "Keep it")
    assert client.job(job_id)["state"] == "queued"
    press(page, "Cancel")
    confirm(page, "Cancel the job")
    expect_state(page, "Cancelled")
    press(page, "Delete")
    confirm(page, "Delete")
    expect_heading(page, "No jobs yet")
    assert client.jobs() == []


def test_a_clone_gives_the_same_model_even_with_a_seed_too_long_for_a_float(tab, page, client):
    job = train(client, WINE | {"name": 'no: "yes" # 1e3', "seed": 2**62 + 1, "optimizer": {"lr": 1e-7}})
    tab.visit(f"jobs/{job['id']}")
    page.get_by_role("link", name="Clone").click()
    clone = succeed(client, start_job(page))
    assert clone["id"] != job["id"]
    assert clone["spec"] == job["spec"]
    assert result_of(client, clone["id"]) == result_of(client, job["id"])


def test_compared_jobs_share_their_charts_and_only_the_fields_that_differ_are_listed(page, client):
    for name, rate in (("slow", 0.001), ("fast", 0.02)):
        train(client, WINE | {"name": name, "epochs": 4, "optimizer": {"lr": rate}})
        page.get_by_label(f"Select {name}").check()
    page.get_by_role("link", name="Compare").click()

    differences = page.get_by_role("rowgroup", name="Where the specs differ")
    expect(differences.locator("[scope=row], td")).to_have_text(["optimizer.lr", "0.001", "0.02"])
    expect_curve(page, "val/loss", r"up to epoch 4\.")
    expect(chart(page, "val/loss").locator(".legend span")).to_have_text(["slow", "fast"])
    assert [count > 100 for count in pixels_of_each_line(chart(page, "val/loss"))] == [True, True]


def test_a_chart_is_rescaled_smoothed_and_zoomed_and_hides_a_line(tab, page, client):
    job = train(client, WINE | {"epochs": 6})
    tab.visit(f"jobs/{job['id']}")
    expect_curve(page, "loss", r"up to epoch 6\.")
    loss = chart(page, "loss")
    seen = []

    def await_new_drawing():
        drawing = partial(loss.locator("canvas").evaluate, "(canvas) => canvas.toDataURL()")
        until(lambda: drawing() not in seen, what="the chart to change")
        seen.append(drawing())

    await_new_drawing()
    page.get_by_label("Log scale").check()
    await_new_drawing()
    page.get_by_label("Smoothing").fill("10")  # a weight of 0.9
    losses = [each["values"]["val/loss"] for each in client.metrics(job["id"])]
    assert val_in_legend(page) == pytest.approx(losses[-1], rel=1e-3)
    smoothed = float(loss.locator(".legend small").last.inner_text().removeprefix("smoothed "))
    assert smoothed == pytest.approx(np.average(losses, weights=0.9 ** -np.arange(6)), rel=1e-3)
    await_new_drawing()
    plot = loss.locator(".u-over")
    plot.drag_to(plot, source_position={"x": 40, "y": 40}, target_position={"x": 200, "y": 40})
    await_new_drawing()
    press(loss, "Reset zoom")
    loss.get_by_role("button", name="train").click()
    until(lambda: [count > 100 for count in pixels_of_each_line(loss)] == [False, True], what="one line to go")


def test_the_slider_shows_the_samples_of_each_epoch(tab, page, client):
    trainer = {"kind": "vae", "network": {"name": "mlp", "hidden": [16]}}
    job = train(client, {"trainer": trainer, "data": {"train": "builtin:digits"}, "epochs": 2})
    tab.visit(f"jobs/{job['id']}/pictures")
    expect(page.get_by_alt_text("samples, at epoch 2")).to_be_visible()
    with page.expect_response(re.compile(r"samples-epoch-0*1\.svg")):
        page.get_by_label("Epoch of samples").press("ArrowLeft")
    assert page.get_by_alt_text("samples, at epoch 1").evaluate("(img) => img.decode().then(() => img.naturalWidth)")


def test_an_uploaded_table_trains_and_cannot_be_deleted_while_a_job_needs_it(tab, page, client, tmp_path):
    (table := tmp_path / "signs.csv").write_text("x,sign\n" + "".join(f"{x},{'ab'[x > 0]}\n" for x in range(-50, 50)))
    tab.visit("datasets")
    page.get_by_role("button", name="Upload a dataset").first.click()
    page.get_by_label("Files").set_input_files(table)
    confirm(page, "Upload")
    press(page, "Train on it")
    page.get_by_label("sign", exact=True).check()
    confirm(page, "Continue")
    job = succeed(client, start_job(page))
    (dataset,) = client.datasets("signs")
    assert dataset["files"][0]["sha256"] == hashlib.sha256(table.read_bytes()).hexdigest()
    assert (job["spec"]["data"]["train"], job["spec"]["data"]["target"]) == (dataset["id"], "sign")

    tab.refusals = {409}
    waiting = client.submit(job["spec"] | {"resources": {"devices": 4}})["id"]
    tab.visit("datasets")
    press(page.get_by_role("row"), "Delete")
    press(page.get_by_role("dialog"), "Delete")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(waiting)
    client.cancel(waiting)
    confirm(page, "Delete")
    expect_heading(page, "No datasets yet")


def test_names_log_lines_and_errors_stay_text_and_fit_a_phone(tab, page, client, tmp_path):
    def shows_markup(scope):
        expect(scope).to_contain_text(MARKUP)
        expect(page.locator("#planted, img[src=x]")).to_have_count(0)
        until(lambda: page.evaluate("document.documentElement.scrollWidth <= innerWidth"), what="the page to fit")

    name = MARKUP + "W" * 100
    (table := tmp_path / "table.csv").write_text(f"{MARKUP},y\n" + "1,\n" * 20)
    client.upload(table, name)
    failed = client.submit(WINE | {"name": name, "data": {"train": name, "target": MARKUP, "features": ["y"]}})["id"]
    printing = train(client, WINE | {"name": Script(tmp_path, action="print", at=0, text=f"\x1b[31m{name}").name})["id"]
    page.set_viewport_size({"width": 360, "height": 740})

    shows_markup(page.get_by_role("table", name="Jobs"))
    tab.visit(f"jobs/{failed}")
    shows_markup(page.get_by_role("heading", level=1))
    shows_markup(page.locator(".notice.bad"))
    for view in ("Events", "Spec"):
        shows_markup(open_view(page, view))
    press(page, "Delete")
    shows_markup(page.get_by_role("dialog"))
    tab.visit(f"jobs/{printing}/logs")
    shows_markup(page.get_by_role("log"))
    expect(page.get_by_role("log").get_by_text(name, exact=True)).to_be_visible()
    tab.visit(f"compare?jobs={failed},{printing}")
    shows_markup(page.get_by_role("table", name="The jobs side by side"))
    tab.visit(f"new?clone={failed}")
    shows_markup(page.locator("pre"))
    tab.visit("datasets")
    shows_markup(page.get_by_role("table", name="Datasets"))


def test_the_keyboard_alone_starts_a_job_and_reads_its_curve(page, client):
    def tab_to(target):
        expect(target).to_be_visible()
        for _ in range(40):
            page.keyboard.press("Tab")
            if target.evaluate("(element) => element.matches(':focus-visible')"):
                return
        pytest.fail(f"Tab never reaches {target}")

    tab_to(page.get_by_role("link", name="Start a job"))
    page.keyboard.press("Enter")
    tab_to(page.get_by_label("Spec, as YAML"))
    page.keyboard.press("Control+A")
    page.keyboard.insert_text(yaml.safe_dump(WINE | {"epochs": 3}))
    page.keyboard.press("Control+Enter")
    expect_state(page, "Succeeded")

    tab_to(chart(page, "loss").get_by_role("img"))
    page.keyboard.press("Home")
    page.keyboard.press("ArrowRight")
    expect(chart(page, "loss").locator("figcaption")).to_contain_text("epoch 2")
    second = client.metrics(client.jobs()[0]["id"])[1]["values"]["val/loss"]
    assert val_in_legend(page) == pytest.approx(second, rel=1e-3)

    tab_to(page.get_by_role("tab", name="Curves"))
    page.keyboard.press("End")
    expect(page.get_by_role("table", name="Checkpoints")).to_be_visible()
    tab_to(delete := page.get_by_role("button", name="Delete"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Keep it")).to_be_focused()
    page.keyboard.press("Escape")
    expect(delete).to_be_focused()


def test_the_theme_is_the_systems_until_one_is_chosen(page, user):
    def is_dark():
        return int(page.evaluate("getComputedStyle(document.documentElement).backgroundColor.match(/\\d+/)[0]")) < 128

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    press(page, user["name"])
    press(page, "Light")
    page.reload()
    assert not is_dark()


def test_the_policy_refuses_markup_and_scripts_that_a_bug_might_let_in(browser, site):
    with browser.new_page() as page:
        page.goto(site.url)
        with page.expect_console_message(lambda line: line.type == "error" and "TrustedHTML" in line.text):
            assert page.evaluate("(text) => { try { document.body.innerHTML = text } catch { return true } }", MARKUP)
        with page.expect_console_message(lambda line: line.type == "error" and "style-src 'self'" in line.text):
            page.evaluate("document.body.setAttribute('style', 'color: red')")
    policy = site.http.get("/").headers["Content-Security-Policy"]
    assert {"default-src 'none'", "script-src 'self'", "connect-src 'self'"} < set(policy.split("; "))


def test_a_browser_may_keep_only_the_files_of_the_version_that_it_asked_for(site):
    page = site.http.get("/")
    folder = re.search(r'src="(static/\w+)/js/main.js"', page.text)[1]
    answers = [page, site.http.get(f"{folder}/js/main.js"), site.http.get("static/older/js/main.js")]
    assert [each.headers["Cache-Control"].split()[-1] for each in answers] == ["no-cache", "immutable", "no-store"]
    assert site.http.get(f"{folder}/..%2F__init__.py").status_code == 404


@pytest.fixture
def elsewhere(page, tmp_path):
    """A page from another port, in the browser that is signed in. Cookies, if there were any, would go along."""
    (tmp_path / "index.html").write_text("<!doctype html><form method=post enctype=text/plain></form><iframe></iframe>")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        other = page.context.new_page()
        other.goto(f"http://127.0.0.1:{server.server_port}")
        yield other
        server.shutdown()


def test_another_site_cannot_act_through_a_signed_in_browser(site, page, elsewhere, user, client):
    job_id = client.submit(TOO_LARGE)["id"]
    cancel = f"{site.url}/v1/jobs/{job_id}/cancel"
    send = "([url, init]) => fetch(url, {method: 'POST', credentials: 'include', ...init}).then(() => 'sent', String)"

    with elsewhere.expect_response(cancel) as blind:
        elsewhere.evaluate(send, [cancel, {"mode": "no-cors"}])
    assert blind.value.status == 401
    with elsewhere.expect_console_message(lambda line: "blocked by CORS policy" in line.text):
        assert "TypeError" in elsewhere.evaluate(send, [cancel, {"headers": {"Authorization": "Bearer any"}}])
    with elsewhere.expect_console_message(lambda line: "frame-ancestors 'none'" in line.text):
        elsewhere.evaluate("(url) => { document.querySelector('iframe').src = url }", f"{site.url}/#/jobs/{job_id}")
    with elsewhere.expect_navigation(url=cancel) as posted:
        elsewhere.evaluate("(action) => Object.assign(document.forms[0], { action }).submit()", cancel)
    assert posted.value.status == 401

    # Nor can its link put the browser in another user's account, where an upload would then land.
    elsewhere.goto(f"{site.url}/#token={site.client.create_user('stranger')['token']}")
    confirm(elsewhere, "Stay as I am")
    expect(elsewhere.get_by_role("button", name=user["name"])).to_be_visible()
    assert client.job(job_id)["state"] == "queued"
    assert page.context.cookies() == []


def test_the_download_form_gives_only_checkpoints_and_only_to_their_owner(site, user, client):
    others = f"/v1/jobs/{train(site.client, WINE)['id']}"

    def status(path, token):
        return site.http.post("/download", data={"path": path, "token": token}).status_code

    archive = f"{others}/checkpoints/best/archive"
    assert [status(archive, token) for token in (site.token, user["token"], "", "é\n")] == [200, 404, 401, 401]
    assert {status(path, site.token) for path in (others, "/v1/users", f"{archive}/../../../cancel")} == {400}


def test_a_scripts_page_shows_its_command_curves_log_and_files_as_text(page, tab, client):
    source = f"""
        for step in range(10, 60, 10):
            job.report({{"train/loss": 1 / step, "val/loss": 2 / step}}, step=step)
        print({MARKUP!r})
        (out / "deep").mkdir()
        (out / "deep" / {MARKUP!r}).write_text("weights")
    """
    job = train(client, python(source))
    tab.visit(f"jobs/{job['id']}")
    expect(page.get_by_label("Command")).to_contain_text("python -c '")
    expect_curve(page, "loss", "step")
    expect(open_view(page, "Logs")).to_contain_text(MARKUP)
    with page.expect_download() as download:
        press(open_view(page, "Checkpoints").get_by_role("row").filter(has_text=f"deep/{MARKUP}"), "Get")
    assert (download.value.path().read_text(), page.locator("#planted").count()) == ("weights", 0)


def test_a_sweep_is_one_row_of_the_list_and_its_page_plots_and_sorts_its_trials(page, tab, client):
    rates = [0.00001, 0.0001, 0.001, 0.01]
    options = {"parameters": {"optimizer.lr": rates, "batch_size": [64, 128]}, "search": "grid", "trials": 6}
    sweep = client.wait(client.submit(digits(name=MARKUP, epochs=1, chunk_size=128, sweep=options))["id"], 120)
    tab.visit("jobs")
    expect(page.get_by_role("table", name="Jobs").get_by_role("row")).to_have_count(2)
    expect(page.get_by_text("6 of 6 trials")).to_be_visible()
    page.get_by_role("link", name=MARKUP).click()
    expect(chart(page, "val/loss").locator("polyline")).to_have_count(6)
    expect(chart(page, "optimizer.lr").locator("circle")).to_have_count(6)
    expect(chart(page, "Parallel coordinates").locator("polyline")).to_have_count(6)
    expect(chart(page, "Importance").get_by_role("progressbar")).to_have_count(2)

    table = page.get_by_role("table", name="Trials")
    expect(table.get_by_role("link").first).to_have_text(f"Trial {sweep['best_trial']}")
    press(table, "optimizer.lr")
    tried = sorted(trial["parameters"]["optimizer.lr"] for trial in sweep["trials"])
    assert list(map(float, table.locator("td:nth-child(4)").all_inner_texts())) == tried
    press(page, "Delete")
    confirm(page, "Delete the sweep")
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    assert (client.sweeps(), page.locator("#planted").count()) == ([], 0)


def test_a_language_models_completions_are_shown_as_text_for_each_epoch(page, tab, client, tmp_path):
    """The job waits for ever, and the test gives its artifacts. tests/trainers/pretrained has jobs that make them."""
    (rows := tmp_path / "rows.jsonl").write_text('{"text": "a"}\n')
    trainer = {"kind": "language_model", "network": {"pretrained": "acme/llama"}}
    job_id = client.submit(TOO_LARGE | {"trainer": trainer, "data": rows})["id"]
    listed = [
        {"name": name, "step": at, "created_at": ""} for at in (1, 2) for name in files_of(f"completions-epoch-00{at}")
    ]
    page.route("**/artifacts", lambda route: route.fulfill(json={"items": listed}))
    for at in (1, 2):
        item = Completion(row="line 1", prompt=MARKUP, expected="b", completion=f"{MARKUP} {at}", stopped=at == 2)
        page.route(f"**/completions-epoch-00{at}.json", partial(fulfil, Completions(items=[item]).as_json()))
    page.goto(f"{tab.url}/#/jobs/{job_id}")
    open_view(page, "Completions")
    expect(page.get_by_role("definition").last).to_have_text(f"{MARKUP} 2")
    page.get_by_role("slider").fill("0")
    expect(page.get_by_role("definition").last).to_have_text(f"{MARKUP} 1")
    expect(page.get_by_text("cut off before it stopped")).to_be_visible()
    expect(page.locator("#planted").or_(page.get_by_role("tab", name="Pictures"))).to_have_count(0)


def fulfil(body, route):
    route.fulfill(json=body)
