"""A backup of a running embedded service, made and restored as docs/operations.md says."""

import shutil
import sqlite3
from contextlib import closing

from paceline import Client
from tests.e2e.specs import LAST_BEFORE_HOLD, WINE, held_job, undisturbed
from tests.harness.results import result_of, succeed, train
from tests.harness.services import Embedded


def test_a_restored_service_has_its_users_and_results_and_ends_a_running_job_with_the_same_bits(service, tmp_path):
    token = service.client.create_user("restored")["token"]
    with Client(service.url, token) as user:
        finished = train(user, WINE)["id"]
        result = result_of(user, finished)
        running, script = held_job(user, tmp_path)

    restored = Embedded(tmp_path, "--devices", 2, "--accelerator", "cpu")
    restored.home.mkdir()
    with (
        closing(sqlite3.connect(service.home / "paceline.db")) as live,
        closing(sqlite3.connect(restored.home / "paceline.db")) as copy,
    ):
        live.backup(copy)
    for job_id in (finished, running["id"]):  # the other objects are other tests'
        shutil.copytree(service.home / "objects/jobs" / job_id, restored.home / "objects/jobs" / job_id)
    for name in ("token", "worker.name"):
        shutil.copy(service.home / name, restored.home)
    script.release()

    with restored, Client(restored.url, token) as user:
        assert [job["id"] for job in user.jobs()] == [running["id"], finished]
        assert user.download(finished, tmp_path / "model")["files"]["model.safetensors"]["sha256"] == result["best"][1]
        succeed(user, running["id"])
        assert [each["first_step"] for each in user.attempts(running["id"])] == [0, LAST_BEFORE_HOLD]
        assert result_of(user, running["id"]) == undisturbed(service.client)
