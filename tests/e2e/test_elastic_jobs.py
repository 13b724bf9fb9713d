"""An elastic job on a real cluster."""

from tests.e2e.commands import python
from tests.e2e.specs import TOTAL, digits, kinds, undisturbed
from tests.harness.processes import until
from tests.harness.results import result_of, succeed
from tests.harness.scripts import Script


def test_it_starts_small_grows_makes_room_and_outlives_a_worker_with_the_bits_of_one_device(cluster, tmp_path):
    client, script = cluster.client, Script(tmp_path, sleep=0.6)

    def occupy(devices):
        job_id = client.submit(python("time.sleep(600)", resources={"devices": devices}, priority=-1))["id"]
        until(lambda: client.job(job_id)["state"] == "running")
        return job_id

    def await_training_on(ranks):
        until(
            lambda: (last := client.attempts(job_id)[-1:]) and last[0]["ranks"] == ranks and last[0]["started_at"], 120
        )
        taken = len(script.steps())
        until(lambda: len(script.steps()) > taken)

    other = occupy(3)
    spec = digits(name=script.name, resources={"devices": 4, "min_devices": 1}, shard_optimizer=True)
    job_id = client.submit(spec)["id"]
    await_training_on(1)
    client.cancel(other)
    await_training_on(4)
    other = occupy(1)  # although its priority is lower
    await_training_on(3)
    assert script.steps() == list(range(len(script.steps())))

    client.cancel(other)
    cluster.workers["west"].kill()
    await_training_on(2)
    script.change(sleep=0)
    succeed(client, job_id)
    assert script.steps()[-1] == TOTAL - 1
    assert result_of(client, job_id) == undisturbed(client)
    assert (kinds(client, job_id).count("resized"), "preempted" in kinds(client, job_id)) == (3, False)
