"""Scripts on one worker: what they find, what is kept of them, and how they stop."""

import io
import json
import os
import random
import signal
import subprocess
import time
import zipfile
from unittest import mock

import httpx
import psutil
import pytest

from paceline.client import ApiError
from tests.e2e.commands import await_line, folder_of, log, output_of, paused, points, python, run
from tests.e2e.specs import kinds, story
from tests.harness.compose import ROOT, program
from tests.harness.folders import bytes_now, files_now
from tests.harness.processes import clean_environment, until
from tests.harness.results import succeed, train
from tests.harness.services import paceline


def stored_bytes(service, prefix):
    return bytes_now(service.home / "objects" / prefix)


def test_a_script_finds_its_code_inputs_and_variables_and_leaves_its_output(client, tmp_path):
    show = """#!/bin/sh
        cat $PACELINE_INPUT_MY_CORPUS/a/b.txt $PACELINE_INPUT_ZIPPED/top/c.txt .settings > $PACELINE_OUTPUT/read
        env > $PACELINE_OUTPUT/env
    """
    code = folder_of({"bin/show": show, ".settings": "3", "corpus/a/b.txt": "1"}, tmp_path)
    (code / "bin/show").chmod(0o755)
    with zipfile.ZipFile(tmp_path / "z.zip", "w") as archive:
        archive.writestr("top/c.txt", "2")
    (code / "job.yaml").write_text(f"""
        command: bin/show && ls
        code: .
        inputs: {{my-corpus: corpus, zipped: {tmp_path}/z.zip}}
        env: {{VERSION: 3.10, CODE: 007, ON: true, RUNS: $PACELINE_OUTPUT/runs}}
    """)
    job = train(client, code / "job.yaml")
    files = output_of(client, job["id"])
    seen = dict(line.partition("=")[::2] for line in files["env"].decode().splitlines())
    assert (job["kind"], files["read"], log(client, job["id"])) == ("script", b"123", ["bin", "job.yaml"])
    expected = {"PACELINE_JOB": job["id"], "PACELINE_ATTEMPT": "1", "PET_NNODES": "1", "PET_NPROC_PER_NODE": "1"}
    expected |= {"VERSION": "3.10", "CODE": "007", "ON": "true", "CUDA_VISIBLE_DEVICES": ""}
    assert seen.items() >= (expected | {"RUNS": seen["PACELINE_OUTPUT"] + "/runs"}).items()
    assert not {"RANK", "UNLISTED", "PACELINE_HOME", "PACELINE_ALLOW_USER_CODE"} & set(seen)


def test_a_list_of_words_meets_no_shell(client):
    job = train(client, {"command": ["printf", "%s\\n", " $HOME; `id` ", "${PACELINE_ATTEMPT}x", 0.5]})
    assert (log(client, job["id"]), client.checkpoints(job["id"])) == ([" $HOME; `id` ", "1x", "0.5"], [])


def test_a_job_that_writes_to_its_input_spoils_it_for_no_other(client, tmp_path):
    inputs = {"data": folder_of({"a.txt": "clean"}, tmp_path)}
    spec = {"command": "cd $PACELINE_INPUT_DATA; cat *; echo spoilt > a.txt", "inputs": inputs}
    assert [log(client, train(client, spec)["id"]) for _ in range(2)] == [["clean"]] * 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("echo first; echo the cause >&2; exit 3", "exited with status 3. Its last lines were:\nfirst\nthe cause"),
        (["no-such-program"], "exited with status 127. Its last lines were:\nno-such-program: command not found"),
        ("kill -SEGV $$", "died (Segmentation fault). It printed nothing."),
    ],
)
def test_a_command_that_fails_is_not_retried_and_shows_its_last_lines(client, command, message):
    job = run(client, {"command": command})
    assert (job["attempt"], job["error"]) == (1, {"kind": "user_code", "message": f"The command {message}"})


