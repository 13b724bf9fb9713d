"""The checks that need torch: the driver, each device, and an all-reduce. Only their forks touch CUDA."""

import os
import socket
import subprocess
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from functools import partial

import torch

from paceline.errors import PacelineError
from paceline_trainers.engine import Group
from paceline_trainers.engine.compile.compilers import missing_compiler, missing_toolkit
from paceline_worker.devices import LOOPBACK, find_interface
from paceline_worker.doctor.checks import SECONDS, Check, CheckError, Finding, as_completed, run_checks
from paceline_worker.runtime.probe import diagnose, probe

VALUES = 1 << 18

LOST = "A GPU may be lost. Look for Xid errors in dmesg, and reboot."
NCCL_REMEDY = (
    "Run this again with NCCL_DEBUG=INFO to see why. If NCCL_P2P_DISABLE=1 mends it, turn off PCIe ACS or the IOMMU, "
    "or start the worker with that variable."
)
GLOO_REMEDY = "Check GLOO_SOCKET_IFNAME, and that no firewall blocks connections within this machine."


def examine(accelerator: str) -> Generator[Finding, None, int]:
    """Returns the number of GPUs that a worker would offer."""
    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    yield Finding("torch", "ok", f"{torch.__version__}, {build}")
    gpus = 0
    if accelerator != "cpu":
        ((_, result),) = as_completed([partial(_check_driver, required=accelerator == "cuda")])
        failed = isinstance(result, PacelineError)
        finding, gpus = (Finding("driver", "failed", f"{result}. {LOST}"), 0) if failed else result
        yield finding
    names = [f"cuda:{index}" for index in range(gpus)] or ["cpu"]
    remedy = LOST if gpus else "Install a build of torch that suits this processor."
    findings = list(run_checks([Check(name, partial(_check_device, name), remedy) for name in names]))
    yield from findings
    if gpus:
        remedy = "Only jobs with `compile` need the toolkit."
        yield from run_checks([Check("CUDA toolkit", _check_toolkit, remedy, required=False)])
    working = [each.check for each in findings if each.status == "ok"]
    ranks, remedy = (working, NCCL_REMEDY) if len(working) > 1 else (["cpu", "cpu"], GLOO_REMEDY)
    yield _check_collective(ranks, remedy)
    return gpus


def _check_driver(required: bool) -> tuple[Finding, int]:
    version = _driver_version()
    driver = f"NVIDIA driver {version}" if version else "The NVIDIA driver"
    try:
        torch.cuda.init()
    except Exception as error:
        # torch counts GPUs through NVML, which sees them even where CUDA does not start.
        has_gpus = bool(version or torch.cuda.device_count())
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        fault = diagnose(error) + (f" This machine has driver {version}." if version else "")
        if required or (has_gpus and torch.version.cuda and not hidden):
            return Finding("driver", "failed", fault), 0
        if has_gpus:
            return Finding("driver", "warning", f"Jobs will run on the CPU. {fault}"), 0
        return Finding("driver", "ok", "No GPU was found, so jobs will run on the CPU."), 0
    return Finding("driver", "ok", f"{driver} runs CUDA {torch.version.cuda}."), torch.cuda.device_count()


def _driver_version() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.partition("\n")[0]
    return None


def _check_device(name: str) -> str:
    if fault := probe(name):
        raise CheckError(fault)
    model = "The CPU" if name == "cpu" else torch.cuda.get_device_name(name)
    return f"{model} multiplies matrices correctly."


def _check_toolkit() -> str:
    if fault := missing_compiler(torch.device("cuda")) or missing_toolkit():
        raise CheckError(f"Jobs with `compile: true` will run eagerly, as {fault}.")
    return "Its headers compile, and the driver's library links."


def _check_collective(devices: Sequence[str], remedy: str) -> Finding:
    backend = "gloo" if devices[0] == "cpu" else "NCCL"
    with socket.create_server((LOOPBACK, 0)) as listener:
        ranks = [partial(_all_reduce, devices, rank, listener) for rank in range(len(devices))]
        with closing(as_completed(ranks)) as results:
            # The first rank to fail knows the cause. The others would only wait for it.
            if error := next((error for _, error in results if error), None):
                return Finding("collective", "failed", f"{backend} failed: {str(error).rstrip('.')}. {remedy}")
    return Finding("collective", "ok", f"A {backend} all-reduce over {len(devices)} ranks gave the right sum.")


def _all_reduce(devices: Sequence[str], rank: int, listener: socket.socket) -> None:
    _, interface = find_interface(LOOPBACK)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    size = len(devices)
    group = Group(torch.device(devices[rank]), rank, size)
    group.join(LOOPBACK, listener.getsockname()[1], SECONDS / 2, listener.fileno() if rank == 0 else None)
    values = torch.full((VALUES,), rank + 1.0, device=group.device)
    group.sum(values)
    if not values.eq(size * (size + 1) / 2).all():
        raise PacelineError(f"the sum on {devices[rank]} is wrong")
