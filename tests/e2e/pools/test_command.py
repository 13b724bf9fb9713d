"""Pools of the user's own scripts, and what every pool's process does."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from paceline.errors import PacelineError
from paceline_cli.pools import command
from paceline_cli.pools.command import CommandBackend
from paceline_worker.temporary_home import temporary_home
from tests.e2e.specs import WINE, digits
from tests.harness.compose import ROOT
from tests.harness.pools import TOKEN, Steered, recipe
from tests.harness.processes import until
from tests.harness.results import succeed
from tests.harness.scripts import Script


def script(path, source):
    path.write_text(f"#!/bin/sh\ncd {shlex.quote(str(path.parent))}\n{source}\n")
    path.chmod(0o755)
    return str(path)


def steered(folder, start, stop="true", wanted=1):
    backend = CommandBackend(recipe(folder), script(folder / "start me", start), script(folder / "stop", stop))
    return Steered(recipe(folder), backend, wanted), backend


def settle(backend):
    until(lambda: all(each.state in ("running", "ended") for each in backend.pilots().values()))


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


@pytest.mark.slow
def test_a_machine_is_made_found_again_after_a_restart_and_removed(pools, tmp_path):
    start = 'echo $PACELINE_PILOT >> started; sh -c "exec $PACELINE_WORKER_COMMAND" & echo $! > $PACELINE_PILOT.pid'
    options = ["--start", script(tmp_path / "start.sh", start), "--label", "gpu=it's an A100"]
    options += ["--stop", script(tmp_path / "stop.sh", "echo $PACELINE_PILOT >> stopped")]
    pool = pools.start("command", *options)
    held = Script(tmp_path, action="hold", at=3)
    job_id = pools.submit(digits(name=held.name, epochs=1))
    try:
        held.await_hold(120)
        (worker,) = pools.workers()
        assert worker["labels"] == {"site": pools.name, "gpu": "it's an A100"}
        pool.stop(signal.SIGKILL)
        held.release()
        succeed(pools.client, job_id)
        until(lambda: not pools.workers())
        assert lines(tmp_path / "stopped") == []

        pool = pools.start("command", *options)
        assert until(lambda: lines(tmp_path / "stopped")) == lines(tmp_path / "started") == [worker["pilot"]]
        assert "tries again" not in pool.log.read_text()
        until(lambda: not list(pools.scratch.glob("paceline-*")))
    except BaseException:
        for each in tmp_path.glob("*.pid"):
            with suppress(ProcessLookupError):
                os.kill(int(each.read_text()), signal.SIGKILL)
        raise


@pytest.mark.thorough
def test_a_pool_outlasts_an_outage_of_the_service_and_removes_its_machines_when_its_token_is_revoked(
    head, pools, tmp_path
):
    start = script(tmp_path / "start.sh", "echo $PACELINE_PILOT >> started; echo waiting for a spot machine")
    stop = script(tmp_path / "stop.sh", "echo $PACELINE_PILOT >> stopped")
    pool = pools.start("command", "--start", start, "--stop", stop)
    head.process.stop()
    try:
        pool.await_(lambda: "will keep trying" in pool.log.read_text())
    finally:
        head.start()
    pools.submit(WINE)
    until(lambda: lines(tmp_path / "started"))

    pools.revoke()
    assert pool.popen.wait(60) == 1
    assert "PACELINE_WORKER_TOKEN has been revoked" in pool.log.read_text()
    assert lines(tmp_path / "stopped") == lines(tmp_path / "started")


def test_pilots_that_die_are_tried_singly_and_ever_less_often_until_a_worker_joins(tmp_path):
    dying = 'echo >> tries; test -e mended && exit; seq 100; echo "no quota for $PACELINE_WORKER_TOKEN" >&2; exit 3'
    pool, backend = steered(tmp_path, dying, "echo >> stops", wanted=3)
    tries = []
    for _ in range(70):
        pool.step()
        settle(backend)
        tries += [pool.now] * (len(lines(tmp_path / "tries")) - len(tries))
    # Each is seen to have died 10 s later. The waits are 5, 10, 20, 40, 80 and 160 s, in steps of 10 s.
    assert tries == [10, 10, 10, 30, 50, 80, 130, 220, 390]
    assert "status 3" in pool.report.fault
    assert pool.report.fault.endswith("\n99\n100\nno quota for [token]")
    assert len(lines(tmp_path / "stops")) == len(tries)

    (tmp_path / "mended").touch()
    pool.step(600)
    (pilot,) = pool.step().pilots
    pool.joined = [pilot.id]
    pool.step()
    assert (len(pool.step().pilots), pool.report.fault) == (3, None)


def test_a_pilot_that_ended_while_no_process_ran_is_cleared_away_and_is_no_fault(tmp_path):
    pool, backend = steered(tmp_path, "exit 1", "echo >> stops", wanted=0)
    backend.start(recipe(tmp_path).new_pilot())
    settle(backend)
    pool.step()
    settle(backend)
    assert (pool.step().fault, backend.pilots(), len(lines(tmp_path / "stops"))) == (None, {}, 1)


def test_a_machine_whose_worker_never_came_is_removed_and_its_output_is_the_fault(tmp_path):
    pool, backend = steered(tmp_path, "echo booted", "echo $PACELINE_PILOT > stopped")
    pool.step()
    settle(backend)
    pool.unwanted = [each.id for each in pool.step().pilots]
    pool.step()
    assert pool.step(0).fault.endswith("its worker never joined. Its last lines:\nbooted")
    assert until(lambda: lines(tmp_path / "stopped")) == pool.unwanted


def test_a_start_that_is_under_way_ends_before_the_stop_begins(tmp_path):
    slow = "trap 'sleep 0.2; echo start ended >> story; exit' TERM; echo booting; while :; do sleep 0.05; done"
    pool, backend = steered(tmp_path, slow, "echo stop began >> story")
    pool.step()
    (pilot,) = until(lambda: [each for each in pool.step().pilots if each.detail == "booting"])
    pool.wanted, pool.unwanted = 0, [pilot.id]
    until(lambda: not pool.step().pilots)
    assert (lines(tmp_path / "story"), pool.report.fault) == (["start ended", "stop began"], None)
    assert backend.pilots() == {}


def test_a_machine_that_cannot_be_removed_keeps_its_place_until_it_can(tmp_path, monkeypatch):
    pool, backend = steered(tmp_path, "echo >> starts", "test -e mended || { echo access denied; exit 1; }")
    pool.step()
    settle(backend)
    pool.joined = pool.unwanted = [each.id for each in pool.step().pilots]
    (pilot,) = until(lambda: [each for each in pool.step().pilots if "access denied" in each.detail])
    assert (pilot.state, len(lines(tmp_path / "starts"))) == ("stopping", 1)

    (tmp_path / "mended").touch()
    monkeypatch.setattr(command, "PATIENCE_SECONDS", 0)
    until(lambda: not backend.pilots())


@pytest.mark.parametrize("text", ["./absent.sh", "", "'open", __file__], ids=["absent", "empty", "quote", "no x"])
def test_a_command_that_cannot_run_is_named_at_the_start(tmp_path, text):
    with pytest.raises(PacelineError, match="--stop: "):
        CommandBackend(recipe(tmp_path), "echo one", text).check()


def test_the_recipe_for_skypilot_hands_over_all_that_its_task_needs_and_no_token_in_an_argument(tmp_path, monkeypatch):
    seen = "json.dumps([sys.argv[1:], dict(os.environ)])"
    (tmp_path / "sky").write_text(f"#!{sys.executable}\nimport json, os, sys\nprint({seen})")
    (tmp_path / "sky").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    folder, made = ROOT / "deploy/skypilot", recipe(tmp_path)
    backend = CommandBackend(made, str(folder / "start.sh"), str(folder / "stop.sh"))
    backend.start(pilot := made.new_pilot())
    settle(backend)
    backend.stop(pilot)
    until(lambda: not backend.pilots())

    (launch, environment), (down, _) = map(json.loads, lines(tmp_path / "pools" / made.key / f"{pilot}.log"))
    assert (launch[:4], down) == (["launch", "--yes", "--cluster", pilot], ["down", "--yes", pilot])
    task = yaml.safe_load((folder / "worker.yaml").read_text())
    assert launch[5:-1:2] == [*task["envs"], *task["secrets"]]
    assert [environment[name] for name in launch[5:-1:2]][::2] == [made.url, TOKEN]
    assert shlex.split(environment["PACELINE_WORKER_COMMAND"])[:4] == made.command(pilot)


@given(st.text(min_size=1, max_size=200))
def test_any_pools_name_gives_pilots_a_host_name_that_no_other_pool_claims(name):
    made = recipe(None, name)
    pilot = made.new_pilot()
    assert (pilot.encode("idna").decode(), pilot.strip("-"), pilot.lower()) == (pilot,) * 3
    assert pilot.replace("-", "").isalnum()
    assert (made.is_pilot(pilot), recipe(None, f"{name}-{pilot[-11:-7]}").is_pilot(pilot)) == (True, False)


def test_workers_on_one_node_get_a_home_each_and_that_of_a_killed_one_is_removed(tmp_path, monkeypatch):
    source = "from paceline_worker.temporary_home import *\nwith temporary_home(): os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", source], env=os.environ | {"TMPDIR": str(tmp_path)})
    (left,) = tmp_path.iterdir()
    (foreign := tmp_path / left.name.replace(socket.gethostname(), "another")).mkdir()
    (foreign / "in-use").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with temporary_home() as first, temporary_home() as second:
        assert set(tmp_path.iterdir()) == {first, second, foreign}
        assert first != second
    assert list(tmp_path.iterdir()) == [foreign]
