"""What py-spy makes of processes that are hard to read."""

import json
import os
import subprocess
import sys

import pytest

from tests.harness.compose import program

LOOKING = """
import json, os, signal, subprocess, sys
from types import SimpleNamespace as Some
from paceline_worker.visits.stacks import stacks_of

def start(line):
    source = "import ctypes, time\\ndef descend(n): descend(n - 1) if n else (print(flush=True), time.sleep(600))\\n"
    source += line
    (child := subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE)).stdout.readline()
    return child

children = [start("descend(500)"), start("ctypes.CDLL(None).prctl(4, 0, 0, 0, 0); descend(0)")]
try:
    children[0].send_signal(signal.SIGSTOP)
    roots = dict.fromkeys([each.pid for each in children], 0)
    print(stacks_of(Some(roots=lambda: roots, rank_pids=dict, launch=Some(user=Some(secrets={})))).model_dump_json())
finally:
    for each in children:
        each.kill()
"""


@pytest.mark.skipif(
    os.access("/proc/sys/kernel/yama", os.F_OK), reason="these processes are not started as a job's are"
)
def test_a_stopped_process_has_a_stack_and_one_that_may_not_be_traced_says_why_it_has_none():
    """The second has made itself undumpable, which keeps out all who lack CAP_SYS_PTRACE."""
    powerless = [program("setpriv"), "--bounding-set=-all"] * (os.getuid() == 0)
    stopped, closed = json.loads(subprocess.check_output([*powerless, sys.executable, "-c", LOOKING]))["processes"]
    assert [each["function"] for each in stopped["threads"][0]["frames"]] == ["descend"] * 100
    assert (closed["threads"], "may not trace it" in closed["error"], "ptrace_scope" in closed["error"]) == (
        [],
        True,
        True,
    )
