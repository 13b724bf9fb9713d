"""`stack`, of scripts and of trainers."""

import pytest

from tests.e2e.commands import await_line, folder_of
from tests.e2e.inside.visiting import WAITING, shell, started, through_the_proxy
from tests.e2e.specs import WINE, held_job
from tests.harness.services import paceline

STUCK = """import time

def build(*_, **__):
    print("waiting", flush=True)
    time.sleep(600)
"""


def innermost(process):
    frame = process["threads"][0]["frames"][0]
    return frame["function"], frame["file"].rpartition("/")[2], frame["line"]


@pytest.mark.slow
def test_a_sandboxed_script_shows_each_of_its_python_processes_and_none_of_paceline(far, tmp_path):
    far.client.set_secret("KEY", "sesame")
    code = folder_of({"train.py": f"import sys, time\n{WAITING}"}, tmp_path)
    line = "RANK=0 python train.py $KEY & RANK=1 python train.py; wait"
    (job_id,) = started(far.client, {"command": line, "code": code, "secrets": ["KEY"]})
    await_line(far.client, job_id, "waiting", 2)
    (worker,) = far.client.stacks(job_id)
    first, second = sorted(worker["processes"], key=lambda each: each["rank"])
    assert (worker["worker"], worker["error"], first["command"]) == ("far", None, "python train.py ***")
    assert {innermost(first)[:2], innermost(second)[:2]} == {("wait_for_ever", "train.py")}
    assert shell(far.client, job_id, f"cat /proc/{second['pid']}/cmdline")[1] == "python\0train.py\0"
    printed = paceline("stack", job_id, environment=through_the_proxy(far)).stdout
    assert "rank 1: python train.py\n  Thread MainThread\n    wait_for_ever (train.py:5)\n    <module> (" in printed


@pytest.mark.slow
def test_a_sandboxed_trainer_shows_its_ranks_and_takes_a_command(far, tmp_path):
    code = folder_of({"stuck.py": STUCK}, tmp_path) / "stuck.py"
    trainer = {"kind": "supervised", "network": {"factory": "stuck:build"}}
    (job_id,) = started(far.client, WINE | {"trainer": trainer, "code": code})
    (rank,) = far.client.stacks(job_id)[0]["processes"]
    assert (rank["rank"], innermost(rank)[:2]) == (0, ("build", "stuck.py"))
    same = f'[ "$(readlink /proc/self/ns/mnt /proc/self/cwd)" = "$(cd /proc/{rank["pid"]}; readlink ns/mnt cwd)" ]'
    assert shell(far.client, job_id, f"{same} && ls /proc/self/fd") == (0, "0\n1\n2\n3\n", "")
    assert (shell(far.client, job_id, "exit 4")[0], far.client.job(job_id)["attempt"]) == (4, 1)


def test_a_trainer_shows_the_rank_that_holds_up_the_other(client, tmp_path):
    job, _ = held_job(client, tmp_path, devices=2)
    ranks = {each["rank"]: each["threads"][0]["frames"] for each in client.stacks(job["id"])[0]["processes"]}
    holding = {rank: "follow" in [frame["function"] for frame in frames] for rank, frames in ranks.items()}
    assert holding == {0: True, 1: False}
