"""Stands in for users and for a worker, so that the API's tests need train nothing."""

import hashlib
import io

import numpy as np
import pytest

from paceline_control.scheduler.rounds import place
from paceline_control.store.contents.garbage import attempt_prefix
from paceline_control.store.queue.attempts import Claim
from paceline_control.store.workers import WorkerInfo

WINE = {"trainer": {"kind": "supervised"}, "data": {"train": "builtin:wine"}}
SECRET = "adas-secret"
FILES = {"model.safetensors": bytes(range(256)) * 5, "state.pt": b"state", "manifest.json": b"{}"}
CHECKPOINT_BYTES = 1287

on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
"""For a test in which the kind of database plays no part."""


def npz(**arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


TABLE = npz(x=np.zeros((4, 2)), label=np.arange(4))


def upload(http, name="table", file="table.npz", content=TABLE):
    return http.post("/v1/datasets", data={"name": name}, files=[("file", (file, content))])


def pretrained(http):
    """The `trainer` of a job whose base model is uploaded."""
    files = [("file", (name, b"{}")) for name in ("config.json", "model.safetensors")]
    base = http.post("/v1/datasets", data={"name": "base"}, files=files).raise_for_status().json()["id"]
    return {"kind": "supervised", "network": {"pretrained": base}}


def post(http, **more):
    """The id of a new job."""
    return http.post("/v1/jobs", json=WINE | more).raise_for_status().json()["id"]


class Running:
    """The next job in the queue, placed and claimed."""

    def __init__(self, backend, devices=1):
        self.backend = backend
        self.offer = WorkerInfo("w-1", "w", "cpu", devices, "p", 1, 60)
        backend.workers.register(self.offer)
        (delivery,) = place(backend.database)
        self.claim = Claim(backend.database, *delivery)
        self.claim.take()
        self._batches = 0

    def report(self, method, *arguments):
        self.report_all([lambda writer: getattr(writer, method)(*arguments)])

    def report_all(self, records):
        self._batches += 1
        self.claim.write(self._batches, records)

    def checkpoint(self, step=2, upload_seconds=0.0):
        prefix = f"{attempt_prefix(self.claim.job_id, self.claim.attempt)}/step-{step}"
        for name, content in FILES.items():
            self.backend.storage.put(f"{prefix}/{name}", io.BytesIO(content))
        files = {name: {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in FILES.items()}
        fields = {"epoch": 1, "step": step, "seconds": 1, "improved": False, "metrics": {}}
        fields["details"] = {"steps_per_epoch": 2}
        self.report("commit_checkpoint", fields | {"prefix": prefix, "files": files}, upload_seconds)
