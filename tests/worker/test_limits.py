"""Real processes within their limits, under the watchdog and, where this machine lets a test make them, in cgroups."""

import os
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import asdict
from types import SimpleNamespace

import pytest

from paceline.spec.resources import ResourcesSpec
from paceline.states import Outcome
from paceline_worker.disk import Disk
from paceline_worker.limits import cgroups
from paceline_worker.limits.allowance import JobAllowance
from paceline_worker.limits.enclosure import Enclosure
from paceline_worker.limits.files import written
from paceline_worker.runtime.runtime import Runtime
from paceline_worker.status import EndedEarlyError
from tests.harness import greedy
from tests.harness.cgroups import own_cgroups

MB = 10**6


@pytest.fixture
def held(request, tmp_path):
    """Runs Python within limits. Gives what it printed, or the status with which its job would end."""
    found = own_cgroups() if getattr(request, "param", None) == "cgroups" else None
    disk = Disk(tmp_path / "home", 10**9)

    def run(source, **amounts):
        allowance, has_ended = JobAllowance(**amounts, worker="w"), False
        with disk.scratch() as scratch, (found or cgroups.Cgroups()).holding(asdict(allowance)) as cgroup:
            assert set(cgroup.folders) == (set(amounts) - {"disk"} if found else set())
            command = [sys.executable, "-S", "-c", f"input()\n{textwrap.dedent(source)}"]
            runtime = Runtime(cgroups=set(cgroup.folders.values()))
            with runtime.spawn(command, os.environ, scratch, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
                try:
                    with Enclosure(allowance, cgroup, disk, scratch).watching(lambda: {process.pid: 0}, []):
                        result = process.communicate(b"\n", 35)[0].decode().strip()
                        has_ended = True
                except EndedEarlyError as error:
                    result = error.status
        assert has_ended, "some of its processes were not killed"
        assert not any(folder.exists() for folder in cgroup.folders.values())
        return result

    return run


def test_a_command_is_in_its_cgroups_from_its_start_however_slow_the_worker_is(monkeypatch):
    """What it allocated before it was moved would not count."""

    class Stalling(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.printed = self.communicate()[0].decode()

    monkeypatch.setattr(subprocess, "Popen", Stalling)
    with own_cgroups().holding({"memory": 100 * MB, "processes": 50, "cpus": 1}) as cgroup:
        runtime = Runtime(cgroups=set(cgroup.folders.values()))
        process = runtime.spawn(["/bin/cat", "/proc/self/cgroup"], {}, stdout=subprocess.PIPE)
        assert process.printed.count(cgroup.folders["memory"].name) == 3


both = pytest.mark.parametrize("held", ["watchdog", "cgroups"], indirect=True)
TOUCH = "\nfor at in range(0, len(m), 4096): m[at] = 1"


@both
@pytest.mark.parametrize(
    "source",
    [
        greedy.MEMORY,
        "import os\nos.fork(); os.fork(); os.fork(); held = b'x' * 25_000_000" + greedy.WAIT,
        "import mmap\nm = mmap.mmap(-1, 200_000_000)" + TOUCH + greedy.WAIT,
        "import os\nfile = os.memfd_create('m')\nfor _ in range(200): os.write(file, bytes(10**6))" + greedy.WAIT,
        "import tempfile\nfile = tempfile.TemporaryFile(dir='/dev/shm')\nfor _ in range(200): file.write(bytes(10**6))"
        + greedy.WAIT,
    ],
    ids=["one process", "eight small ones", "a shared mapping", "memfd", "a deleted file in /dev/shm"],
)
def test_a_job_past_its_memory_fails(held, source):
    status = held(source, memory=100 * MB)
    assert (status.outcome, status.error_kind) == (Outcome.FAILED, "out_of_memory")
    assert "limit of 100 MB of memory" in status.message
    assert "`resources.memory`" in status.message


@both
def test_memory_that_processes_share_counts_once_and_a_mapped_file_not_at_all(held):
    """Each of its four processes has over 200 MB resident."""
    source = """
    import mmap, os, tempfile, time
    inherited, anonymous = b"x" * 25_000_000, mmap.mmap(-1, 20_000_000)
    batch, data = tempfile.TemporaryFile(dir="/dev/shm"), open("data", "w+b")
    batch.truncate(25_000_000), data.truncate(150_000_000)
    maps = [anonymous, mmap.mmap(batch.fileno(), 0), mmap.mmap(data.fileno(), 0, prot=mmap.PROT_READ)]
    is_first = [os.fork(), os.fork()].count(0) == 0
    for m in maps:
        sum(m[at] for at in range(0, len(m), 4096))
    time.sleep(1)
    print("done" * is_first, end="")
    """
    assert held(source, memory=100 * MB) == "done"


@pytest.mark.gpu
def test_what_a_job_holds_on_a_gpu_is_not_its_memory(held):
    source = """
    import site, time
    site.main()
    import torch
    weights, pinned = torch.ones(12 * 10**9, dtype=torch.uint8, device="cuda"), torch.ones(10**8).pin_memory()
    time.sleep(1)
    print(weights[-1].item())
    """
    assert held(source, memory=8000 * MB, processes=2000) == "1"


@both
@pytest.mark.parametrize("source", [greedy.PROCESSES, greedy.THREADS], ids=["processes", "threads"])
def test_a_job_with_too_many_processes_fails(held, source):
    status = held(source, processes=50)
    assert (status.outcome, status.error_kind) == (Outcome.FAILED, "process_limit")
    assert "limit of 50 processes and threads" in status.message


@both
def test_a_job_is_slowed_to_its_cores_and_still_sees_them_all(held):
    """A busy machine can only lower the figure. The watchdog lets a job save up a second of its cores."""
    used, seen = held(greedy.cores(2), cpus=0.1).split()
    assert (float(used) < 0.3, int(seen)) == (True, len(os.sched_getaffinity(0)))


@pytest.mark.parametrize(
    "source",
    [
        greedy.files(".", 60),
        "for n in range(6000): open(str(n), 'w').close()",
        "import tempfile\nfile = tempfile.TemporaryFile(dir='.')\nfile.write(bytes(60_000_000))",
        "import os\nopen('f', 'wb').write(bytes(60_000_000)); os.utime('f', (0, 0)); os.link('f', 'g')",
    ],
    ids=["files", "empty files", "a deleted file", "backdated and linked"],
)
def test_a_job_past_its_disk_fails(held, source):
    status = held(source + greedy.WAIT, disk=20 * MB)
    assert (status.outcome, status.error_kind) == (Outcome.FAILED, "disk_limit")
    assert "limit of 20 MB of disk" in status.message


def test_a_file_that_a_job_writes_in_the_machines_temporary_folder_counts(held):
    with tempfile.NamedTemporaryFile() as file:
        source = f"file = open({file.name!r}, 'wb'); file.write(bytes(60_000_000)){greedy.WAIT}"
        assert held(source, disk=20 * MB).error_kind == "disk_limit"


def test_holes_links_and_older_files_take_no_room(tmp_path):
    (work := tmp_path / "work").mkdir()
    for path in (tmp_path / "input", work / "older"):
        path.write_bytes(bytes(MB))
    while (work / "sparse").touch() or (work / "sparse").stat().st_ctime_ns <= (work / "older").stat().st_ctime_ns:
        pass
    since = (work / "sparse").stat().st_ctime_ns
    os.truncate(work / "sparse", 10**12)
    (work / "linked").hardlink_to(tmp_path / "input")
    (work / "above").symlink_to(tmp_path)
    (work / "new").write_bytes(bytes(3 * MB))
    (work / "again").hardlink_to(work / "new")
    assert written([work], since) == pytest.approx(3 * MB, abs=20_000)


WORKER = SimpleNamespace(name="w", devices=8, cpus=64, memory=512 * 10**9)


@pytest.mark.parametrize(
    ("asked", "devices", "by_default", "expected"),
    [
        ({}, 2, True, (128e9, 16, 250e9)),
        ({}, 8, True, (512e9 - 2**30, float("inf"), 1000e9)),
        ({}, 0, True, (8e9, 1, 15.625e9)),
        ({"memory": "300GB", "cpus": 3, "disk": "1GB"}, 2, True, (300e9, 3, 1e9)),
        ({"memory": "1GB"}, 2, False, (1e9, float("inf"), float("inf"))),
    ],
)
def test_a_job_gets_what_it_names_and_otherwise_its_share(asked, devices, by_default, expected):
    allowance = JobAllowance.of(ResourcesSpec(**asked), WORKER, devices, 1000 * 10**9, by_default)
    assert (allowance.memory, allowance.cpus, allowance.disk) == expected
