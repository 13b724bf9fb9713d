"""What passes between a worker and its ranks. Messages are lines of JSON, so that nothing is unpickled."""

import json
import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from paceline.formats.limits import Limits
from paceline.spec import JobSpec

SHARED_FAULTS = ("diverged", "time_limit")
"""Errors that every rank raises at once. Rank 0 reports them, when its last checkpoint is written."""


class Hardware(BaseModel):
    cpu: str
    gpus: list[str]
    torch: str


class LocalDataset(BaseModel):
    name: str
    cache: Path
    files: dict[str, Path] = {}


class Rendezvous(BaseModel):
    host: str
    port: int
    checkpoint: str | None


class Briefing(BaseModel):
    """All that a rank is told."""

    spec: JobSpec
    datasets: dict[str, LocalDataset]
    folder: Path
    resume: Path | None
    warm_start: Path | None
    rank: int
    ranks: int
    device: str
    threads: int
    rendezvous: Rendezvous
    interface: str
    timeout_seconds: float
    limits: Limits


def send(descriptor: int, type: str, **fields: Any) -> None:
    # The first newline ends whatever a rank that was killed in mid-message left behind.
    data = memoryview(f"\n{json.dumps({'type': type, **fields}, default=str)}\n".encode())
    while data:
        data = data[os.write(descriptor, data) :]
