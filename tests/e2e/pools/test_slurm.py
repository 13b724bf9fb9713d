"""Pools on a real Slurm."""

import json
import math
import os
import shlex
import signal
import sys
import time

import pytest

from paceline.errors import PacelineError
from paceline_cli.pools.slurm import SlurmBackend
from tests.e2e.commands import await_line
from tests.e2e.specs import TOTAL, WINE, await_checkpoint, digits
from tests.harness.compose import ROOT, program
from tests.harness.pools import TOKEN, Steered, recipe
from tests.harness.processes import until
from tests.harness.results import result_of, succeed, train
from tests.harness.scripts import Script
from tests.harness.slurm import Slurm

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared_slurm():
    with Slurm() as slurm:
        yield slurm


@pytest.fixture
def slurm(shared_slurm, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(shared_slurm.settings["SLURM_CONF"]))
    yield shared_slurm
    monkeypatch.undo()
    shared_slurm.clear()


def checked(home, *options, setup="", **more):
    (backend := SlurmBackend(recipe(home, **more), list(options), setup)).check()
    return backend


def stand_in(folder, name, source):
    """A program that comes before the real one on the PATH."""
    (path := folder / "bin" / name).parent.mkdir(exist_ok=True)
    path.write_text(source)
    path.chmod(0o755)
    return f"{path.parent}:{os.environ['PATH']}"


def test_a_trainer_outlasts_a_time_limit_an_scancel_and_a_dead_node_and_the_pool_returns_to_nothing(
    slurm, pools, tmp_path
):
    client = pools.client
    pool = pools.start("slurm")
    spec = digits(resources={"max_threads": 1})
    expected = result_of(client, train(client, spec)["id"])
    assert slurm.jobs() == []
    script = Script(tmp_path, action="hold", at=33)
    began, job_id = time.monotonic(), pools.submit(spec | {"name": script.name})

    def held(next_hold):
        script.await_hold(120)
        script.change(action="hold", at=next_hold)
        (script.folder / "held").unlink()
        return until(lambda: len(jobs := slurm.jobs()) == 1 and jobs[0])

    # The limit comes when the worker has started, so only Slurm's signal can warn it.
    first = held(next_hold=75)
    minutes = math.ceil((time.monotonic() - began + 41) / 60)
    slurm.run("scontrol", "update", f"JobId={first['id']}", f"TimeLimit={minutes}")
    until(lambda: client.job(job_id)["attempt"] == 2, 180, pause=0.3)
    second = held(next_hold=153)
    slurm.run("scancel", second["id"])
    third = held(next_hold=None)
    await_checkpoint(client, job_id, 140)
    slurm.kill_node(third["node"])

    assert succeed(client, job_id)["attempt"] == 4
    assert result_of(client, job_id) == expected
    assert script.steps() == [*range(154), *range(140, TOTAL)]
    assert slurm.jobs("TIMEOUT") == []
    until(lambda: not slurm.jobs("PENDING,RUNNING") and not pools.workers(), pause=0.3)
    until(lambda: not list(pools.scratch.glob("paceline-*")))
    assert "tries again" not in pool.log.read_text()


@pytest.mark.thorough
def test_torchrun_spans_two_pilots_and_the_first_waits_for_a_slow_second_across_a_restart(slurm, pools):
    client = pools.client
    slurm.run("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=busy")
    pool = pools.start("slurm")
    overrides = {"resources": {"devices": 2, "require": {"site": pools.name}}}
    (token,) = pools.folder.glob("home/pools/*/token")
    overrides["command"] = f"test ! -e {token}; torchrun train.py --epochs 10 --out $PACELINE_OUTPUT"
    job_id = client.submit(ROOT / "examples/scripts/torchrun/job.yaml", overrides=overrides)["id"]
    (first,) = until(pools.workers, 120)
    pilots = slurm.jobs()
    assert sorted(each["state"] for each in pilots) == ["PENDING", "RUNNING"]

    pool.stop(signal.SIGKILL)
    pools.start("slurm")
    time.sleep(4)  # longer than --idle-seconds
    assert (slurm.jobs(), [each["id"] for each in pools.workers()]) == (pilots, [first["id"]])
    slurm.run("scontrol", "update", "NodeName=n2", "State=RESUME")

    job = succeed(client, job_id, 180)
    assert (len(job["workers"]), first["name"] in job["workers"]) == (2, True)
    assert await_line(client, job_id, "epoch 10").startswith("epoch 10 on 2 ranks")
    until(lambda: not slurm.jobs() and not pools.workers(), pause=0.3)


