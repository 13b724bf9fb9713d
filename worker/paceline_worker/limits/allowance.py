"""What a job may use of one worker, and what to say when it has used more."""

import math
from dataclasses import dataclass
from typing import Literal

from paceline.machine import usable_processes
from paceline.plane.interface import WorkerInfo
from paceline.spec.resources import ResourcesSpec, shown_bytes
from paceline.states import ErrorKind, Outcome
from paceline_worker.status import ExitStatus

Limit = Literal["memory", "processes", "disk"]
"""Those that a job can fail at. At its `cpus` it is only slowed."""

WORKERS_MEMORY = 1 << 30
WORKERS_PART = 0.1
"""What even a job with all devices leaves to the worker: this part of the processes, and the lesser of the memory."""
LEAST_DISK = 10**6
_WORDS: dict[Limit, tuple[str, ErrorKind]] = {
    "memory": ("of memory", "out_of_memory"),
    "processes": ("processes and threads", "process_limit"),
    "disk": ("of disk", "disk_limit"),
}


@dataclass(frozen=True)
class JobAllowance:
    """An amount is infinite where the job is not held."""

    memory: float = math.inf
    processes: float = math.inf
    cpus: float = math.inf
    disk: float = math.inf
    worker: str = ""
    named: frozenset[str] = frozenset()
    """The amounts that its spec has set."""

    @classmethod
    def of(cls, asked: ResourcesSpec, worker: WorkerInfo, devices: int, room: int, by_default: bool) -> "JobAllowance":
        """With `by_default`, what the spec does not name is the share of its `devices`, or of one core."""
        share = devices / worker.devices or 1 / worker.cpus
        processes = int(usable_processes() * (1 - WORKERS_PART))
        shares = {
            "memory": int(
                min(share * worker.memory, worker.memory - min(WORKERS_MEMORY, WORKERS_PART * worker.memory))
            ),
            "processes": int(share * processes),
            "cpus": max(share * worker.cpus, devices),
            "disk": max(int(share * room), LEAST_DISK),
        }
        named = {name: value for name in shares if (value := getattr(asked, name))}
        if named.get("processes", 0) > processes:  # no placement has checked that the worker has so many
            named["processes"] = processes
        amounts = (shares if by_default else {}) | named
        if amounts.get("cpus", 0) >= worker.cpus:
            del amounts["cpus"]
        return cls(**amounts, worker=worker.name, named=frozenset(named))

    def passed(self, limit: Limit) -> ExitStatus:
        amount, (words, kind) = int(getattr(self, limit)), _WORDS[limit]
        shown = f"{amount:,}" if limit == "processes" else shown_bytes(amount)
        field = f"`resources.{limit}`"
        source = f"which {field} sets" if limit in self.named else f'its share of the worker "{self.worker}"'
        shared = " Files in /dev/shm count as memory." if limit == "memory" else ""
        remedy = f"To allow more, set {field}, or go on from its last checkpoint with `paceline resume --{limit}`."
        return ExitStatus(Outcome.FAILED, f"It passed its limit of {shown} {words}, {source}.{shared} {remedy}", kind)

    def filled_the_disk(self, written: int, is_to_blame: bool) -> ExitStatus:
        """For a job within its limit, on a disk that is full all the same."""
        full = f'the disk of the worker "{self.worker}" was full, and this job had written {shown_bytes(written)} of it'
        if not is_to_blame:
            return ExitStatus(Outcome.LOST, full)
        remedy = "Write less, or set `resources.disk` to get a worker with more room."
        return ExitStatus(Outcome.FAILED, f"It was stopped, as {full}. {remedy}", "disk_limit")
