"""A fork server for one attempt alone, whose own code has packages, variables, secrets or a sandbox."""

import os
import subprocess
import tempfile
import threading
from contextlib import suppress
from typing import Any

from paceline.states import Outcome
from paceline_worker.lines import Masker
from paceline_worker.runtime.forkserver import ForkServer, ForkServerError, Hardware, kill_tree, tuned
from paceline_worker.status import EndedEarlyError
from paceline_worker.workload import UserEnvironment


class JobServer(ForkServer):
    """In a sandbox its ranks' ids mean nothing to the worker, so they are stopped and killed all together."""

    def __init__(self, user: UserEnvironment) -> None:
        self._user = user
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self.environment = tuned(user.variables) | user.secrets
        self._lock = threading.Lock()
        self._launch()

    def _spawn(self, arguments: list[str], **options: Any) -> "subprocess.Popen[bytes]":
        options |= {"stdout": self._output, "stderr": self._output}
        return self._user.runtime.spawn([self._user.python, *arguments], self.environment, **options)

    def hardware(self) -> Hardware:
        try:
            return super().hardware()
        except ForkServerError:
            self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - (1 << 17)))
            said = Masker(self._user.secrets.values())(self._output.read().decode(errors="replace").strip())
            message = f"Paceline's trainers do not start with its packages and variables:\n{said[-1800:]}"
            raise EndedEarlyError(Outcome.FAILED, message, "environment") from None

    def terminate(self, pid: int) -> None:
        with suppress(OSError):
            self._socket.sendall(b"stop")

    def kill(self, pid: int) -> None:
        if self.process.poll() is None:
            kill_tree(self.process.pid)

    def close(self) -> None:
        self.kill(self.process.pid)
        self.process.wait()
        self._close()
        self._output.close()
