"""What this process may use of its machine. Under Slurm or in a container, that is less than the host has."""

import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

MIB = 1 << 20
RESERVED_BYTES = 250_000_000
RESERVED_PART = 0.05
"""The lesser of these is kept free on a disk, so that the database can always write."""


def usable_cores(environment: Mapping[str, str] = os.environ, root: Path = Path("/")) -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder in _cgroups("cpu", root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                limits.append(math.ceil(quota / period))
    return _least([*limits, _number(environment, "SLURM_CPUS_ON_NODE")])


def usable_memory(environment: Mapping[str, str] = os.environ, root: Path = Path("/")) -> int:
    limits = [
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        _number(environment, "SLURM_MEM_PER_NODE") * MIB,
    ]
    for unit in ("CPU", "GPU"):
        count = _number(environment, f"SLURM_{unit}S_ON_NODE")
        limits.append(_number(environment, f"SLURM_MEM_PER_{unit}") * count * MIB)
    for folder in _cgroups("memory", root):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return _least(limits)


def usable_processes(root: Path = Path("/")) -> int:
    """Threads count as processes."""
    import resource  # not on Windows, where the client may run

    limits = [resource.getrlimit(resource.RLIMIT_NPROC)[0], 1 << 22]
    kernel = (root / "proc/sys/kernel" / name for name in ("pid_max", "threads-max"))
    for path in (*kernel, *(folder / "pids.max" for folder in _cgroups("pids", root))):
        with suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return _least(limits)


def reserved_disk(folder: Path) -> int:
    return min(RESERVED_BYTES, int(RESERVED_PART * shutil.disk_usage(folder).total))


def free_disk(folder: Path) -> int:
    """What is free beyond the reserve. Below 0, the disk counts as full."""
    return shutil.disk_usage(folder).free - reserved_disk(folder)


def own_cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The process's cgroup of version 1 that has this controller, and that of version 2, which may have it."""
    listed = root / "proc/self/cgroup"
    for line in listed.read_text().splitlines() if listed.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            yield root / "sys/fs/cgroup" / controllers / path.lstrip("/")


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """With those above them, where Slurm and Kubernetes set their limits."""
    for own in own_cgroups(controller, root):
        yield from (each for each in (own, *own.parents) if each.is_relative_to(root / "sys/fs/cgroup"))


def _number(environment: Mapping[str, str], name: str) -> int:
    return int(value) if (value := environment.get(name, "")).isdecimal() else 0


def _least(limits: list[int]) -> int:
    """Slurm writes 0 for no limit, and a cgroup -1."""
    return min(each for each in limits if each > 0)
