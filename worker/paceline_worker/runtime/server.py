"""The fork server: a process that has paid for importing torch, so that each rank starts in milliseconds.

It takes requests on the socket whose descriptor is its first argument. When the worker dies that socket closes,
and the server takes every rank with it. It must not touch CUDA or start a thread pool, as neither survives a fork.
The second argument is a door, as a script's keeper has.
"""

import importlib
import os
import platform
import re
import select
import signal
import socket
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from paceline.spec.workloads import workloads
from paceline.starting import importing
from paceline_worker.messages import Exited, RankChannel
from paceline_worker.runtime.forkserver import Hardware
from paceline_worker.runtime.probe import diagnose
from paceline_worker.runtime.rank import run_rank
from paceline_worker.workloads.scripts import keeper

# What torch would otherwise import during a rank's first step.
WARM_IMPORTS = ("torch._dynamo", "torch._inductor.config", "torch.profiler._cupti_monitor", "torch.utils.serialization")
CUDA_SECONDS = 120


def _fork(work: Callable[[], None]) -> int:
    with warnings.catch_warnings():  # Python 3.12 warns of the idle threads that libraries start on import
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid:
        return pid
    try:
        work()
    except SystemExit as exit:  # of a child that own code forked
        os._exit(exit.code if isinstance(exit.code, int) else int(exit.code is not None))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _describe_hardware(worker: socket.socket, fault: str | None) -> None:
    """In a child, so that a driver that is too old, crashes or hangs costs the worker only its GPUs."""
    signal.alarm(CUDA_SECONDS)
    gpus, details = [], []
    try:
        gpus = [] if fault else [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
        details = [torch.cuda.get_device_properties(index) for index in range(len(gpus))]
    except Exception as error:
        fault = diagnose(error)
    info = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.*)", info.read_text(), re.MULTILINE) if info.exists() else None
    hardware = Hardware(
        cpu=f"{model[1] if model else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})",
        gpus=gpus,
        uuids=[str(each.uuid) for each in details],
        gpu_memory=[each.total_memory for each in details],
        cuda_fault=fault,
        torch=str(torch.__version__),
    )
    worker.sendall(hardware.model_dump_json().encode() + b"\n")


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


class Server:
    def __init__(self, worker: socket.socket, door: socket.socket) -> None:
        self._worker, self._door = worker, door
        for each in (worker, door):
            each.set_inheritable(False)
        self._reports: dict[int, int] = {}
        """For each rank's pid, the pipe on which its exit is announced."""
        self._wakeups, self._waker = socket.socketpair()

    def serve(self) -> None:
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        try:
            while True:
                ready, _, _ = select.select([self._worker, self._wakeups, self._door], [], [])
                if self._door in ready and not keeper.admit(self._door.fileno()):
                    return
                if self._wakeups in ready:
                    self._wakeups.recv(4096)
                    self._reap()
                if self._worker in ready:
                    config, descriptors, _, _ = socket.recv_fds(self._worker, 8192, 4)
                    if not config:
                        return
                    if descriptors:
                        self._worker.sendall(b"%d\n" % self._start(Path(os.fsdecode(config)), *descriptors))
                    for pid in () if descriptors else self._reports:  # a request without any is one to stop
                        os.kill(pid, signal.SIGTERM)
        finally:
            for pid in self._reports:
                _kill_group(pid)

    def _start(self, config: Path, reports: int, output: int, *sockets: int) -> int:
        os.set_inheritable(reports, False)

        def become_rank() -> None:
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for each in (self._worker, self._door, self._wakeups, self._waker):
                each.close()
            for descriptor in self._reports.values():
                os.close(descriptor)
            os.dup2(output, 1)
            os.dup2(output, 2)
            run_rank(config, reports, sockets)

        pid = _fork(become_rank)
        with suppress(OSError):  # both sides do this, so that the group exists whichever runs first
            os.setpgid(pid, pid)
        self._reports[pid] = reports
        for descriptor in (output, *sockets):
            os.close(descriptor)
        return pid

    def _reap(self) -> None:
        while self._reports and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = ended
            if (reports := self._reports.pop(pid, None)) is None:  # it came through the door
                continue
            _kill_group(pid)
            # Not blocking: behind a full pipe is a frozen worker, for which the pipe's closing says enough.
            os.set_blocking(reports, False)
            with suppress(OSError):
                RankChannel(reports).send(Exited(code=os.waitstatus_to_exitcode(status)))
            os.close(reports)


def main() -> None:
    # A service manager signals every process at once, and the ranks need this one until they have saved.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with importing():  # else each rank's first collection would also copy every page
        # torch's own change from release to release. pyarrow and DuckDB import pandas, if it is there, at first use.
        for name in (*WARM_IMPORTS, "pandas"):
            with suppress(ImportError):
                importlib.import_module(name)
        for name in ("paceline_worker.workloads.training", "paceline_worker.workloads.scripts.agent"):
            importlib.import_module(name)
        workloads()
    worker = socket.socket(fileno=int(sys.argv[1]))
    faults = (None, "CUDA crashed or hung as it started. Run `paceline doctor`.")
    if any(os.waitpid(_fork(partial(_describe_hardware, worker, fault)), 0)[1] == 0 for fault in faults):
        with suppress(ConnectionError):
            Server(worker, socket.socket(fileno=int(sys.argv[2]))).serve()
    os._exit(0)  # unloading torch takes a second, and nothing here needs it


if __name__ == "__main__":
    main()
