"""A job's page says what is amiss with it, and promises nothing that would not happen."""

import re

from playwright.sync_api import expect

from tests.api.dashboard.pages import TOO_LARGE, confirm, expect_curve, press, stat
from tests.e2e.commands import python
from tests.e2e.specs import WINE
from tests.harness.results import train
from tests.harness.services import paceline


def test_a_scripts_page_says_that_it_restarted_and_shows_its_best_score(page, tab, client):
    source = """
        for step in range(100, 700 if attempt == 1 else 1000, 100):
            (out / "ckpt").write_text(f"{attempt} {step}")
            job.report({"val/loss": 1 + abs(step - 800) / 1000}, step=step)
            job.save(step)
        if attempt == 1:
            os.kill(os.getpid(), 9)
    """
    tab.visit(f"jobs/{train(client, python(source))['id']}")
    expect_curve(page, "loss", "step")
    expect(page.locator(".notice")).to_contain_text("give that command as `resume_command`")
    expect(stat(page, "Best score")).to_contain_text("latest 1.1")


def test_a_restart_from_step_0_is_marked(page, tab, client):
    source = """
        for step in (10, 20, 30):
            job.report({"train/loss": attempt / step}, step=step)
        if attempt == 1:
            os.kill(os.getpid(), 9)
    """
    tab.visit(f"jobs/{train(client, python(source))['id']}")
    expect_curve(page, "loss", "up to step 30; restarted at 0")


def test_a_success_shows_its_warnings_and_that_it_stored_nothing_and_is_not_resumed(site, page, tab, client):
    job = train(client, {"command": "true", "metrics": {name: f"{name}=(.+)" for name in "abc"}})
    expect(page.get_by_role("row").filter(has_text=job["id"])).to_contain_text("Succeeded 4 warnings")
    tab.visit(f"jobs/{job['id']}")
    unmatched = [f"No line of the output matched the expression for {name}." for name in "cba"]
    page.get_by_text("1 earlier warning").click()
    expect(page.locator(".notice:visible")).to_have_text([re.compile("^It stored no files"), *unmatched])
    expect(page.get_by_role("button", name="Resume")).to_have_count(0)
    assert "It stored no files" in paceline("status", job["id"], environment=site.environment).stdout
    assert "with warnings" in paceline("jobs", "--search", job["id"], environment=site.environment).stdout
    assert client.events(job["id"])[-1]["message"] == "Finished; it stored no files."


def test_resume_says_where_a_job_would_go_on_from(site, page, tab, client):
    def promise(job_id):
        tab.visit(f"jobs/{job_id}")
        expect(page.locator(".about")).to_contain_text(job_id)
        press(page, "Resume")
        text = page.get_by_role("dialog").locator("p").inner_text()
        confirm(page, "Not now")
        return text

    failed = client.submit(python('(out / "ckpt").touch(); job.save(7); sys.exit(1)'))["id"]
    options = {"parameters": {"seed": [0, 1]}, "search": "grid", "halving": {"factor": 2, "min_epochs": 1}}
    sweep = client.wait(client.submit(WINE | {"epochs": 2, "sweep": options})["id"], 120)
    (pruned,) = (each["jobs"][0] for each in sweep["trials"] if each["state"] == "pruned")
    never_ran = client.cancel(client.submit(TOO_LARGE)["id"])["id"]
    client.wait(failed, 60)

    assert promise(failed) == "Its command runs again, with the files of its latest checkpoint, of step 7."
    assert promise(sweep["best_job"]).startswith("Give it more epochs, and it goes on from its latest checkpoint, of")
    assert promise(pruned) == promise(never_ran) == (from_0 := "It has no checkpoint, so it starts from step 0.")
    assert from_0 in paceline("resume", never_ran, environment=site.environment).stderr
