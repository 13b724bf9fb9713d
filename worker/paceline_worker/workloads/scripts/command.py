"""Starts a script's command, with the variables by which it finds its data, its output folder and its peers."""

import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import paceline
from paceline.formats.checkpoint import is_mere_log
from paceline.spec import ScriptSpec
from paceline.spec.script import input_variable
from paceline_worker.workload import Launch
from paceline_worker.workloads.scripts import keeper, shell, startup
from paceline_worker.workloads.scripts.outputs.places import Places

_TORCHRUN = """#!/bin/sh
here=${0%/*}
PYTHONPATH=${here%/*}:$PYTHONPATH exec "$(PATH=${PATH#*"$here":} command -v torchrun)" "$@"
"""
"""`PYTHONPATH=. torchrun …` would otherwise lose the library."""


def has_checkpoint(launch: Launch) -> bool:
    """A script cannot resume from its logs, which are all that is stored if it was stopped before its first save."""
    aside = launch.resumed.details.get("aside", {})
    return any(not (is_mere_log(name) or name in aside) for name in launch.resumed.files)


def start(spec: ScriptSpec, launch: Launch, door: int) -> "subprocess.Popen[bytes]":
    """The keeper's process. Its stdin stops the command, and its stdout has the command's output."""
    library, places = _library(launch), Places(spec, launch)
    runtime = launch.user.runtime.showing([library], [places.tree, places.output])
    runtime = runtime.reaching(launch.rendezvous.host, launch.rendezvous.port)  # for `paceline.job`
    usual, own = _variables(spec, launch)
    first = {
        name: str(each) for name, each in {"PYTHONPATH": library, "PATH": library / "bin"}.items() if each.exists()
    }
    chosen = spec.resume_command if spec.resume_command and has_checkpoint(launch) else spec.command
    if image := runtime.image:
        view = runtime.showing([Path(paceline.__file__).parent, shell.STRICT]).view
        words = shell.words(chosen, own, image.shell)
        words = image.enter(words, image.startup(usual, own, first), view, places.work, bool(runtime.sandbox))
        runtime, variables = runtime.showing([image.root], [image.folder]), image.host_variables
    else:
        words, variables = shell.words(chosen, own), usual | own
        variables |= {name: os.pathsep.join(filter(None, [each, variables.get(name)])) for name, each in first.items()}
    command = [sys.executable, "-I", "-S", keeper.__file__, "--door", str(door), *words]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return runtime.spawn(command, variables, places.work, bufsize=0, pass_fds=[door], **pipes)


def _library(launch: Launch) -> Path:
    """What any Python that the command starts, such as a conda environment's, finds on its path."""
    (library := launch.scratch / "library").mkdir()
    (library / "paceline").symlink_to(Path(paceline.__file__).parent)
    shutil.copyfile(startup.__file__, library / "sitecustomize.py")
    if launch.nodes == 1:
        (library / startup.ON_ONE_WORKER).touch()
    if launch.nodes == 1 and (not (image := launch.user.runtime.image) or image.shell):
        (library / "bin").mkdir()
        (library / "bin/torchrun").write_text(_TORCHRUN)
        (library / "bin/torchrun").chmod(0o755)
    return library


def _variables(spec: ScriptSpec, launch: Launch) -> tuple[dict[str, str], dict[str, str]]:
    """Those that any job on this worker has, and those that are the job's own."""
    meeting, places = launch.rendezvous, Places(spec, launch)
    ours: dict[str, object] = {
        "PACELINE_JOB": launch.job_id,
        "PACELINE_ATTEMPT": launch.attempt,
        "PACELINE_OUTPUT": places.output,
        "PACELINE_CONTROL": f"{meeting.host}:{meeting.port}:{meeting.token}",
        "PWD": places.work,
        "PET_NNODES": launch.nodes,
        "PET_NPROC_PER_NODE": len(launch.devices),
        # torchrun kills its ranks so long after a signal. By default that is 30 s, whatever the job's grace.
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": math.ceil(spec.grace_seconds) + 1,
    }
    ours |= {"PACELINE_RESUMED": 1} if has_checkpoint(launch) else {}
    for name in spec.inputs:
        ours[input_variable(name)] = (dataset := launch.datasets[f"inputs.{name}"]).address or dataset.folder
    # Not RANK, which many scripts take to mean that they must start a process group.
    for name, value in {
        "NODE_RANK": launch.node,
        "MASTER_ADDR": meeting.host,
        "MASTER_PORT": meeting.spare_port,
    }.items():
        ours |= {name: value, f"PET_{name}": value}
    defaults = {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:backslashreplace"}
    defaults |= {"GLOO_SOCKET_IFNAME": launch.interface, "NCCL_SOCKET_IFNAME": f"={launch.interface}"}
    defaults |= {"WANDB_RUN_ID": launch.job_id, "WANDB_RESUME": "allow"}
    if spec.output:  # W&B writes to the working folder, of which only this is stored
        defaults["WANDB_DIR"] = str(places.output)
    if spec.resources.max_threads or not launch.whole_machine:  # else it takes the threads that it would in a shell
        defaults["OMP_NUM_THREADS"] = str(launch.threads)
    own = {name: str(value) for name, value in ours.items()}
    own |= {name: shell.expanded(value, shell.of_paceline(own)) for name, value in spec.env.items()}
    return defaults | launch.user.variables, own | launch.user.secrets
