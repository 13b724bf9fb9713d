"""The cores and the memory that this process may use. Under Slurm or in a container they are less than its host's."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

MIB = 1 << 20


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


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The process's own, of version 1 or 2, and those above it, where Slurm and Kubernetes set their limits."""
    listed = root / "proc/self/cgroup"
    for line in listed.read_text().splitlines() if listed.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents))


def _number(environment: Mapping[str, str], name: str) -> int:
    return int(value) if (value := environment.get(name, "")).isdecimal() else 0


def _least(limits: list[int]) -> int:
    """Slurm writes 0 for no limit, and a cgroup -1."""
    return min(each for each in limits if each > 0)
