"""The runtime that a worker's settings prescribe for users' code, and whether this machine can give it."""

import shutil
import subprocess
import sys
from functools import cached_property

from paceline.settings import Settings
from paceline_worker.runtime.runtime import Runtime
from paceline_worker.runtime.sandbox import Sandbox


class CodePolicy:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.is_sandboxed = settings.allow_user_code == "sandboxed"

    def runtime(self) -> Runtime:
        """It shows none of a job's files yet."""
        return Runtime(sandbox=Sandbox.of(self._settings)) if self.is_sandboxed else Runtime()

    @cached_property
    def fault(self) -> str | None:
        """Why this machine cannot give the sandbox that it is set to, with the remedy."""
        if not self.is_sandboxed:
            return None
        if not shutil.which("bwrap"):
            return "bubblewrap is not installed; install the package `bubblewrap`"
        if said := _complaint(self.runtime()):
            remedy = "allow unprivileged user namespaces, which a container or AppArmor may forbid"
            return f"bubblewrap does not work ({said}); {remedy}"
        return None


def _complaint(runtime: Runtime) -> str | None:
    process = runtime.spawn([sys.executable, "-I", "-c", "pass"], {}, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE)
    said = process.communicate()[1].decode(errors="replace").strip()
    return (said or f"status {process.returncode}") if process.returncode else None
