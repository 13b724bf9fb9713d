"""Metrics, the log, and sweeping after a crash."""

import json
import logging
import subprocess
import sys

from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import update

from paceline.logs import JsonFormatter, TextFormatter
from paceline.states import Outcome
from paceline_control.services import Services
from paceline_control.store.models import Job
from tests.api.acting import CHECKPOINT_BYTES, Running, on_sqlite, post, upload
from tests.harness.folders import names_now
from tests.harness.processes import clean_environment, until


def scrape(http):
    families = text_string_to_metric_families(http.get("/metrics").raise_for_status().text)
    samples = [sample for family in families for sample in family.samples]
    values = {
        (s.name.removeprefix("paceline_"), *(s.labels[key] for key in sorted(s.labels))): s.value for s in samples
    }
    assert len(values) == len(samples)
    return values


def test_prometheus_reads_what_has_happened_and_totals_outlast_their_jobs(http, user, backend):
    ada = user("ada")
    gone = post(ada)
    with backend.database.write() as session:
        session.execute(update(Job).values(queued_at=Job.queued_at - 100))
    job = Running(backend)
    job.checkpoint(upload_seconds=2.0)
    job.claim.end(Outcome.FINISHED)
    ada.delete(f"/v1/jobs/{gone}")
    post(ada)
    Running(backend, devices=3).checkpoint(upload_seconds=0.25)
    post(http, resources={"devices": 5})
    http.get("/v1/jobs/job-absent")
    http.request("BREW", "/some/path")

    values = scrape(http)
    expected = {
        ("jobs", "queued"): 1,
        ("jobs", "running"): 1,
        ("jobs", "succeeded"): 0,
        ("jobs_ended_total", "succeeded"): 1,
        ("queued_devices",): 5,
        ("devices", "cpu", "busy", "w"): 1,
        ("devices", "cpu", "free", "w"): 2,
        ("attempts_total", "finished"): 1,
        ("attempts_total", "lost"): 0,
        ("queue_wait_seconds_bucket", "60.0"): 1,
        ("queue_wait_seconds_bucket", "300.0"): 2,
        ("queue_wait_seconds_count",): 2,
        ("checkpoints_total",): 2,
        ("checkpoint_bytes_total",): 2 * CHECKPOINT_BYTES,
        ("checkpoint_upload_seconds_bucket", "0.5"): 1,
        ("checkpoint_upload_seconds_sum",): 2.25,
        ("user_devices", "ada"): 1,
        ("user_queued_jobs", "admin"): 1,
        ("user_stored_bytes", "ada"): CHECKPOINT_BYTES,
        ("http_requests_total", "POST", "/v1/jobs", "201"): 3,
        ("http_requests_total", "GET", "/v1/jobs/{job_id}", "404"): 1,
        ("http_requests_total", "other", "other", "404"): 1,
        ("http_request_seconds_count", "DELETE", "/v1/jobs/{job_id}"): 1,
    }
    assert {key: values.get(key) for key in expected} == expected
    assert {key[1] for key in scrape(ada) if key[0].startswith("user_")} == {"ada"}


@on_sqlite
def test_the_log_names_job_attempt_and_user_and_holds_no_token_and_no_forged_line(http, user, backend, caplog):
    for package in ("paceline_control", "paceline_api"):
        caplog.set_level(logging.INFO, package)
    ada = user("ada")
    token, forged = ada.headers["Authorization"].split()[1], 'boom\n{"level": "forged"}\x1b[2J'
    job_id = post(ada)
    Running(backend).claim.end(Outcome.FAILED, forged, "user_code")
    ada.post(f"/v1/jobs/{token}/cancel?token={token}")
    ada.delete(f"/v1/jobs/{job_id}")

    records = [record for record in caplog.records if record.name.startswith("paceline")]
    for formatter in (JsonFormatter(), TextFormatter()):
        text = "\n".join(map(formatter.format, records))
        assert (len(text.splitlines()), token in text, "\x1b" in text) == (len(records), False, False)
    lines = [json.loads(JsonFormatter().format(record)) for record in records]
    (failed,) = (line for line in lines if line.get("event") == "failed")
    assert (failed["job"], failed["attempt"], failed["user"], forged in failed["message"]) == (job_id, 1, "ada", True)
    assert [lines[-1][key] for key in ("message", "caller", "job")] == ["DELETE /v1/jobs/{job_id}", "ada", job_id]


DIE_IN_MID_SWEEP = """
import os, shutil, sys
from paceline_control.services import Services
from paceline.settings import Settings
from paceline_control.store.contents import garbage

cluster = Services(Settings(), timers=False)
cluster.jobs.delete(sys.argv[1])
cluster.datasets.delete("admin", "table")
unlink = os.unlink
os.unlink = lambda *arguments, **options: (unlink(*arguments, **options), os.kill(os.getpid(), 9))
garbage.collect(cluster.database, cluster.storage)
"""


@on_sqlite
def test_what_a_killed_api_had_begun_to_delete_is_swept_by_the_next(http, backend, tmp_path):
    def files():
        return [path for path in (tmp_path / "objects").rglob("*") if path.is_file()]

    upload(http)
    job_id, job = post(http), Running(backend)
    job.checkpoint()
    job.claim.end(Outcome.FINISHED)
    command = [sys.executable, "-c", DIE_IN_MID_SWEEP, job_id]
    killed = subprocess.run(command, env=clean_environment(PACELINE_HOME=tmp_path))
    assert (killed.returncode, len(files()), http.get(f"/v1/jobs/{job_id}").status_code) == (-9, 3, 404)
    with Services(backend.settings, timers=True):
        until(lambda: not names_now(tmp_path / "objects", "*/*"), 10)
