"""A job with `shard_weights` on two workers that have only a token."""

import signal

import pytest
import torch

from paceline_trainers.engine.checkpoints import read_weights
from tests.e2e.specs import await_checkpoint, story
from tests.harness.processes import until
from tests.harness.results import succeed
from tests.harness.scripts import Script
from tests.harness.services import HOOKS, Embedded, joined, token_worker
from tests.trainers.pretrained.tiny import build, chats, spec_of, tune


def shards_below(folder, pattern):
    return sorted(
        path.name.removesuffix("-of-00002.safetensors") for path in folder.glob(f"**/{pattern}/shards/*-of-*")
    )


@pytest.mark.thorough
def test_a_checkpoint_that_a_worker_dies_before_storing_is_never_listed_and_the_bits_are_the_same(tmp_path):
    model, rows = build("llama", tmp_path / "llama"), chats(tmp_path / "rows.jsonl", 40)
    spec = spec_of("language_model", model, rows, epochs=2, chunk_size=4, checkpoint={"every_steps": 3})
    expected = tune(spec, tmp_path)
    script = Script(tmp_path, action="hold", at=3)
    spec |= {"shard_weights": True, "resources": {"devices": 2, "max_threads": 1}}
    own = ("--devices", 1, "--accelerator", "cpu", "--label", "site=elsewhere")
    with Embedded(tmp_path, *own, PACELINE_LEASE_SECONDS=120) as up:
        client, token = up.client, up.client.create_worker_token("lab")["token"]
        workers = {name: token_worker(up.url, token, tmp_path, name, PYTHONPATH=HOOKS) for name in ("east", "west")}
        worker = workers["west"]
        try:
            for name, each in workers.items():
                joined(client, each, name)
            job_id = client.submit(spec | {"name": script.name})["id"]
            script.await_hold(180)
            await_checkpoint(client, job_id, 3)

            # Its rank goes on to the end, and so does the other worker, which stores its shard of the last checkpoint.
            worker.popen.send_signal(signal.SIGSTOP)
            script.release()
            until(lambda: any(each["free_devices"] for each in client.workers() if each["name"] == "east"), 120)
            assert shards_below(tmp_path / "west", "step-8")
            assert [each["step"] for each in client.checkpoints(job_id)] == [3]
            worker.kill()

            script.change(action="hold", at=4)
            for name in ("held", "released"):
                (script.folder / name).unlink()
            worker.start()
            script.await_hold(180)
            fetched = sorted(shards_below(tmp_path / name, "resume") for name in workers)
            assert fetched == [["model-00000", "state-00000"], ["model-00001", "state-00001"]]
            script.release()
            job = succeed(client, job_id)
        finally:
            for each in workers.values():
                each.kill()
        assert (job["attempt"], "from the checkpoint at step 3" in story(client, job_id)) == (2, True)
        found = [{"epoch": each["epoch"], "step": each["step"], **each["values"]} for each in client.metrics(job_id)]
        assert found == expected.epochs
        client.download(job_id, tmp_path / "latest", checkpoint="latest")
        torch.testing.assert_close(read_weights(tmp_path / "latest"), expected.weights, rtol=0, atol=0)
        again = client.submit(spec | {"warm_start": job_id})  # it waits, as the workers are gone
        assert again["spec"]["warm_start"]["checkpoint"].startswith("ckpt-")
        best = [each.step for each in expected.saved if each.improved][-1]
        assert [each["step"] for each in client.checkpoints(job_id) if each["best"]] == [best]
