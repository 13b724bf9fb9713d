"""The jobs that the end-to-end tests run."""

import functools
import os
import signal

from tests.harness.processes import until
from tests.harness.results import result_of, succeed, train
from tests.harness.scripts import Script

INTERVAL = 20
STEPS_AN_EPOCH = 68
TOTAL = 3 * STEPS_AN_EPOCH
HOLD = 113
"""In the middle of the second epoch, and between two checkpoints."""
LAST_BEFORE_HOLD = 100

WINE = {"trainer": {"kind": "supervised"}, "data": {"train": "builtin:wine"}, "epochs": 1}


def digits(devices=1, **more):
    """Three epochs with dropout, AdamW and a schedule, in three chunks: all that a resume could get wrong."""
    return {
        "trainer": {"kind": "supervised", "network": {"name": "mlp", "hidden": [32], "dropout": 0.2}},
        "data": {"train": "builtin:digits"},
        "epochs": 3,
        "batch_size": 24,
        "chunk_size": 9,
        "resources": {"devices": devices},
        "checkpoint": {"every_steps": INTERVAL},
    } | more


@functools.cache
def undisturbed(client, devices=1):
    job = train(client, digits(devices))
    assert job["attempt"] == 1
    return result_of(client, job["id"])


def await_checkpoint(client, job_id, step):
    until(lambda: any(each["step"] == step for each in client.checkpoints(job_id)), what=f"the checkpoint at {step}")


def held_job(client, tmp_path, devices=1, **more):
    """A job that stands in mid-epoch, 13 steps past its latest checkpoint."""
    script = Script(tmp_path, action="hold", at=HOLD)
    job_id = client.submit(digits(devices, name=script.name, **more))["id"]
    script.await_hold()
    await_checkpoint(client, job_id, LAST_BEFORE_HOLD)
    return client.job(job_id), script


def kill_in_mid_epoch(client, spec, folder, step, seconds=120):
    """Run a spec twice: with rank 0 killed just before `step`, and undisturbed."""
    script = Script(folder, action="hold", at=step)
    job_id = client.submit(spec | {"name": script.name})["id"]
    rank = script.await_hold(seconds)
    await_checkpoint(client, job_id, step - step % spec["checkpoint"]["every_steps"])
    os.kill(rank, signal.SIGKILL)
    return succeed(client, job_id, seconds), train(client, spec, seconds)


def story(client, job_id):
    return "\n".join(event["message"] for event in client.events(job_id))


def kinds(client, job_id):
    return [event["kind"] for event in client.events(job_id)]
