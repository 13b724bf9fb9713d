"""Runs one side of a row: a job through the whole service, or a peer's process."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from sklearn.datasets import make_classification

from benchmarks.setting import fashion, threads_of
from paceline_worker.runtime.forkserver import ALLOCATOR
from tests.harness.compose import ROOT
from tests.harness.processes import free_port
from tests.harness.results import train

PEERS = ROOT / ".peers" / "bin" / "python"
ALONE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
"""With no network but its own loopback, and no process that outlives it."""


class Track:
    """Both sides get the same files and the same cores. Unless `threads` is given, each uses them as it likes."""

    def __init__(self, service, data: Path, seconds, noise, threads=None):
        """With `noise` the images are random. A GPU's speed is the same, and its machine needs no dataset."""
        self._noise, self.service = noise, service
        self.client, self.data, self.seconds = service.client, data, seconds
        self._limit = {"max_threads": threads} if threads else {}
        self.threads = threads or self.client.workers()[0]["threads"]
        """A peer's, for each rank. By default torch takes all that there are."""

    def write_images(self, rows):
        """So many of Fashion-MNIST for training, and a sixth as many for validation. Returns a spec's `data`."""
        random = np.random.default_rng(0)
        for role, split, count in (("train", "train", rows), ("validation", "t10k", rows // 6)):
            noise = random.integers(256, size=(count, 28, 28), dtype=np.uint8), random.integers(10, size=count)
            pixels, labels = noise if self._noise else fashion(split)
            np.savez(self.data / role, x=pixels[:count], y=labels[:count])
        return {role: str(self.data / f"{role}.npz") for role in ("train", "validation")}

    def write_table(self, rows):
        """The same for 30 columns of numbers and two classes."""
        x, y = make_classification(rows + rows // 6, 30, n_informative=12, random_state=0)
        header = ",".join([*(f"x{column}" for column in range(30)), "label"])
        for role, each in zip(("train", "validation"), np.split(np.c_[x, y], [rows]), strict=True):
            np.savetxt(self.data / f"{role}.csv", each, "%.5g", ",", header=header, comments="")
        return {role: str(self.data / f"{role}.csv") for role in ("train", "validation")} | {"target": "label"}

    def ours(self, spec, keep=lambda *_: None):
        """The job, with its seconds from POST to `succeeded`, its first attempt and its parameters."""
        posted = time.time()
        job = train(self.client, spec | {"resources": spec.get("resources", {}) | self._limit}, 3600)
        job |= {"posted": posted, "seconds": time.time() - posted, "first": self.client.attempts(job["id"])[0]}
        (counted,) = (event["message"] for event in self.client.events(job["id"]) if event["kind"] == "model")
        compiled = [event["message"] for event in self.client.events(job["id"]) if event["kind"] == "compile"]
        job["threads"] = threads_of(self.client, job["id"])
        job["compiling"] = sum(map(float, re.findall(r" in ([\d.]+) s", "".join(compiled))))
        job["epochs"], job["result"] = self.client.metrics(job["id"]), keep(self.client, job["id"])
        self.client.delete(job["id"])
        return job | {"parameters": int(counted.split()[0].replace(",", ""))}

    def theirs(self, module, ranks=1, **options):
        """Bare loops need only torch, and run in the project's environment."""
        python = PEERS if module.startswith("with_") else sys.executable
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--master-port={free_port()}"]
        options |= {"data": str(self.data), "threads": self.threads, "seconds": self.seconds}
        command = [
            python,
            *(torchrun if ranks > 1 else []),
            "-m",
            f"benchmarks.speed.race.peers.{module}",
            json.dumps(options),
        ]
        settings = {"OMP_NUM_THREADS": str(self.threads), "GLOO_SOCKET_IFNAME": "lo", "HOME": str(self.data)}
        settings["RAY_AUTH_MODE"] = "token"
        if python != PEERS:  # a hand-tuned loop would have these too
            settings["GLIBC_TUNABLES"] = ALLOCATOR
        settings["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        launched = time.time()
        done = subprocess.run(
            [*(ALONE if module in ("with_ray", "with_tune") else []), *command],
            env=os.environ | settings,
            cwd=self.data,
            capture_output=True,
            text=True,
            timeout=1800,
        )
        if not (result := re.search(r"^result (.*)", done.stdout, re.MULTILINE)):
            raise RuntimeError(f"{module} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
        return json.loads(result[1]) | {"launched": launched}