@pytest.mark.thorough
def test_a_requeued_pilot_keeps_its_place_and_is_not_taken_for_the_worker_that_was_lost(slurm, pools, tmp_path):
    client = pools.client
    pools.start("slurm", "--max-workers=1")
    script = Script(tmp_path, action="hold", at=33)
    job_id = pools.submit(digits(name=script.name))
    script.await_hold(120)
    (old,), (pilot,) = pools.workers(), slurm.jobs()

    slurm.run("scontrol", "requeue", pilot["id"])
    pools.await_reason(job_id, "BeginTime")
    assert [(each["id"], each["state"]) for each in slurm.jobs()] == [(pilot["id"], "PENDING")]
    slurm.run("scontrol", "update", f"JobId={pilot['id']}", "StartTime=now")

    (new,) = until(pools.workers, 200)
    assert (new["pilot"], new["id"] != old["id"]) == (pilot["name"], True)
    assert succeed(client, job_id)["attempt"] == 2
    assert script.steps() == list(range(TOTAL))


def test_a_pending_pilot_counts_as_capacity_and_goes_with_its_job_and_a_second_process_replaces_the_first(slurm, pools):
    first = pools.start("slurm", "--", "--partition=closed", SQUEUE_PARTITION="main")
    job_id = pools.submit(WINE)
    pools.await_reason(job_id, "PartitionDown")
    (pilot,) = slurm.jobs()

    pools.start("slurm", "--", "--partition=closed")
    assert first.popen.wait(60) == 1
    assert pools.name in first.log.read_text().splitlines()[-1]
    assert slurm.jobs() == [pilot]

    pools.client.cancel(job_id)
    until(lambda: not slurm.jobs(), pause=0.3)


def test_a_waiting_jobs_reason_has_the_last_lines_of_a_pilot_that_died_at_its_start(slurm, pools):
    pools.start("slurm", "--setup", "echo no such module: cuda/99; false")
    reason = pools.await_reason(pools.submit(WINE), "no such module: cuda/99")
    assert "FAILED" in reason


def test_a_wrong_address_token_or_option_is_named_at_the_start(slurm, pools):
    assert "http://127.0.0.1:1" in pools.refusal("slurm", PACELINE_URL="http://127.0.0.1:1")
    assert "PACELINE_WORKER_TOKEN" in pools.refusal("slurm", PACELINE_WORKER_TOKEN="wrong")
    assert "invalid partition specified: gpu" in pools.refusal("slurm", "--", "--partition=gpu")
    assert "--label" in pools.refusal("slurm", "--label", "A100")
    assert pools.name not in [each["name"] for each in pools.client.pools()]


@pytest.mark.parametrize(
    ("options", "setup", "words"),
    [
        ("--gres=gpu:4", "", "--gres=gpu:4.*Invalid generic resource"),
        ("--partitoin=main", "", "unrecognized option '--partitoin=main'"),
        ("--cpus-per-task=64", "", "--cpus-per-task=64.*never start"),
        ("--partition=short --time=60", "", "--time=60.*never start"),
        ("-J mine", "", "leave out sbatch's option -J"),
        ("--output=x.log", "", "leave out sbatch's option --output"),
        ("--signal USR1@90", "", "leave out sbatch's option --signal"),
        ("--nodes=2", "", "--max-workers"),
        ("-N 12", "", "--max-workers"),
        ("--array=1-4", "", "--max-workers"),
        (f"--exclusive {ROOT}/.ci/run", "", "one of them is a script"),
        (f"--export=ALL,KEY={TOKEN}", "", "take the token out"),
        ("", "module load 'cuda", "--setup is not a shell command"),
    ],
    ids=lambda value: value[:12],
)
def test_what_would_break_every_pilot_is_refused(slurm, tmp_path, options, setup, words):
    with pytest.raises(PacelineError, match=words):
        checked(tmp_path, *options.split(), setup=setup)
    assert slurm.jobs() == []