def test_a_second_submit_sends_and_stores_only_what_changed_and_records_the_commit(service, client, tmp_path):
    weights = random.Random(0).randbytes(2_000_000)
    files = {"big.bin": weights, "a.sh": "cat note; wc -c < big.bin", "note": "one\n", ".gitignore": "secret"}
    code = folder_of(files | {"secret": "x"} | {f"many/{n}": str(n) for n in range(120)}, tmp_path)
    git = [program("git"), "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (
        ["init", "-b", "work"],
        ["add", "."],
        ["commit", "--no-gpg-sign", "-m", "All"],
        ["rev-parse", "HEAD"],
    ):
        commit = subprocess.run([*git, *words], cwd=code, check=True, capture_output=True, text=True).stdout.strip()
    spec, before = {"command": "sh a.sh; test ! -e secret", "code": code}, stored_bytes(service, "code")
    first = train(client, spec)
    assert first["spec"]["git"] == {"commit": commit, "branch": "work", "dirty": False}
    assert client.dry_run(spec)["code"] == first["spec"]["code"]

    (code / "note").write_text("two\n")
    stored, used = stored_bytes(service, "code"), client.me()["usage"]["stored_bytes"]
    with mock.patch.object(httpx.Client, "send", autospec=True, side_effect=httpx.Client.send) as send:
        second = train(client, spec)
    sent = sum(int(call.kwargs["request"].headers.get("content-length", 0)) for call in send.call_args_list)
    assert (stored_bytes(service, "code") - stored, second["spec"]["git"]["dirty"]) == (4, True)
    assert 0 < sent < 50_000
    assert client.me()["usage"]["stored_bytes"] - used < 50_000

    client.delete_dataset(first["spec"]["code"])
    until(lambda: stored_bytes(service, "code") == stored)
    assert log(client, train(client, second["spec"])["id"]) == ["two", "2000000"]
    client.delete_dataset(second["spec"]["code"])
    until(lambda: stored_bytes(service, "code") == before)


def test_printed_and_reported_metrics_become_points_and_a_bar_leaves_its_last_state(client):
    printing = r"""
        for percent in range(101):
            print(f"\r{percent}%", end="", file=sys.stderr)
        print("\n\x1b[1mepoch 1\x1b[0m valid loss  2.5, accuracy 50%")
        print("epoch 2 valid loss nan")
        print("valid loss soon")
    """
    expressions = {"val/loss": r"valid loss +(\S+)", "accuracy": r"accuracy (\S+)", "never": "(x{9})"}
    job = train(client, python(printing, metrics=expressions))
    assert points(client, job["id"]) == [(1, {"val/loss": 2.5, "accuracy": 50}), (2, {"val/loss": None})]
    assert log(client, job["id"])[:2] == ["100%", "epoch 1 valid loss  2.5, accuracy 50%"]
    assert all(each in story(client, job["id"]) for each in ("valid loss soon", "expression for never"))

    reporting = """
        job.report({"train/loss": 3, "note": "text"}, step=10, total_steps=20, epoch=0.5)
        time.sleep(0.7)
        job.report({"val/loss": 4}, step=10)
        job.report({"train/loss": 2})
        job.report({"train/loss": 1}, step=-1)
    """
    job_id = client.submit(python(reporting))["id"]
    streamed = {data["step"]: data["values"] for name, data in client.stream(job_id, "metrics") if name == "metrics"}
    assert points(client, job_id) == list(streamed.items())
    assert streamed == {10: {"train/loss": 3, "val/loss": 4}, 11: {"train/loss": 2}}
    job = client.job(job_id)
    assert (job["metrics"], job["progress"]["total_steps"]) == ({"train/loss": 2, "val/loss": 4}, 20)
    assert "A report was dropped" in story(client, job_id)


COUNTING = """
    state = out / "state"
    for step in range(int(state.read_text()) + 1 if state.exists() else 1, 10**6 if attempt == 1 else 0):
        job.report({"n": step}, step=step)
        time.sleep(0.01)
        print("step", step)
        if job.should_stop():
            state.write_text(str(step))
            job.save(step)
            sys.exit(5)
    print("resumed", state.read_text(), out)
"""


def test_a_script_that_polls_is_asked_to_stop_and_however_it_exits_it_is_paused(client):
    job_id = client.submit(python(COUNTING))["id"]
    await_line(client, job_id, "step", 3)
    paused(client, job_id)
    last = int(log(client, job_id)[-1].split()[1])
    assert client.checkpoints(job_id)[-1]["step"] == last
    succeed(client, client.resume(job_id)["id"])
    assert log(client, job_id)[-1].split()[:2] == ["resumed", str(last)]
    assert [each["first_step"] for each in client.attempts(job_id)] == [0, last]


HANDLING = """
    def save(*_):
        time.sleep(0.5)
        (out / "saved").write_text("on SIGTERM")
        sys.exit(0)
    signal.signal(signal.SIGTERM, save)
    print("ready", os.listdir(out))
    time.sleep(600 if attempt == 1 else 0)
"""


def test_a_preempted_script_gets_sigterm_through_its_shell_and_has_time_to_save(client, tmp_path):
    code = folder_of({"a.py": python(HANDLING)["command"][-1]}, tmp_path)
    job_id = client.submit({"command": "python a.py; echo after", "code": code, "resources": {"devices": 2}})["id"]
    await_line(client, job_id, "ready")
    train(client, {"command": "true", "priority": 1})
    succeed(client, job_id)
    assert log(client, job_id) == ["ready []", "ready ['saved']", "after"]


