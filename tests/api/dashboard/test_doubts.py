"""A job's page says when its model may not be that of an undisturbed run."""

from playwright.sync_api import expect

from tests.api.dashboard.pages import expect_curve
from tests.e2e.commands import python
from tests.harness.results import train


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
    expect(page.locator(".stats > *").filter(has_text="Best score")).to_contain_text("latest 1.1")


def test_a_job_that_has_changed_its_platform_says_so(page, tab, client):
    job = train(client, {"command": "true"})
    message = "The job began on an A100, and now uses an H100: its bits may differ. It is no longer exact."
    events = [client.events(job["id"])[0] | {"kind": "platform_changed", "message": message}]
    page.route(f"**/v1/jobs/{job['id']}", lambda route: route.fulfill(json=job | {"exact": False}))
    page.route(f"**/v1/jobs/{job['id']}/events*", lambda route: route.fulfill(json={"items": events}))
    tab.visit(f"jobs/{job['id']}")
    expect(page.locator(".notice")).to_have_text(message)
