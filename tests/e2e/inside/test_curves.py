"""The curves of jobs that report nothing themselves."""

from tests.e2e.commands import output_of, python
from tests.e2e.specs import held_job, kinds
from tests.harness.processes import until
from tests.harness.results import succeed, train

RUN = "https://wandb.example/team/vision/runs/1"
UNCHANGED = f"""
import os, time
from tensorboardX import SummaryWriter

attempt, held = int(os.environ["PACELINE_ATTEMPT"]), b"x" * 300_000_000
print("wandb: View run at {RUN}")
with SummaryWriter(f"runs/version_{{attempt}}") as run, SummaryWriter("/tmp/logs") as other:
    for step in [[10, 20, 30], [30, 40], [1]][attempt - 1]:
        run.add_scalar("loss", attempt, step)
    other.add_scalar("elsewhere", 0.5, 1)
with open("model.pt", "wb") as file:
    file.write(bytes([attempt]) * 5_000_000)
time.sleep(600 if attempt < 3 else 0)
"""


def curve(client, job_id, name):
    return {each["step"]: each["values"][name] for each in client.metrics(job_id) if name in each["values"]}


def test_an_unchanged_script_in_a_token_workers_sandbox_has_its_curves_its_memory_and_its_link(far):
    client = far.client
    job_id = client.submit({"command": ["python", "-c", UNCHANGED]})["id"]
    until(lambda: curve(client, job_id, "loss") == {10: 1, 20: 1, 30: 1} and curve(client, job_id, "elsewhere"))
    point = until(lambda: [each for each in client.system(job_id) if each["values"]["disk_bytes"] >= 5e6])[-1]
    assert (point["worker"], point["values"].keys()) == ("far", {"cpu", "memory_bytes", "disk_bytes"})
    assert 300e6 < point["values"]["memory_bytes"] < 900e6
    until(lambda: any(each["values"]["memory_bytes"] > 300e6 for each in client.worker_system("far")))

    for expected in ({10: 1, 20: 1, 30: 2, 40: 2}, {1: 3, 10: 1, 20: 1, 30: 2, 40: 2}):
        assert "restarted" not in kinds(client, job_id)
        client.pause(job_id)
        assert client.wait(job_id, 60)["state"] == "paused"
        client.resume(job_id)
        until(lambda expected=expected: curve(client, job_id, "loss") == expected)
    assert succeed(client, job_id)["tracker_runs"] == [{"tracker": "wandb", "url": RUN}]
    assert "restarted" in kinds(client, job_id)


def test_a_score_in_event_files_picks_the_best_checkpoint_and_a_reported_curve_is_not_drawn_twice(far):
    source = """
        from tensorboardX import SummaryWriter
        run = SummaryWriter("runs")
        for step, loss in enumerate([0.9, 0.1, 0.5], 1):
            run.add_scalar("val/loss", loss, step)
            run.add_scalar("train_loss", 7, 100 * step)
            job.report({"train/loss": loss}, step=step)
            (out / "model").write_text(str(loss))
            job.save(step)
        run.close()
    """
    job = train(far.client, python(source))
    items = [(each["step"], each["values"]) for each in far.client.metrics(job["id"])]
    assert items == [(step, {"train/loss": at, "val/loss": at}) for step, at in enumerate([0.9, 0.1, 0.5], 1)]
    assert (output_of(far.client, job["id"], "best")["model"], job["progress"]["step"]) == (b"0.1", 3)


def test_a_trainer_that_no_limit_watches_has_system_curves_too(client, tmp_path):
    job, script = held_job(client, tmp_path)
    values = until(lambda: client.system(job["id"]))[-1]["values"]
    script.release()
    succeed(client, job["id"])
    assert (10e6 < values["memory_bytes"] < 2e9, "cpu" in values, "disk_bytes" in values) == (True, True, True)
    assert until(lambda: client.workers()[0]["system"])["disk_total_bytes"] > 0
