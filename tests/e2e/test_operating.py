"""What an operator's defaults guarantee, on a real service."""

import shutil

import pytest

from paceline import Client
from tests.e2e.specs import WINE
from tests.harness.processes import until
from tests.harness.results import train
from tests.harness.services import Embedded

pytestmark = pytest.mark.slow

STUBBORN = {"command": "trap '' TERM; echo deaf; sleep 600", "grace_seconds": 3600}


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    settings = {"PACELINE_ALLOW_USER_CODE": True, "PACELINE_MAX_GRACE_SECONDS": 1}
    with Embedded(tmp_path_factory.mktemp("operated"), "--devices", 1, "--accelerator", "cpu", **settings) as service:
        yield service


@pytest.mark.thorough
def test_an_hour_of_grace_defeats_neither_preemption_nor_a_time_limit(up):
    job_id = up.client.submit(STUBBORN)["id"]
    until(lambda: "deaf" in str(up.client.logs(job_id)), 60)
    urgent = up.client.submit(STUBBORN | {"priority": 1, "time_limit_seconds": 1})["id"]
    assert up.client.wait(urgent, 90)["error"]["kind"] == "time_limit"
    up.client.cancel(job_id)
    up.client.wait(job_id, 30)
    assert any("1 of its 3600 grace_seconds" in each["message"] for each in up.client.events(job_id))


def test_a_removed_members_job_fails_rather_than_start_from_her_checkpoint_or_from_nothing(up):
    up.client.create_project("team")
    with Client(up.url, up.client.create_user("bob")["token"]) as bob:
        up.client.add_member("team", "bob")
        hers = train(up.client, WINE | {"project": "team", "epochs": 1})["id"]
        worker = up.client.drain(up.client.workers()[0]["name"])["name"]
        his = bob.submit(WINE | {"warm_start": hers})["id"]
        up.client.remove_member("team", "bob")
        up.client.undrain(worker)
        message = f"warm_start.job: {hers} is no longer shared with bob"
        assert bob.wait(his, 60)["error"] == {"kind": "data", "message": message}


def test_a_deleted_dataset_leaves_the_cache_with_what_was_decoded_also_of_a_worker_that_was_off(up, tmp_path):
    (table := tmp_path / "t.csv").write_text("x,label\n" + "".join(f"{n},{'ab'[n % 2]}\n" for n in range(40)))
    dataset = train(up.client, WINE | {"data": {"train": str(table), "target": "label"}, "epochs": 1})["spec"]["data"]
    (folder,) = [each for each in (up.home / "cache").glob("?" * 64 + "-1") if list(each.glob("decoded-*"))]
    kept = shutil.copytree(folder, tmp_path / "kept")
    up.client.delete_dataset(dataset["train"])
    until(lambda: not folder.exists(), 20)

    up.process.kill()
    kept.rename(folder)
    up.start()
    until(lambda: not folder.exists(), 20)
