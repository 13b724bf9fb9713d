"""Starts a script's command, with the variables by which it finds its data, its output folder and its peers."""

import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import paceline
from paceline.spec import ScriptSpec
from paceline.spec.script import input_variable
from paceline_worker.sandbox import spawn
from paceline_worker.scripts import keeper
from paceline_worker.workload import Launch

_OUR_VARIABLE = re.compile(r"\$(PACELINE_\w+)|\$\{(PACELINE_\w+)\}")


def output_folder(spec: ScriptSpec, launch: Launch) -> Path:
    return launch.scratch / "work" / spec.output if spec.output else launch.scratch / "output"


def start(spec: ScriptSpec, launch: Launch) -> "subprocess.Popen[bytes]":
    """The keeper's process. Its stdin stops the command, and its stdout has the command's output."""
    # Any Python that the command starts, such as a conda environment's, can then import `paceline.job`.
    (library := launch.scratch / "library").mkdir()
    (library / "paceline").symlink_to(Path(paceline.__file__).parent)
    output, sandbox = str(output_folder(spec, launch)), launch.user.sandbox
    if sandbox:
        sandbox = [*sandbox, "--ro-bind", str(library), str(library), "--bind", output, output]
    variables = _variables(spec, launch, library)
    command = [sys.executable, "-I", "-S", keeper.__file__, *_words(spec.command, variables)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return spawn(command, variables, sandbox, cwd=launch.scratch / "work", bufsize=0, **pipes)


def _words(command: str | list[str], variables: dict[str, str]) -> list[str]:
    if isinstance(command, str):
        return [shutil.which("bash") or "sh", "-c", command]
    return [_expanded(word, variables) for word in command]


def _expanded(text: str, variables: dict[str, str]) -> str:
    """Where no shell is involved, only Paceline's own variables are expanded."""
    return _OUR_VARIABLE.sub(lambda found: variables.get(found[1] or found[2], found[0]), text)


def _variables(spec: ScriptSpec, launch: Launch, library: Path) -> dict[str, str]:
    meeting = launch.rendezvous
    ours: dict[str, object] = {
        "PACELINE_JOB": launch.job_id,
        "PACELINE_ATTEMPT": launch.attempt,
        "PACELINE_OUTPUT": output_folder(spec, launch),
        "PACELINE_CONTROL": f"{meeting.host}:{meeting.port}:{meeting.token}",
        "PWD": launch.scratch / "work",
        "PET_NNODES": launch.nodes,
        "PET_NPROC_PER_NODE": len(launch.devices),
        # torchrun kills its ranks so long after a signal. By default that is 30 s, whatever the job's grace.
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": math.ceil(spec.grace_seconds) + 1,
    }
    ours |= {input_variable(name): launch.datasets[f"inputs.{name}"].folder for name in spec.inputs}
    # Not RANK, which many scripts take to mean that they must start a process group.
    for name, value in {
        "NODE_RANK": launch.node,
        "MASTER_ADDR": meeting.host,
        "MASTER_PORT": meeting.spare_port,
    }.items():
        ours |= {name: value, f"PET_{name}": value}
    defaults = {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:backslashreplace"}
    defaults |= {"GLOO_SOCKET_IFNAME": launch.interface, "NCCL_SOCKET_IFNAME": f"={launch.interface}"}
    if spec.resources.max_threads or not launch.whole_machine:  # else it takes the threads that it would in a shell
        defaults["OMP_NUM_THREADS"] = str(launch.threads)
    variables = defaults | launch.user.variables | {name: str(value) for name, value in ours.items()}
    variables |= {name: _expanded(value, variables) for name, value in spec.env.items()} | launch.user.secrets
    return variables | {"PYTHONPATH": os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), str(library)]))}
