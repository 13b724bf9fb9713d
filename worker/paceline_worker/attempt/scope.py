"""What the parts that prepare one attempt on one worker share."""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from paceline.plane.interface import Assignment, Ticket
from paceline.spec import WorkloadSpec
from paceline_worker.attempt.outbox import Outbox
from paceline_worker.context import WorkerContext
from paceline_worker.limits.enclosure import Enclosure


@dataclass(frozen=True)
class AttemptScope:
    context: WorkerContext
    ticket: Ticket
    assignment: Assignment
    spec: WorkloadSpec
    outbox: Outbox
    check: Callable[[], None]
    """Raises when the attempt is no longer wanted."""
    held: ExitStack
    """What is fetched stays on the disk until this closes."""
    enclosure: Enclosure

    @property
    def scratch(self) -> Path:
        return self.enclosure.scratch

    @property
    def owner_key(self) -> str:
        """Stands for the job's owner in the names of cached folders."""
        return hashlib.sha256(self.assignment.owner.encode()).hexdigest()[:16]
