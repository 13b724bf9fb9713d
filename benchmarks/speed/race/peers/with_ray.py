"""Starts Ray's head node, weighs it, and times a job. It is run in namespaces of its own, which end with it."""

import json
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil
from ray.job_submission import JobSubmissionClient

options = json.loads(sys.argv[1])
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
start = ["start", "--head", "--node-ip-address=127.0.0.1", "--disable-usage-stats", f"--temp-dir={options['data']}/r"]
for arguments in (["get-auth-token", "--generate"], start):
    subprocess.run([Path(sys.executable).with_name("ray"), *arguments], check=True, stdout=subprocess.DEVNULL)
time.sleep(10)
others = [each for each in psutil.process_iter() if each.pid != 1]
memory = sum(each.memory_full_info().pss for each in others if each.status() != "zombie")

client = JobSubmissionClient("http://127.0.0.1:8265")
words = options.get("arguments", ["-m", "benchmarks.speed.race.peers.first_step", sys.argv[1]])
times = []
for _ in range(options.get("jobs", 1)):
    began = time.time()
    job = client.submit_job(entrypoint=shlex.join([sys.executable, *words]))
    while not client.get_job_status(job).is_terminal():
        time.sleep(1)
    logs = client.get_job_logs(job)
    ready = re.search(r'result \{"at": ([\d.]+)', logs) or sys.exit(logs)
    times.append(float(ready[1]) - began)
print(f"\nresult {json.dumps({'seconds': times[0], 'each': times, 'memory': memory})}", flush=True)
