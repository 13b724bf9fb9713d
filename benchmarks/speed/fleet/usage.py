"""How long a report of device-hours takes with a million attempts: three years of 50 users and 20 projects."""

import random
import tempfile
import time

from sqlalchemy import insert, text

from benchmarks.setting import spread
from paceline_control.store.accounts import usage
from paceline_control.store.database import Database
from paceline_control.store.models import Stint
from paceline_migrations import upgrade
from tests.harness.compose import Compose

ATTEMPTS, DAY, DAYS = 1_000_000, 86_400, 1095
REPORTS = {
    "the last month": ("admin", (DAYS - 30) * DAY, None),
    "the first month": ("admin", 0, 30 * DAY),
    "all time": ("admin", None, None),
    "all time, as one user": ("user-7", None, None),
}


def fill(database):
    draw = random.Random(0)
    for first in range(0, ATTEMPTS, 20_000):
        rows = []
        for number in range(first, first + 20_000, 2):  # two attempts a job
            job = {
                "job_id": f"job-{draw.getrandbits(48):012x}",
                "worker_id": "w",
                "device": "NVIDIA H100",
                "devices": 8,
            }
            job |= {"owner": f"user-{draw.randrange(50)}", "project": f"project-{draw.randrange(20)}"}
            began = number / ATTEMPTS * DAYS * DAY
            rows += [job | {"began_at": began + after, "ended_at": began + after + 3000} for after in (0, 3600)]
        with database.one_by_one() as connection:
            connection.execute(insert(Stint).returning(Stint.number), rows)
    with database.write() as session:
        session.execute(text("ANALYZE stints"))


def timed(database, caller, since, until):
    began = time.monotonic()
    assert usage.totals(database, caller, ["user", "project"], since, until)
    return time.monotonic() - began


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Compose() as compose:
        for url in (f"sqlite:///{folder}/paceline.db", compose.new_database()):
            upgrade(database := Database(url))
            fill(database)
            for name, report in REPORTS.items():
                times = [timed(database, *report) for _ in range(3)]
                print(f"{database.engine.name}, {name}, s: {spread(times)}", flush=True)
            database.engine.dispose()
