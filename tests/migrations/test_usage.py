"""The hours of jobs that ran before there was a table for them."""

from paceline_control.store.accounts import usage
from tests.migrations.rows import upgraded

GPU, CPU = "NVIDIA H100 with torch 2.13.0", "AMD EPYC (AVX2) with torch 2.13.0"
JOB = {"owner": "admin", "state": "paused", "spec": {"trainer": {}}}
ROWS = [
    ("jobs", JOB | {"id": "elastic", "project": "vision", "platform": GPU}),
    ("attempts", {"job_id": "elastic", "number": 1, "ranks": 4, "placed_at": 0, "ended_at": 100, "outcome": "stopped"}),
    ("attempts", {"job_id": "elastic", "number": 2, "ranks": 8, "ended_at": 5, "outcome": "unclaimed"}),
    (
        "attempts",
        {"job_id": "elastic", "number": 3, "ranks": 2, "placed_at": 200, "ended_at": 9000, "outcome": "vanished"},
    ),
    ("log_lines", {"job_id": "elastic", "attempt": 3, "time": 230}),
    ("log_lines", {"job_id": "elastic", "attempt": 4, "time": 9500}),
    ("jobs", JOB | {"id": "cut off", "platform": CPU}),
    ("attempts", {"job_id": "cut off", "number": 1, "ranks": 3, "placed_at": 1000}),
    ("workers", {"id": "w", "seen_at": 1007, "lease_until": 1012}),
    ("shares", {"job_id": "cut off", "worker_id": "w", "devices": [0, 1, 2], "claim": "c", "placed_at": 1000}),
    ("jobs", JOB | {"id": "never ran"}),
]


def test_the_attempts_of_the_last_release_count_for_as_long_as_they_held_devices(database_url):
    database = upgraded(database_url, "0007", ROWS)
    assert usage.totals(database, "admin", ["project", "device"], None, None) == [
        {"project": "vision", "device": "NVIDIA H100", "device_seconds": 4 * 100 + 2 * 30, "jobs": 1},
        {"project": None, "device": "cpu", "device_seconds": 3 * 7, "jobs": 1},
    ]
    database.engine.dispose()
