"""How long the dashboard takes to draw a job of 10,000 epochs, from navigation to the frame that shows every curve."""

import sqlite3
from contextlib import closing

from benchmarks.setting import embedded, spread
from tests.api.dashboard.browser import chromium
from tests.e2e.specs import WINE
from tests.harness.results import train

EPOCHS = 10_000
TRAINED = 1000
"""These fill the page's log. The other epochs repeat them, as they would take minutes to train."""
TRIES = 15

# The clock of performance.now() starts with the navigation. A task that a frame's callback posts runs after that frame.
STOPWATCH = f"""
window.drawn = new Promise((resolve) => {{
  const observer = new MutationObserver(() => {{
    const plots = [...document.querySelectorAll(".plot")];
    if (!plots.length || !plots.every((plot) => plot.ariaLabel?.includes("up to epoch {EPOCHS:,}"))) return;
    observer.disconnect();
    requestAnimationFrame(() => setTimeout(() => resolve(performance.now() / 1000)));
  }});
  observer.observe(document, {{ subtree: true, childList: true }});
}});
"""


def long_job(service):
    trainer = {"kind": "supervised", "network": {"name": "mlp", "hidden": [8]}}
    job = train(service.client, WINE | {"trainer": trainer, "epochs": TRAINED, "batch_size": 256})
    copy = """INSERT INTO epochs (job_id, epoch, attempt, step, seconds, "values")
        SELECT job_id, epoch + :by, attempt, step + :by, seconds, "values" FROM epochs WHERE epoch <= :trained"""
    with closing(sqlite3.connect(service.home / "paceline.db", timeout=60)) as database, database:
        database.executemany(copy, [{"by": by, "trained": TRAINED} for by in range(TRAINED, EPOCHS, TRAINED)])
    assert len(service.client.metrics(job["id"])) == EPOCHS
    return job


def seconds_to_draw(page, address):
    page.goto("about:blank")
    page.goto(address, wait_until="commit")
    page.wait_for_function("() => window.drawn")
    return page.evaluate("window.drawn")


def two_visits(browser, service, job):
    """By a browser that is signed in: with nothing in its cache, and then again."""
    stored = {"origin": service.url, "localStorage": [{"name": "paceline.token", "value": service.token}]}
    with browser.new_context(storage_state={"origins": [stored]}) as context:
        context.add_init_script(STOPWATCH)
        page = context.new_page()
        return [seconds_to_draw(page, f"{service.url}/#/jobs/{job['id']}") for _ in range(2)]


if __name__ == "__main__":
    with embedded("--accelerator", "cpu", OMP_NUM_THREADS=1) as service, chromium() as browser:
        job = long_job(service)
        first, later = zip(*(two_visits(browser, service, job) for _ in range(TRIES)), strict=True)
        print(f"{EPOCHS:,} epochs of {len(job['metrics'])} metrics, in Chromium {browser.version}")
        print(f"first visit, s: {spread(first)}")
        print(f"later visit, s: {spread(later)}")
