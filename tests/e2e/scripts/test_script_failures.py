"""A script's failures show, its stops lose nothing, and its ports stay on its own machine."""

import json

import pytest

from tests.e2e.commands import await_line, folder_of, log, output_of, paused, python, run
from tests.e2e.specs import kinds, story
from tests.harness.results import succeed, train


@pytest.mark.parametrize("line", ["python train.py 2>&1 | tee $PACELINE_OUTPUT/log", "python train.py\necho finished"])
def test_a_script_that_raises_fails_its_job_whatever_follows_it(client, tmp_path, line):
    job = run(client, {"command": line, "code": folder_of({"train.py": "raise RuntimeError('no data')"}, tmp_path)})
    assert (job["error"]["kind"], "RuntimeError: no data" in job["error"]["message"]) == ("user_code", True)


def test_a_script_whose_output_goes_through_tee_can_still_print_and_save_when_it_is_stopped(client, tmp_path):
    source = """
        def save(*_):
            time.sleep(0.5)
            print("saving")
            (out / "saved").write_text("on SIGTERM")
            sys.exit(0)
        signal.signal(signal.SIGTERM, save)
        print("ready")
        time.sleep(600)
    """
    code = folder_of({"a.py": python(source)["command"][-1]}, tmp_path)
    job_id = client.submit({"command": "python a.py 2>&1 | tee train.log | cat", "code": code})["id"]
    await_line(client, job_id, "ready")
    paused(client, job_id)
    assert (output_of(client, job_id)["saved"], log(client, job_id)) == (b"on SIGTERM", ["ready", "saving"])


RESUMES_WITH_A_FLAG = """
    first = int((out / "ckpt").read_text()) if "--resume" in sys.argv else 0
    print("from", first, os.environ.get("PACELINE_RESUMED"), os.environ["WANDB_RUN_ID"])
    for step in range(first + 100, 700 if attempt == 1 else first + 500, 100):
        (out / "ckpt").write_text(str(step))
        job.report({"train/loss": 1 / step}, step=step)
        job.save(step)
    if attempt == 1:
        os.kill(os.getpid(), 9)
"""


def test_a_script_that_ignores_its_checkpoint_is_said_to_have_restarted_and_that_checkpoint_is_kept(client):
    job = train(client, python(RESUMES_WITH_A_FLAG, checkpoint={"keep_last": 1}))
    [event] = [each for each in client.events(job["id"]) if each["kind"] == "restarted"]
    assert all(words in event["message"] for words in ("step 100", "step 600", "`resume_command`"))
    assert "goes on" not in story(client, job["id"])
    kept = {each["step"]: output_of(client, job["id"], each["id"]) for each in client.checkpoints(job["id"])}
    assert kept == {600: {"ckpt": b"600"}, 400: {"ckpt": b"400"}}


def test_resume_command_runs_in_an_attempt_that_has_a_checkpoint_within_the_same_run_of_wandb(client):
    spec = python(RESUMES_WITH_A_FLAG, checkpoint={"keep_last": 1})
    job_id = train(client, spec | {"resume_command": [*spec["command"], "--resume"]})["id"]
    assert log(client, job_id) == [f"from 0 None {job_id}", f"from 600 1 {job_id}"]
    assert "restarted" not in kinds(client, job_id)
    assert [each["step"] for each in client.checkpoints(job_id)] == [1000]


def test_a_log_is_no_checkpoint_to_resume_from(client):
    line = "echo begun | tee $PACELINE_OUTPUT/train.log; test $PACELINE_ATTEMPT = 2"
    job = run(client, {"command": line, "resume_command": "echo resumed"})
    succeed(client, client.resume(job["id"])["id"])
    assert log(client, job["id"]) == ["begun", "begun"]


def test_of_a_log_that_is_too_long_the_middle_is_dropped(client):
    lines = log(client, train(client, {"command": "seq 250000"})["id"])
    assert lines[:90_000] == list(map(str, range(1, 90_001)))
    assert lines[90_000].startswith("Lines are dropped here")
    assert lines[90_001:] == list(map(str, range(240_001, 250_001)))


JOINS = """
    import json, os, psutil, torch.distributed as dist
    dist.init_process_group("gloo")
    both = [psutil.Process(), psutil.Process().parent()]
    print("listening", json.dumps([each.laddr for one in both for each in one.net_connections() if not each.raddr]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "PYTHONPATH=. torchrun --standalone", "RANK=0 WORLD_SIZE=1 python"])
def test_on_one_machine_the_store_of_torch_listens_only_on_loopback(client, tmp_path, launcher):
    job = train(client, {"command": f"{launcher} a.py", "code": folder_of({"a.py": JOINS}, tmp_path)})
    addresses = json.loads(await_line(client, job["id"], "listening").partition(" ")[2])
    assert len(addresses) >= 2  # the store's and gloo's
    assert {host for host, _ in addresses} == {"127.0.0.1"}
