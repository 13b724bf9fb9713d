"""A job's states and the moves between them, and the words for why an attempt stops."""

from collections.abc import Collection, Mapping
from enum import StrEnum
from typing import Any, Literal

ErrorKind = Literal[
    "data",
    "diverged",
    "out_of_memory",
    "user_code",
    "environment",
    "time_limit",
    "disk_limit",
    "process_limit",
    "retries_exhausted",
    "dependency",
    "internal",
]

VERDICTS = frozenset({"no_better_than_baseline", "nothing_stored"})
"""The kinds of warnings that are about a job's result, and so lapse when it is resumed."""
WARNINGS = VERDICTS | {
    "warning",
    "checkpoint_damaged",
    "collapse",
    "episode_restarted",
    "gpu_idle",
    "platform_changed",
    "restarted",
}
"""The kinds of events that its owner must not miss, even if the job succeeds."""


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    STOPPING = "stopping"
    PAUSED = "paused"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


ENDED = frozenset({State.SUCCEEDED, State.FAILED, State.CANCELLED})
LIVE = frozenset(State) - ENDED
AT_REST = ENDED | {State.PAUSED}

MOVES: dict[State, frozenset[State]] = {
    State.QUEUED: frozenset({State.RUNNING, State.PAUSED, State.CANCELLED, State.FAILED}),
    State.RUNNING: frozenset({State.STOPPING, State.QUEUED, State.SUCCEEDED, State.FAILED}),
    State.STOPPING: AT_REST | {State.STOPPING, State.QUEUED},
    State.PAUSED: frozenset({State.QUEUED, State.CANCELLED}),
    State.SUCCEEDED: frozenset({State.QUEUED}),
    State.FAILED: frozenset({State.QUEUED}),
    State.CANCELLED: frozenset({State.QUEUED}),
}


class TrialState(StrEnum):
    QUEUED = "queued"
    """It was promoted, and waits for its turn."""
    RUNNING = "running"
    PAUSED = "paused"
    """It waits at a rung for the other trials."""
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    PRUNED = "pruned"


def reaches(pause_at: Mapping[str, Any], epoch: int | None, values: Collection[str]) -> bool:
    """Whether a job that reports these metrics has come to the rung at which it is to pause."""
    return bool(epoch and epoch >= pause_at["epoch"] and pause_at["metric"] in (None, *values))


class Stop(StrEnum):
    """Why a job is `stopping`."""

    PREEMPT = "preempt"
    RESIZE = "resize"
    PAUSE = "pause"
    CANCEL = "cancel"


class Outcome(StrEnum):
    """How an attempt ended. When its workers tell different stories, the one listed first is believed."""

    FINISHED = "finished"
    FAILED = "failed"
    """A fault that would repeat."""
    UNFIT = "unfit"
    """A fault that would repeat on this worker, which lacks the room or the data. The job tries another, if any."""
    STOPPED = "stopped"
    """It was asked to stop, or its worker is shutting down."""
    DEVICE_FAULT = "device_fault"
    """A device failed, and its worker has taken it out of service. This costs the job no retry."""
    KILLED = "killed"
    """A rank got a SIGKILL that its worker did not send, which is what the kernel does for memory."""
    VANISHED = "vanished"
    """A worker's lease lapsed, or it was restarted."""
    RECLAIMED = "reclaimed"
    """The same, of a worker that was not meant to last: a pool's, or one that was leaving."""
    LOST = "lost"
    """A rank crashed or hung, or its worker could not run it."""
    UNCLAIMED = "unclaimed"
    CUT_OFF = "cut_off"
    """Its ranks lost touch with the others, whose workers may know why."""

    def outranks(self, other: "Outcome | None") -> bool:
        order = list(Outcome)
        return other is None or order.index(self) < order.index(other)


class Directive(StrEnum):
    """What a heartbeat's reply tells a worker to do with an attempt."""

    RUN = "run"
    CLAIM = "claim"
    """Its message from the broker is overdue."""
    STOP = "stop"
    """Checkpoint, and end."""
    ABORT = "abort"
    """End the ranks, and deliver what they have made."""
    DROP = "drop"
    """End the ranks, and deliver nothing more."""
