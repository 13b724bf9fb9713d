"""What real processes are measured to use."""

import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

from paceline_worker.limits.memory import MemoryGauge
from paceline_worker.limits.tree import Tree
from paceline_worker.system import sampling
from paceline_worker.system.gpus import GpuReader
from paceline_worker.system.meter import WorkerMeter
from paceline_worker.system.sampling import SystemSampler
from tests.harness.processes import until

MB = 10**6


@contextmanager
def python(folder):
    """A process that runs each line that it is given."""
    source = "import mmap, os, sys, time\nfor line in sys.stdin: exec(line); print(flush=True)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-I", "-S", "-c", source], cwd=folder, **pipes) as process:

        def run(line):
            process.stdin.write(f"{line}\n")
            assert process.stdout.readline()

        run("")
        yield process.pid, run


@pytest.mark.parametrize("part", [1e9, 1e-9], ids=["counted-each-time", "counted-once"])
def test_memory_follows_what_is_taken_and_freed_and_counts_neither_forks_nor_mapped_files(tmp_path, part):
    (tmp_path / "data").write_bytes(bytes(60 * MB))
    tree, gauge, found = Tree(), MemoryGauge(part), []
    with python(tmp_path) as (pid, run):
        for line in (
            "",
            "kept = b'x' * 100_000_000; more = b'y' * 50_000_000",
            "del more",
            "file = open('data', 'rb'); view = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ); view.find(b'z')",
            "r, w = os.pipe(); [os.fork() or (os.close(w), os.read(r, 1), os._exit(0)) for _ in range(3)]",
        ):
            run(line)
            tree.refresh({pid: 0})
            gauge.look(tree.users)
            found.append(gauge.estimate(0))
        assert len(tree.users) == 4
    assert [each - found[0] for each in found] == pytest.approx([0, 150 * MB, 100 * MB, 100 * MB, 100 * MB], abs=8 * MB)


def test_a_jobs_samples_add_up_to_its_cpu_time_and_have_its_files_and_a_peak_that_has_passed(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "LOOK_SECONDS", 0.1)
    monkeypatch.setattr(sampling, "span_at", lambda age: 1000)
    for name in ("LOOKS_PART", "WALKS_PART"):
        monkeypatch.setattr(f"paceline_worker.system.meter.{name}", 1)
    (cache := tmp_path / "cache").mkdir()
    readings, samples = [{}], []
    worker = WorkerMeter(0, tmp_path, GpuReader([]))
    with (
        python(tmp_path) as (pid, run),
        worker.of_job(lambda: {pid: 0}, None, tmp_path, [cache], []) as read,
        SystemSampler(lambda: readings.append(read()) or readings[-1], samples.append, 0).running(),
    ):
        run("open('cache/a', 'wb').write(bytes(9_000_000)); open('b', 'wb').write(bytes(3_000_000))")
        run("held = b'x' * 100_000_000")
        until(lambda: (readings[-1] or {}).get("memory_bytes", 0) > 100 * MB)
        run("del held")
        run("while time.process_time() < 0.5: pass")
        seen = len(readings)
        until(lambda: any(readings[seen + 1 :]))
    (sample,) = samples
    assert sample.values["cpu"] * sample.seconds == pytest.approx(0.5, abs=0.1)
    assert 100 * MB < sample.values["memory_bytes"] < 125 * MB
    assert sample.values["disk_bytes"] == pytest.approx(3 * MB, rel=0.05)
    assert sample.seconds < sample.age <= time.monotonic()


def test_a_worker_counts_its_jobs_memory_once(tmp_path, monkeypatch):
    for name in ("LOOKS_PART", "COUNTS_PART"):
        monkeypatch.setattr(f"paceline_worker.system.meter.{name}", 1e9)
    with python(tmp_path) as (above, run):
        run("r, w = os.pipe(); held = b'x' * 100_000_000; os.fork() or (os.close(w), os.read(r, 1), os._exit(0))")
        (child,) = psutil.Process(above).children()
        worker = WorkerMeter(above, tmp_path, GpuReader([]))
        with worker.of_job(lambda: {child.pid: 0}, None, tmp_path, [], []) as read:
            found = [each()["memory_bytes"] for each in (worker.read, read, worker.read)]
    assert found == pytest.approx([105 * MB, 52 * MB, 105 * MB], abs=8 * MB)
