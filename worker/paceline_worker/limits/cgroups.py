"""A cgroup for each attempt, below the worker's own, in version 1 or 2."""

import fcntl
import logging
import math
import os
import secrets
import signal
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from paceline.machine import own_cgroups

log = logging.getLogger(__name__)

CONTROLLERS = {"memory": "memory", "processes": "pids", "cpus": "cpu"}
"""By the field of `resources` that each holds."""
PERIOD_MICROSECONDS = 100_000
EMPTYING_SECONDS = 2.0
_JOB = "paceline-job-"
_WORKER = "paceline-worker"


def enter(folders: Collection[Path]) -> None:
    """For a new process, before any of the job's code runs in it. Memory that it had taken by then would not count."""
    for folder in folders:
        descriptor = os.open(folder / "cgroup.procs", os.O_WRONLY)  # this takes no lock, as it may follow a fork
        os.write(descriptor, b"0")
        os.close(descriptor)


def _move_worker(folder: Path) -> None:
    """With all the processes that it has started."""
    moved: set[int] = set()
    pending = {os.getpid()}
    while pending:
        for each in pending:
            with suppress(ProcessLookupError):
                (folder / "cgroup.procs").write_text(str(each))
        moved |= pending
        pending = _with_descendants(os.getpid()) - moved - _members(folder)


def _with_descendants(pid: int) -> set[int]:
    with suppress(psutil.Error):
        return {pid, *(each.pid for each in psutil.Process(pid).children(recursive=True))}
    return set()


def _members(folder: Path) -> set[int]:
    return set(map(int, (folder / "cgroup.procs").read_text().split()))


def _is_unified(folder: Path) -> bool:
    return (folder / "cgroup.controllers").exists()


def _counts(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count in map(str.split, path.read_text().splitlines())}


@dataclass(frozen=True)
class JobCgroup:
    folders: dict[str, Path] = field(default_factory=dict)
    """By the field that each holds. In version 2 they are all one."""

    def has_run_out_of_memory(self) -> bool:
        """`oom_kill` also counts a process that was killed because the whole machine had run out."""
        if not (folder := self.folders.get("memory")):
            return False
        if _is_unified(folder):
            events = _counts(folder / "memory.events")
            return bool(events["oom"] and events["oom_kill"])
        if not _counts(folder / "memory.oom_control").get("oom_kill"):
            return False
        peak, limit = (int((folder / f"memory.{name}_in_bytes").read_text()) for name in ("max_usage", "limit"))
        return peak > 0.9 * limit

    def was_refused_a_process(self) -> bool:
        return "processes" in self.folders and _counts(self.folders["processes"] / "pids.events")["max"] > 0

    def kill(self, spared: Collection[int]) -> None:
        for folder in set(self.folders.values()):
            _kill(folder, spared)


@dataclass(frozen=True)
class Cgroups:
    parents: dict[str, Path] = field(default_factory=dict)
    """Where this process may make cgroups, by the field that they would hold."""

    @classmethod
    def find(cls, root: Path = Path("/")) -> "Cgroups":
        """It changes nothing. Version 2 makes a cgroup's processes move to a child, so all must be this one's own."""
        parents = {}
        for name, controller in CONTROLLERS.items():
            for folder in own_cgroups(controller, root):
                if not os.access(folder / "cgroup.procs", os.W_OK) or not os.access(folder, os.W_OK):
                    continue
                if not _is_unified(folder) or (
                    controller in (folder / "cgroup.controllers").read_text().split()
                    and _members(folder) <= _with_descendants(os.getpid())
                ):
                    parents[name] = folder
        return cls(parents)

    def prepared(self) -> "Cgroups":
        """For a worker that is starting. It removes what killed workers have left."""
        try:
            for parent in set(self.parents.values()):
                for stale in parent.glob(f"{_JOB}*"):
                    with suppress(OSError), _locked(stale):
                        stale.rmdir()
                if _is_unified(parent):
                    (parent / _WORKER).mkdir(exist_ok=True)
                    _move_worker(parent / _WORKER)
                    wanted = (CONTROLLERS[name] for name, each in self.parents.items() if each == parent)
                    (parent / "cgroup.subtree_control").write_text(" ".join(f"+{each}" for each in wanted))
        except OSError as error:
            log.warning("A watchdog holds jobs to their limits, as the worker cannot use its cgroup: %s", error)
            return Cgroups()
        return self

    @contextmanager
    def holding(self, amounts: dict[str, float]) -> Iterator[JobCgroup]:
        """It leaves out an amount that is infinite, or that the kernel does not take."""
        name, made, folders = f"{_JOB}{secrets.token_hex(6)}", set(), {}
        with ExitStack() as stack:
            for limit, parent in self.parents.items():
                if math.isinf(amounts[limit]):
                    continue
                try:
                    if (folder := parent / name) not in made:
                        folder.mkdir()
                        made.add(folder)
                        stack.enter_context(_locked(folder))
                        stack.callback(_remove, folder)
                    _set(folder, _settings(limit, amounts[limit], _is_unified(parent)))
                    folders[limit] = folder
                except OSError as error:
                    log.warning("A watchdog holds the job to its %s, as no cgroup can: %s", limit, error)
            yield JobCgroup(folders)


def _settings(limit: str, amount: float, is_unified: bool) -> Iterable[tuple[str, object]]:
    """Cores are held by time, and not by affinity, from which libraries choose their threads and so their bits."""
    whole, quota, period = int(amount), int(amount * PERIOD_MICROSECONDS), PERIOD_MICROSECONDS
    match limit, is_unified:
        case "memory", True:
            return [("memory.max", whole), ("memory.swap.max", 0)]
        case "memory", False:
            return [("memory.limit_in_bytes", whole), ("memory.memsw.limit_in_bytes", whole)]
        case "cpus", True:
            return [("cpu.max", f"{quota} {period}"), ("cpu.weight", min(int(100 * amount), 10_000))]
        case "cpus", False:
            return [("cpu.cfs_period_us", period), ("cpu.cfs_quota_us", quota), ("cpu.shares", int(1024 * amount))]
    return [("pids.max", whole)]


def _set(folder: Path, settings: Iterable[tuple[str, object]]) -> None:
    for name, value in settings:
        if (folder / name).exists() or not name.startswith(("memory.swap", "memory.memsw")):  # swap may be uncounted
            (folder / name).write_text(str(value))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Workers may share a cgroup. The lock tells them that an empty child of it still belongs to an attempt."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _kill(folder: Path, spared: Collection[int] = ()) -> None:
    for pid in _members(folder) - {0, *spared}:  # 0 stands for one that this process cannot see
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def _remove(folder: Path) -> None:
    deadline = time.monotonic() + EMPTYING_SECONDS
    while folder.exists() and time.monotonic() < deadline:
        with suppress(OSError):
            _kill(folder)
            return folder.rmdir()
        time.sleep(0.01)
