"""Backups of an embedded service that are taken while a job runs."""

import json
import sqlite3
from contextlib import closing

import pytest

from paceline import Client
from tests.e2e.specs import LAST_BEFORE_HOLD, WINE, held_job, undisturbed
from tests.harness.compose import program
from tests.harness.folders import files_now
from tests.harness.processes import until
from tests.harness.results import result_of, succeed, train
from tests.harness.services import Embedded, paceline


@pytest.mark.slow
def test_a_restored_service_has_its_users_and_results_and_ends_running_jobs_with_the_same_bits(service, tmp_path):
    token = service.client.create_user("restored")["token"]
    restored = Embedded(tmp_path, "--devices", 2, "--accelerator", "cpu")
    with Client(service.url, token) as user:
        finished = train(user, WINE)["id"]
        result = result_of(user, finished)
        (careful, script), (careless, other_script) = (held_job(user, tmp_path) for _ in range(2))
        paceline("backup", "--out", restored.home, environment=service.environment)
        with closing(sqlite3.connect(restored.home / "paceline.db")) as copy:
            rows = copy.execute("SELECT files FROM checkpoints WHERE job_id = ?", [careless["id"]])
            listed = {file["key"] for (files,) in rows for file in json.loads(files).values()}
        with closing(sqlite3.connect(service.home / "paceline.db")) as live:
            (meeting,) = live.execute("SELECT rendezvous FROM attempts WHERE job_id = ?", [careful["id"]]).fetchone()
        copied = b"".join(each.read_bytes() for each in restored.home.glob("paceline.db*"))
        assert json.loads(meeting)["token"].encode() not in copied
        script.release()
        other_script.release()
        succeed(user, careless["id"])

    # As if this job's objects had been copied long after the database, with nothing to hold them.
    for path, content in files_now(service.home / "objects/jobs" / careless["id"]).items():
        (target := restored.home / path.relative_to(service.home)).parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)
    for key in listed:
        (restored.home / "objects" / key).unlink()
    with closing(sqlite3.connect(restored.home / "paceline.db")) as copy, copy:  # other tests' jobs
        copy.execute("UPDATE jobs SET state = 'cancelled' WHERE owner != 'restored'")

    with restored, Client(restored.url, token) as user:
        assert [job["id"] for job in user.jobs()] == [careless["id"], careful["id"], finished]
        assert user.download(finished, tmp_path / "model")["files"]["model.safetensors"]["sha256"] == result["best"][1]
        for job, step in ((careful, LAST_BEFORE_HOLD), (careless, 0)):
            succeed(user, job["id"])
            assert [each["first_step"] for each in user.attempts(job["id"])] == [0, step]
            assert result_of(user, job["id"]) == undisturbed(service.client)


def test_no_object_is_deleted_while_a_backups_command_runs(service):
    job_id = train(service.client, WINE)["id"]
    objects = service.home / "objects/jobs" / job_id
    script = f"{program('paceline')} delete {job_id} && sleep 2 && ls {objects} && exit 7"
    done = paceline("backup", "--", "sh", "-c", script, environment=service.environment, check=False)
    assert (done.returncode, done.stdout) == (7, "attempt-1\n")
    until(lambda: not objects.exists(), 20)