def test_a_script_stops_at_its_time_limit_with_its_output_kept(client):
    job = run(client, python(HANDLING, time_limit_seconds=5))
    assert (job["error"]["kind"], output_of(client, job["id"])) == ("time_limit", {"saved": b"on SIGTERM"})


STUBBORN = """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    daemon = subprocess.getoutput("setsid sleep 600 </dev/null >/dev/null 2>&1 & echo $!")
    print("pids", os.getpid(), daemon)
    time.sleep({})
"""


@pytest.mark.parametrize("ending", ["succeeded", "paused", "cancelled"])
def test_nothing_outlives_a_script_that_ignores_sigterm_and_leaves_a_daemon(client, ending):
    job_id = client.submit(python(STUBBORN.format(0 if ending == "succeeded" else 600), grace_seconds=1))["id"]
    pids, asked = map(int, await_line(client, job_id, "pids").split()[1:]), time.monotonic()
    {"paused": client.pause, "cancelled": client.cancel}.get(ending, client.job)(job_id)
    assert client.wait(job_id, 30)["state"] == ending
    assert ending != "paused" or (time.monotonic() - asked > 1 and "killed" in kinds(client, job_id))
    pids = list(pids)
    until(lambda: not any(map(psutil.pid_exists, pids)), 10)


SAVING = """
    import random
    names = [out / f"{each}.bin" for each in "abc"]
    found = {path.read_bytes() for path in out.iterdir()}
    assert not found or (len(found) == 1 and len(next(iter(found))) == 40_000 and len(os.listdir(out)) == 3), "torn"
    first = next(iter(found))[0] if found else 0
    print("from", first)
    import threading
    for step in range(first + 1, 51):
        if step == first + 2:
            threading.Timer(random.Random(attempt).uniform(0, 0.25), os.kill, [os.getpid(), 9]).start()
        for path in names:
            with path.open("wb", buffering=0) as file:
                for _ in range(4):
                    file.write(bytes([step]) * 10_000)
                    time.sleep(0.001)
        job.report({"attempt": attempt}, step=step)
        job.save(step)
    os._exit(0)
"""


@pytest.mark.slow
def test_a_script_that_is_killed_at_random_during_fifty_saves_never_gets_back_a_torn_folder(service, client):
    job = train(client, python(SAVING))
    starts = [int(line.split()[1]) for line in log(client, job["id"])]
    assert len(starts) == job["attempt"] > 5
    assert starts == sorted(set(starts))
    assert output_of(client, job["id"]) == {f"{each}.bin": bytes([50]) * 40_000 for each in "abc"}
    # A step that was reported before a kill and again after it is one point, the later.
    by_attempt = {step: attempt for attempt, first in enumerate(starts, 1) for step in range(first + 1, 51)}
    assert points(client, job["id"]) == [(step, {"attempt": attempt}) for step, attempt in by_attempt.items()]
    until(lambda: stored_bytes(service, f"jobs/{job['id']}") == 3 * 40_000)


def test_a_script_that_never_calls_save_is_stored_when_quiet_and_not_in_mid_write(client):
    source = """
        if attempt == 1:
            log = open(out / "train.log", "w", buffering=1)
            (out / "model").write_text("whole")
            while not os.path.exists("go"):
                print("busy", file=log)
                print("waiting", os.getcwd(), os.getpid())
                time.sleep(0.1)
            half = open(out / "model", "w")
            print("half", file=half, flush=True)
            print("writing")
            time.sleep(600)
        print("found", (out / "model").read_text())
    """
    job_id = client.submit(python(source, checkpoint={"every_seconds": 0.4}))["id"]
    _, folder, pid = await_line(client, job_id, "waiting").split()
    until(lambda: any("model" in each["files"] for each in client.checkpoints(job_id)))
    open(f"{folder}/go", "w").close()  # noqa: PTH123
    await_line(client, job_id, "writing")
    time.sleep(1.5)
    os.kill(int(pid), signal.SIGKILL)
    succeed(client, job_id)
    assert log(client, job_id)[-1] == "found whole"


