"""Stands in for users and for a worker, so that the API's tests need train nothing."""

import hashlib
import io

import numpy as np
import pytest

from paceline.plane.interface import Ticket, WorkerInfo
from paceline.plane.records import ArtifactReport, MetricsReport, Printed, StoredShard
from paceline_control.plane import StorePlane
from paceline_control.scheduler.rounds import place
from paceline_control.store.queue.attempts import Claim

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

    def __init__(self, backend, devices=1, **more):
        self.backend = backend
        self.offer = WorkerInfo("w-1", "w", "cpu", devices, "p", 1, 60, **more)
        backend.workers.register(self.offer)
        (delivery,) = place(backend.database)
        self.plane, self.ticket = StorePlane(backend), Ticket.new(*delivery)
        self.plane.claim(self.ticket)
        self.claim = Claim(backend.database, self.ticket)
        self._batches = 0

    def report(self, *records):
        self._batches += 1
        self.claim.write(self._batches, records)

    def epoch(self, *arguments):
        self.report(epoch_report(*arguments))

    def log(self, rank, lines):
        self.report(Printed(rank=rank, lines=lines))

    def figure(self, name, step, data):
        self.report(ArtifactReport(name=name, step=step, data=data))

    def checkpoint(self, step=2, upload_seconds=0.0):
        files = {}
        for number, (name, data) in enumerate(FILES.items()):
            key = self.plane.write(self.ticket, f"step-{step}", number, io.BytesIO(data))
            files[name] = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "key": key}
        self.report(stored(step, files, steps_per_epoch=2).model_copy(update={"upload_seconds": upload_seconds}))


def epoch_report(epoch, step, seconds, values):
    return MetricsReport(epoch=epoch, step=step, seconds=seconds, values=values, ends_epoch=True)


def stored(step, files, steps_per_epoch, improved=False, epoch=1):
    """The record of a whole checkpoint."""
    fields = {"epoch": epoch, "step": step, "seconds": 1, "improved": improved, "metrics": {}, "untouched": []}
    return StoredShard(serial=step, fields=fields | {"files": files, "details": {"steps_per_epoch": steps_per_epoch}})
