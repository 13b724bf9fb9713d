"""The runtime that a worker's settings prescribe for users' code, and whether this machine can give it."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from functools import cached_property
from ipaddress import IPv4Network

from paceline.settings import Settings
from paceline_worker.runtime.network import PROGRAMS, Network, find_program
from paceline_worker.runtime.runtime import Runtime
from paceline_worker.runtime.sandbox import Sandbox

TUN = "/dev/net/tun"


class CodePolicy:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.is_sandboxed = settings.allow_user_code == "sandboxed"

    def runtime(self, workers: int = 1, neighbours: Iterable[str] = ()) -> Runtime:
        """For a job on so many workers, beside the workers at these addresses. It shows none of its files yet."""
        if not self.is_sandboxed:
            return Runtime()
        settings = self._settings
        is_own = workers == 1 and settings.sandbox_network != "host"
        closed = [*settings.sandbox_closed, *map(IPv4Network, neighbours)]
        network = Network(closed=closed, services=settings.sandbox_open) if is_own else None
        return Runtime(sandbox=Sandbox.of(settings, has_rdma=not is_own), network=network)

    def refusal(self, workers: int) -> str | None:
        """Why this worker will have no part in a job with own code on so many workers."""
        if not self._settings.allow_user_code:
            return "runs own code only with PACELINE_ALLOW_USER_CODE=true or sandboxed"
        if self.is_sandboxed and workers > 1 and self._settings.sandbox_network == "own":
            return "has PACELINE_SANDBOX_NETWORK=own, so no own code may span it; set resources.max_workers to 1"
        return self.fault and f"runs no own code, as {self.fault}"

    @cached_property
    def fault(self) -> str | None:
        """Why this machine cannot give the sandbox that it is set to, with the remedy."""
        if not self.is_sandboxed:
            return None
        if not shutil.which("bwrap"):
            return "bubblewrap is not installed; install the package `bubblewrap`"
        if said := _complaint((runtime := self.runtime()).model_copy(update={"network": None})):
            remedy = "allow unprivileged user namespaces, which a container or AppArmor may forbid"
            if "mount proc" in said:
                remedy = "its container must cover no part of /proc (in Docker, --security-opt systempaths=unconfined)"
            return f"bubblewrap does not work ({said}); {remedy}"
        if runtime.network and (fault := _network_fault(runtime)):
            return f"{fault}, or give jobs the host's network with PACELINE_SANDBOX_NETWORK=host"
        return None


def _network_fault(runtime: Runtime) -> str | None:
    for name, package in PROGRAMS.items():
        if not find_program(name):
            return f"{name} is not installed; install the package `{package}`"
    if not os.access(TUN, os.R_OK | os.W_OK):  # pasta would hang
        return f"pasta cannot open {TUN}; let the worker's user read and write it (in Docker, pass --device {TUN})"
    said = _complaint(runtime)
    return said and f"pasta does not work ({said}); mend that"


def _complaint(runtime: Runtime) -> str | None:
    process = runtime.spawn([sys.executable, "-I", "-c", "pass"], {}, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE)
    said = process.communicate()[1].decode(errors="replace").strip()[-500:]
    return (said or f"status {process.returncode}") if process.returncode else None