@pytest.mark.parametrize(
    ("options", "retires"),
    [
        ([], None),
        (["-p", "short", "-N", "1"], 45),
        (["--time=4:00:00", "--nodes=1", "--export=NONE"], 4 * 3600 - 150),
    ],
    ids=["no limit", "the partition's default", "a given limit"],
)
def test_the_worker_is_the_batch_process_and_retires_in_time_and_only_it_sees_the_token(
    slurm, tmp_path, monkeypatch, options, retires
):
    seen = "[os.getpid(), os.environ['SLURM_TASK_PID'], sys.argv[1:], dict(os.environ)]"
    path = stand_in(tmp_path, "paceline", f"#!{sys.executable}\nimport json, os, sys\nprint(json.dumps({seen}))")
    spy = f'#!/bin/sh\n{{ env; echo "$@"; }} >> {tmp_path}/public\ntee -a {tmp_path}/public | {program("sbatch")} "$@"'
    monkeypatch.setenv("PATH", stand_in(tmp_path, "sbatch", spy))
    for name in ("PACELINE_WORKER_TOKEN", "A_COPY"):
        monkeypatch.setenv(name, TOKEN)
    monkeypatch.setenv("PACELINE_TOKEN", "the administrator's")
    monkeypatch.setenv("PACELINE_ALLOW_USER_CODE", "true")
    name, label = f"it's $(touch {tmp_path}/ran) | %j", f'--label=a=`touch {tmp_path}/ran` "$HOME" {{b}}'
    home = tmp_path / "a home, 100%j"
    backend = SlurmBackend(made := recipe(home, name, [label]), options, f"PATH={shlex.quote(path)}")
    backend.check()
    began = time.time()
    backend.start(pilot := made.new_pilot())
    until(lambda: backend.pilots()[pilot].state == "ended", pause=0.2)

    log = (home / "pools" / made.key / f"{pilot}.log").read_text()
    pid, batch_pid, arguments, environment = json.loads(log.splitlines()[-1])
    assert pid == int(batch_pid)
    assert arguments[:5] == ["worker", f"--pool={name}", f"--pilot={pilot}", label, "--temporary-home"]
    assert not (tmp_path / "ran").exists()
    seconds = [int(each.removeprefix("--retire-after=")) for each in arguments[5:]]
    assert [retires - (time.time() - began) - 2 <= each <= retires for each in seconds] == [True] * bool(retires)
    assert (environment["PACELINE_WORKER_TOKEN"], environment["PACELINE_URL"]) == (TOKEN, made.url)
    assert environment["PACELINE_ALLOW_USER_CODE"] == "true"
    public = (tmp_path / "public").read_text()
    assert ("--signal=B:TERM" in public, 'exec "$@"' in public) == (True, True)
    assert (TOKEN in public, "administrator" in public) == (False, False)
    assert [oct(each.stat().st_mode)[-3:] for each in home.rglob("token")] == ["600"]


def test_while_squeue_fails_no_pilot_is_taken_for_gone_and_it_is_asked_ever_less_often(slurm, tmp_path, monkeypatch):
    down, calls = tmp_path / "down", tmp_path / "calls"
    source = f'#!/bin/sh\necho >> {calls}\n[ -e {down} ] && cat {down} >&2 && exit 1\nexec {program("squeue")} "$@"'
    monkeypatch.setenv("PATH", stand_in(tmp_path, "squeue", source))
    pool = Steered(recipe(tmp_path), checked(tmp_path, "--partition=closed"), wanted=3)
    calls.unlink()
    pool.step()
    assert (len(pool.step().pilots), len(calls.read_text())) == (3, 2)

    down.write_text("slurm_load_jobs error: Socket timed out on send/recv operation")
    reports = [pool.step() for _ in range(16)]
    assert {(each.pilots, "Socket timed out" in each.fault) for each in reports} == {(None, True)}
    assert len(calls.read_text()) == 2 + 5  # after 0, 10, 30, 70 and 150 s

    down.unlink()
    report = pool.step(120)
    assert (sorted(each.id for each in report.pilots), report.fault) == (sorted(j["name"] for j in slurm.jobs()), None)
    assert len(report.pilots) == 3


def test_a_submit_whose_answer_is_lost_makes_one_pilot_however_late_slurm_acts_on_it(slurm, tmp_path, monkeypatch):
    sbatch, late = program("sbatch"), tmp_path / "late"
    lost = "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2; exit 1"
    source = f'#!/bin/sh\ncat > {late}.sh\necho {sbatch} "$@" {late}.sh >> {late}\n{lost}'
    monkeypatch.setenv("PATH", stand_in(tmp_path, "sbatch", source))
    pool = Steered(recipe(tmp_path), SlurmBackend(recipe(tmp_path), ["--partition=closed"], ""), wanted=1)
    for _ in range(3):
        report = pool.step()
    assert [each.detail for each in report.pilots] == ["sbatch has not answered"]

    (submit,) = late.read_text().splitlines()
    slurm.run(*submit.split())
    (job,) = slurm.jobs()
    assert [(each.id, job["id"] in each.detail) for each in pool.step().pilots] == [(job["name"], True)]
    assert late.read_text().splitlines() == [submit]


def test_a_pool_can_start_while_every_node_is_drained(slurm, tmp_path):
    slurm.run("scontrol", "update", "NodeName=n1,n2", "State=DRAIN", "Reason=maintenance")
    assert checked(tmp_path).pilots() == {}


def test_a_pilot_that_slurm_takes_but_would_never_start_is_cancelled_with_its_reason(slurm, tmp_path):
    pool = Steered(recipe(tmp_path), SlurmBackend(recipe(tmp_path), ["--partition=short", "--time=60"], ""), wanted=1)
    pool.step()
    pool.wanted = 0
    until(lambda: pool.step().fault, pause=0.3)
    assert "is PENDING (Partition" in pool.report.fault
    assert slurm.jobs() == []
