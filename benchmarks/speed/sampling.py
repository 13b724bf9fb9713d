"""What it costs to sample a job, and to follow its TensorBoard events, in CPU time. It must be under 1% of a core.

The job is a real tree of processes that hold memory, among many files. The samplers are the worker's own, at their own
pace, and each is timed by the clock of its thread. The GPUs are the tests' stand-in, which takes no time.
"""

import argparse
import ctypes
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import pynvml
import tensorboardX  # noqa: F401 - an agent imports it once, however long its job is

from paceline.periodic import Periodic
from paceline_worker.system.gpus import GpuReader
from paceline_worker.system.meter import WorkerMeter
from paceline_worker.system.sampling import SystemSampler
from paceline_worker.workloads.scripts.agent import EVENTS_SECONDS
from paceline_worker.workloads.scripts.tensorboard.following import EventFollower

STAND_IN = Path(__file__).parents[2] / "tests/worker/system/nvml.c"
JOB = """
import os, sys, time
processes, megabytes, scalars = map(int, sys.argv[1:])
held = b"x" * (megabytes * 10**6)
for _ in range(processes - 1):
    if not os.fork():
        sys.stdin.read()
        os._exit(0)
import select, tensorboardX
run, step = tensorboardX.SummaryWriter("runs", flush_secs=1), 0
print(flush=True)
while not select.select([sys.stdin], [], [], 0.1)[0]:
    for number in range(scalars // 10):
        run.add_scalar(f"curve/{number}", 1 / (step + 1), step)
    step += 1
"""
CASES = {"small": (1, 300, 100, 10), "large": (33, 2000, 20_000, 50)}
"""Processes, megabytes, files, and scalars a second."""


def measure(name, seconds):
    processes, megabytes, files, scalars = CASES[name]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for number in range(files):
            (folder / str(number // 100)).mkdir(exist_ok=True)
            (folder / str(number // 100) / str(number)).touch()
        follower, samples, reports = EventFollower([folder], [], {}, str, print), [], []
        command = [sys.executable, "-c", JOB, *map(str, (processes, megabytes, scalars))]
        job = stack.enter_context(subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        job.stdout.readline()
        worker = WorkerMeter(os.getpid(), folder, GpuReader(["bbbb"] * 8))
        read = stack.enter_context(worker.of_job(lambda: {job.pid: 0}, None, folder, [], range(8)))
        first = -time.thread_time()
        read()  # as on a worker, the job's meter knows its first process before the worker's does
        first, clocks = first + time.thread_time(), {}
        for part, work in {
            "the job's sampler": SystemSampler(read, samples.append, 0).running(),
            "the worker's": SystemSampler(worker.read, lambda _: None, 0).running(),
            "its events": Periodic("events", lambda: reports.extend(follower.look()), EVENTS_SECONDS),
        }.items():
            before = set(threading.enumerate())
            stack.enter_context(work)
            (thread,) = set(threading.enumerate()) - before
            clocks[part] = time.pthread_getcpuclockid(thread.ident)
        time.sleep(seconds)
        costs = {part: time.clock_gettime(clock) / seconds for part, clock in clocks.items()}
        costs["the job's sampler"] += first / seconds
    seen = max(each.values["memory_bytes"] for each in samples) / 1e6
    print(f"{processes} processes, {megabytes:,} MB, {files:,} files, {scalars} scalars a second:")
    print(f"  of a core, {', '.join(f'{part} {cost:.2%}' for part, cost in costs.items())}")
    print(f"  {len(samples)} samples, with a peak of {seen:,.0f} MB; {len(reports)} steps of events", flush=True)
    return costs["the job's sampler"] + costs["the worker's"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, nargs=2, default=[60, 900], help="for the small job and the large")
    lengths = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", f"{folder}/nvml.so", STAND_IN], check=True)
        pynvml.nvmlLib = ctypes.CDLL(f"{folder}/nvml.so")
    return max(map(measure, CASES, lengths)) >= 0.01


if __name__ == "__main__":
    sys.exit(main())
