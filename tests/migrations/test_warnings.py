"""The warnings of jobs that ran while those were only events."""

from sqlalchemy import select

from paceline_control.store.models import Job
from tests.migrations.rows import upgraded

EVENTS = [
    (1, "warning", "one"),
    (1, "restarted", "first"),
    (1, "no_better_than_baseline", "before it was resumed"),
    (2, "warning", "one"),
    (2, "started", "no warning"),
    (2, "restarted", "second"),
    (2, "warning", "two"),
]


def test_an_old_job_has_each_warning_that_still_holds_once(database_url):
    job = {"owner": "admin", "state": "succeeded", "attempt": 2}
    rows = [("jobs", job | {"id": name}) for name in ("warned", "quiet")]
    rows += [("events", {"job_id": "warned", "attempt": n, "kind": kind, "message": text}) for n, kind, text in EVENTS]
    database = upgraded(database_url, "0007", rows)
    with database.read() as session:
        found = dict(session.execute(select(Job.id, Job.warnings)).all())
    assert ([each["message"] for each in found["warned"]], found["quiet"]) == (["one", "second", "two"], [])
    database.engine.dispose()
