"""The worker's handle on its fork server.

multiprocessing has a fork server too, but it hands the worker's environment, with its credentials, to the
ranks, imports the main script again in each, and speaks pickle.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

import psutil
from pydantic import BaseModel

from paceline.errors import PacelineError

PASSED = (
    *("GLIBC_TUNABLES", "HOME", "LANG", "LC_*", "LD_LIBRARY_PATH", "PATH", "PYTHONPATH", "TMPDIR", "TZ"),
    *("CUBLAS_*", "CUDA_*", "GLOO_*", "GOMP_*", "MKL_*", "NCCL_*", "NVIDIA_*", "OMP_*", "PYTORCH_*", "TORCH_*"),
    *("CC", "CPATH", "CXX", "LIBRARY_PATH", "LOGNAME", "TORCHINDUCTOR_*", "TRITON_*", "USER"),  # for torch.compile
    *("CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_DIR", "SSL_CERT_FILE"),
)
ALLOCATOR = f"glibc.malloc.mmap_threshold={32 << 20}:glibc.malloc.trim_threshold={256 << 20}:glibc.malloc.hugetlb=1"
"""What a step frees is kept for the next, and new memory comes in huge pages. Page faults are dear on a VM."""
SPINS = "1000"
"""An OpenMP thread with no work sleeps after about 50 µs, which is what waking it would cost. By
default it would spin 300 times as long, and on a busy machine take the core from the thread that it waits for."""
FIXED = {"PYTHONHASHSEED": "0", "PYTHONIOENCODING": "utf-8:backslashreplace"}
"""A set of strings in own code has the same order in every attempt, and printing any text works."""
START_SECONDS = 300
FORK_SECONDS = 30


def tuned(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables of a fork server. Those that are given win, and a spin count would override a wait policy."""
    spins = {} if "OMP_WAIT_POLICY" in variables else {"GOMP_SPINCOUNT": SPINS}
    return {"GLIBC_TUNABLES": ALLOCATOR, **spins, **variables, **FIXED}


class Hardware(BaseModel):
    cpu: str
    gpus: list[str]
    uuids: list[str] = []
    gpu_memory: list[int] = []
    torch: str
    cuda_fault: str | None = None
    """Why GPUs that are there cannot be used."""


class ForkServerError(PacelineError):
    pass


class ForkServer:
    def __init__(self, also_passed: Sequence[str]) -> None:
        patterns = (*PASSED, *also_passed)
        self.passed = {
            name: value for name, value in os.environ.items() if any(fnmatchcase(name, each) for each in patterns)
        }
        self.environment = tuned(self.passed)
        self._lock = threading.Lock()
        self._launch()

    def _launch(self) -> None:
        self._hardware: Hardware | None = None
        self._socket, theirs = socket.socketpair()
        self._replies = self._socket.makefile("rb")
        self.door, inner = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, inner:
            passed = [theirs.fileno(), inner.fileno()]
            arguments = ["-P", "-u", "-m", "paceline_worker.runtime.server", *map(str, passed)]
            self.process = self._spawn(arguments, pass_fds=passed, stdin=subprocess.DEVNULL)

    def _spawn(self, arguments: list[str], **options: Any) -> "subprocess.Popen[bytes]":
        # In a session of its own, as Ctrl-C is for the worker, which then has its ranks save.
        return subprocess.Popen([sys.executable, *arguments], env=self.environment, start_new_session=True, **options)

    def hardware(self) -> Hardware:
        """Wait until the server is warm."""
        if not self._hardware:
            self._hardware = Hardware.model_validate_json(self._reply(START_SECONDS))
        return self._hardware

    def fork(self, config: Path, descriptors: Sequence[int]) -> int:
        """Start a rank in a process group of its own, and return its pid. A dead server is replaced."""
        with self._lock:
            if self.process.poll() is not None:
                self._close()
                self._launch()
            self.hardware()
            with suppress(OSError):  # then there will be no reply
                socket.send_fds(self._socket, [os.fsencode(config)], descriptors)
            return int(self._reply(FORK_SECONDS))

    def terminate(self, pid: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)

    def kill(self, pid: int) -> None:
        kill_tree(pid)

    def _reply(self, seconds: float) -> bytes:
        self._socket.settimeout(seconds)
        with suppress(OSError):
            if line := self._replies.readline():
                return line
        self.process.kill()
        self.process.wait()
        raise ForkServerError("the worker's fork server died; the worker's own output says why")

    def _close(self) -> None:
        self._replies.close()
        self._socket.close()
        self.door.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout=2 if self._hardware else 0)
        self.process.kill()
        self.process.wait()


def kill_tree(pid: int) -> None:
    """Kill a process's group, and also those of its descendants that have left the group."""
    descendants = []
    with suppress(psutil.Error):
        descendants = psutil.Process(pid).children(recursive=True)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()
