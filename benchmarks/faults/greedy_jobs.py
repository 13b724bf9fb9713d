"""How soon the API answers while scripts eat memory, processes, disk and cores, and what watching a job costs.

It runs with the watchdog and then, if this user can make them, with cgroups.
"""

import sys
import time

import psutil

from benchmarks.setting import embedded, spread
from paceline_worker.limits.cgroups import Cgroups
from tests.e2e.commands import await_line, log, python
from tests.e2e.specs import digits
from tests.harness import greedy
from tests.harness.results import result_of, succeed, train

CAPS = {"memory": "100MB", "processes": 50, "disk": "20MB"}
"""Its share of the cores is one, on a machine with up to six."""
GREEDY = {
    "memory": greedy.MEMORY,
    "/dev/shm": greedy.files("/dev/shm"),
    "processes": greedy.PROCESSES,
    "disk": greedy.files("/tmp"),
    "cores": greedy.cores(10),
}
IDLE = """
held = b"x" * 200_000_000
children = [os.fork() or time.sleep(60) or os._exit(0) for _ in range(16)]
print("ready"); time.sleep(60)
"""
"""Its resident sizes add up to more than its limit, so the watchdog has to count its pages."""
NEIGHBOUR = digits(compile=False, epochs=20, early_stopping=False)
SECONDS = 10


def cores_of(process):
    before = sum(process.cpu_times()[:2])
    time.sleep(SECONDS)
    return (sum(process.cpu_times()[:2]) - before) / SECONDS


def beside_greedy_jobs(service):
    client, answers = service.client, []
    usual = result_of(client, train(client, NEIGHBOUR)["id"])
    neighbour = client.submit(NEIGHBOUR)["id"]
    ids = {name: client.submit(python(source, resources=CAPS))["id"] for name, source in GREEDY.items()}
    while True:
        began = time.monotonic()
        jobs = client.jobs()
        answers.append(time.monotonic() - began)
        if all(job["state"] in ("succeeded", "failed") for job in jobs):
            break
        time.sleep(0.05)
    for name, job_id in ids.items():
        error = client.job(job_id)["error"]
        print(
            f"  {name}: {error['kind'] if error else f'got {float(log(client, job_id)[-1].split()[0]):.2f} of 1 core'}"
        )
    is_same = result_of(client, succeed(client, neighbour)["id"]) == usual
    print(f"  the neighbour has its usual bits: {is_same}; seconds to list the jobs: {spread(answers, 3)}")
    return is_same and max(answers) < 1


def cost_of_watching(service):
    worker, client = psutil.Process(service.process.popen.pid), service.client
    alone = cores_of(worker)
    job_id = client.submit(python(IDLE, resources={"memory": "1GB"}))["id"]
    await_line(client, job_id, "ready")
    costs = cores_of(worker)
    client.cancel(job_id)
    print(f"  the service takes {alone:.1%} of a core idle, and {costs:.1%} with a job of 17 processes")


def main():
    results = []
    for cgroups in (False, True) if Cgroups.find().parents else (False,):
        print("cgroups" if cgroups else "watchdog")
        settings = {"PACELINE_ALLOW_USER_CODE": "sandboxed", "PACELINE_CGROUPS": cgroups}
        with embedded("--devices", 6, "--accelerator", "cpu", **settings) as service:
            results.append(beside_greedy_jobs(service))
            cost_of_watching(service)
            service.process.stop()
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
