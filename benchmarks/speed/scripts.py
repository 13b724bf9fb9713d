"""What a script pays for running as a job, and the size and speed of the light client. Run nothing else meanwhile."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.setting import embedded, spread
from tests.e2e.commands import folder_of, log, python
from tests.harness.compose import ROOT
from tests.harness.results import train

TRAINING = """
import time, torch
from torch import nn
model = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 10))
optimizer, rows, labels = torch.optim.AdamW(model.parameters()), torch.randn(256, 784), torch.randint(10, (256,))
def step():
    optimizer.zero_grad()
    (loss := nn.functional.cross_entropy(model(rows), labels)).backward()
    optimizer.step()
    return loss
for _ in range(50):
    step()
began, steps = time.perf_counter(), 0
while time.perf_counter() < began + {seconds}:
    loss, steps = step(), steps + 1
    if steps % 10 == 0:
        print(steps, loss.item())
print(steps / (time.perf_counter() - began))
"""


def throughput(service, arguments):
    """On a worker of one device, the job has all of the cores, as the shell does."""
    ratios, source = [], TRAINING.format(seconds=arguments.seconds)
    for _ in range(arguments.turns):
        ours = log(service.client, train(service.client, {"command": ["python", "-c", source]})["id"])[-1]
        ratios.append(float(ours) / float(subprocess.check_output([sys.executable, "-c", source]).split()[-1]))
    print(f"throughput, as a job / in a shell: {spread(ratios, 3)}")


def polling(service, arguments):
    source = (
        "began = time.perf_counter(); [job.should_stop() for _ in range(10_000)]; print(time.perf_counter() - began)"
    )
    seconds = float(log(service.client, train(service.client, python(source))["id"])[0])
    print(f"job.should_stop() takes {seconds * 100:.0f} microseconds")


def saving(service, arguments):
    source = """
        for number in range(1000):
            (out / str(number)).write_bytes(os.urandom(1_000_000))
        for step in (1, 2):
            began = time.perf_counter()
            job.save(step)
            print(f"save {step} stalls the script for {time.perf_counter() - began:.2f} s")
            (out / "0").write_bytes(os.urandom(1_000_000)) if step == 1 else None
    """
    job = train(service.client, python(source), 600)
    stored = sum(path.stat().st_size for path in (service.home / "objects/jobs" / job["id"]).rglob("data"))
    sizes = [each["size"] for each in service.client.checkpoints(job["id"])]
    print(*log(service.client, job["id"]), f"checkpoints of {sizes} bytes take {stored:,} in the store", sep="\n")
    service.client.delete(job["id"])


def client(service, arguments):
    with tempfile.TemporaryDirectory() as folder:
        build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
        subprocess.run(build, cwd=ROOT / "client", check=True, capture_output=True)
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment := Path(folder, "env")], check=True)
        install = [sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", "--quiet"]
        subprocess.run([*install, *Path(folder).glob("*.whl")], check=True, capture_output=True)
        size = sum(path.lstat().st_size for path in environment.rglob("*") if not path.is_dir())
        command, seconds = environment / "bin/paceline", []
        for _ in range(9):
            began = time.perf_counter()
            subprocess.run([command, "--help"], cwd=folder, check=True, capture_output=True)
            seconds.append(time.perf_counter() - began)
        settings = os.environ | {"PACELINE_URL": service.url, "PACELINE_TOKEN": service.token}
        code = folder_of({"a.sh": "true"}, folder)
        subprocess.run([command, "run", "--", "sh", "a.sh"], cwd=code, env=settings, check=True, capture_output=True)
    print(f"the client installs in {size / 1e6:.1f} MB; seconds for --help: {spread(seconds)}")


ROWS = {each.__name__: each for each in (throughput, polling, saving, client)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"some of {', '.join(ROWS)}")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=10)
    given = parser.parse_args()
    with embedded("--devices", 1, "--accelerator", "cpu", PACELINE_ALLOW_USER_CODE=True) as started:
        for name in given.rows:
            ROWS[name](started, given)
