"""Draining, and the servers' logs, on a real cluster."""

import json

from tests.e2e.specs import TOTAL, held_job, undisturbed
from tests.harness.processes import clean_environment, until
from tests.harness.results import result_of, succeed
from tests.harness.services import paceline


def test_a_drained_worker_hands_its_job_on_and_gets_none_until_it_is_undrained(cluster, tmp_path):
    client = cluster.client
    job, script = held_job(client, tmp_path)
    (name,) = job["workers"]
    environment = clean_environment(PACELINE_URL=client.url, PACELINE_TOKEN=cluster.token)
    try:
        drained = json.loads(paceline("drain", name, "--json", environment=environment).stdout)
        assert (drained["draining"], drained["free_devices"]) == (True, 2)
        moved = succeed(client, job["id"])
        large = client.submit(job["spec"] | {"name": "large", "resources": {"devices": 3}})["id"]
        reason = "needs 3 devices; the cluster has 2, and 2 on drained workers"
        until(lambda: client.job(large)["reason"] == reason)
        client.cancel(large)
    finally:
        assert not client.undrain(name)["draining"]
    assert (moved["attempt"], name in moved["workers"]) == (2, False)
    assert script.steps() == list(range(TOTAL))
    assert result_of(client, job["id"]) == undisturbed(client)

    def story(worker):
        lines = [line for line in cluster.workers[worker].log.read_text().splitlines() if job["id"] in line]
        return {(each["job"], each["attempt"]) for each in map(json.loads, lines) if each.get("worker") == worker}

    assert (job["id"], 1) in story(name)
    assert story(moved["workers"][0]) == {(job["id"], 2)}