def test_a_save_stores_only_new_files_and_the_folder_comes_back_as_it_was(service, client):
    source = """
        import mmap
        if attempt == 1:
            (out / "v1/empty").mkdir(parents=True)
            (out / "v1/big").write_bytes(os.urandom(3_000_000))
            os.utime(out / "v1/big", (1000, 1000))
            (out / "latest").symlink_to(out / "v1")
            (out / "outside").symlink_to("/etc/passwd")
            os.mkfifo(out / "pipe")
            (out / "mapped").write_bytes(b"0")
            with open(out / "mapped", "r+b") as file:
                mapped = mmap.mmap(file.fileno(), 1)
            for step in range(1, 6):
                (out / "small").write_text(str(step) * 1000)
                mapped[0] = ord("0") + step
                job.save(step)
            os.kill(os.getpid(), 9)
        print(sorted(os.listdir(out)), os.readlink(out / "latest"), sorted(os.listdir(out / "latest")))
        print((out / "v1/big").stat().st_mtime, (out / "mapped").read_text())
        (out / "small").write_text("6" * 1000)
        job.save(1)
    """
    used = client.me()["usage"]["stored_bytes"]
    job = train(client, python(source))
    assert log(client, job["id"]) == ["['latest', 'mapped', 'small', 'v1'] v1 ['big', 'empty']", "1000.0 5"]
    assert "is not stored" in story(client, job["id"])
    assert output_of(client, job["id"])["small"] == b"6" * 1000  # the latest, though its step is lower
    assert 3_000_000 < client.me()["usage"]["stored_bytes"] - used < 3_010_000
    until(lambda: stored_bytes(service, f"jobs/{job['id']}") == 3_000_000 + 3 * 1000 + 2)
    client.delete(job["id"])
    until(lambda: not stored_bytes(service, f"jobs/{job['id']}"))


def test_a_failed_script_goes_on_with_mended_code_and_its_own_output_folder(client, tmp_path):
    code = folder_of({"a.sh": "echo half > runs/state; exit 1"}, tmp_path)
    job = run(client, {"command": "sh a.sh", "code": code, "output": "./runs/"})
    (code / "a.sh").write_text("cat runs/state > runs/copy; echo weights > model.pt")
    succeed(client, client.resume(job["id"], code=code)["id"])
    assert output_of(client, job["id"]) == {"state": b"half\n", "copy": b"half\n"}
    assert "It wrote model.pt outside its output folder" in story(client, job["id"])


def test_past_each_limit_the_job_is_told_so(client):
    job = run(client, {"command": "cd $PACELINE_OUTPUT; truncate --size 300G huge; echo kept > small"})
    assert all(each in job["error"]["message"] for each in ("PACELINE_MAX_OUTPUT_BYTES", "huge (300.0 GiB)"))
    assert output_of(client, job["id"]) == {"small": b"kept\n"}
    job = run(client, python('print("a" * 60 + "!")', metrics={"slow": "^(a+)+$"}))
    assert (job["state"], "no longer applied" in story(client, job["id"])) == ("succeeded", True)


def test_a_secret_reaches_only_its_owners_jobs_that_name_it_and_is_masked(service, client):
    value = "s3cr3t-first-line\nand-the-second"
    paceline("secrets", "set", "MY_KEY", input=value + "\n", environment=service.environment)
    source = """
        key = os.environ["MY_KEY"]
        print(len(key), "x" * 3990 + key)
        raise KeyError(key)
    """
    job = run(client, python(source, secrets=["MY_KEY"]))
    lines = log(client, job["id"])
    assert (lines[0], lines[1], lines[-1]) == (f"{len(value)} {'x' * 3990}***", "***", "KeyError: '***'")
    assert log(client, train(client, {"command": "echo [$MY_KEY]"})["id"]) == ["[]"]
    assert [each["name"] for each in client.secrets()] == ["MY_KEY"]
    assert "s3cr3t" not in service.process.log.read_text()
    assert [path for path, content in files_now(service.home).items() if b"s3cr3t" in content] == []
    assert "s3cr3t" not in json.dumps([job, client.secrets(), client.events(job["id"])])

    with type(client)(service.url, client.create_user("curious")["token"]) as other:
        assert other.secrets() == []
        with pytest.raises(ApiError, match="paceline secrets set MY_KEY"):
            other.submit(job["spec"])
    client.delete_secret("MY_KEY")
    assert client.wait(client.resume(job["id"])["id"])["error"]["kind"] == "environment"


@pytest.mark.thorough
def test_with_no_service_and_no_setting_a_command_runs_in_this_folder_with_its_variables(tmp_path):
    code = folder_of({"train.py": (ROOT / "examples/scripts/plain/train.py").read_text(), "data/a": "1"}, tmp_path)
    line = "sleep 3 && python train.py && cat $PACELINE_INPUT_D/a && echo $MINE $PET_NPROC_PER_NODE"
    environment = clean_environment(PACELINE_HOME=code / "home", MINE="exported", PACELINE_STALL_SECONDS=3)
    done = paceline("run", "--devices", 3, "--input", "d=data", "--json", "--", line, cwd=code, environment=environment)
    job = json.loads(done.stdout)
    assert (job["name"], job["metrics"]["val/accuracy"] > 0.88) == ("train.py", True)
    assert job["attempt"] == 1  # its silence was not taken for a hang
    assert "epoch 30: loss" in done.stderr
    assert "\n1exported 3\n" in done.stderr
    assert zipfile.is_zipfile(io.BytesIO((code / job["checkpoint"]["folder"] / "checkpoint.pt").read_bytes()))
