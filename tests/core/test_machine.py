import os

import pytest

from paceline.machine import usable_cores, usable_memory

GIB = 1 << 30
SLURM_JOB = "slurm/job_7/step_batch"


@pytest.mark.parametrize(
    ("cgroups", "files", "variables", "cores", "gib"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, {}, 64, 512),
        ("0::/", {"cpu.max": "250000 100000", "memory.max": 8 * GIB}, {}, 3, 8),
        (f"0::/{SLURM_JOB}", {f"{SLURM_JOB}/memory.max": "max", "slurm/job_7/memory.max": 16 * GIB}, {}, 64, 16),
        (
            "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n1:name=systemd:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": 400_000, "cpu,cpuacct/cpu.cfs_period_us": 100_000}
            | {"memory/memory.limit_in_bytes": 4 * GIB},
            {},
            4,
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000}, {"MEM_PER_NODE": "0"}, 64, 512),
        ("0::/", {}, {"CPUS_ON_NODE": "8", "MEM_PER_NODE": "65536"}, 8, 64),
        ("0::/", {}, {"CPUS_ON_NODE": "8", "MEM_PER_CPU": "2048"}, 8, 16),
        ("0::/", {}, {"GPUS_ON_NODE": "2", "MEM_PER_GPU": "40960"}, 64, 80),
    ],
)
def test_cores_and_memory_are_the_allocations_and_not_the_hosts(
    cgroups, files, variables, cores, gib, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 512 * GIB // 4096, "SC_PAGE_SIZE": 4096}.get)
    contents = {"proc/self/cgroup": cgroups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    slurm = {f"SLURM_{name}": value for name, value in variables.items()}
    assert (usable_cores(slurm, tmp_path), usable_memory(slurm, tmp_path)) == (cores, gib * GIB)
