"""Watches an attempt's ranks until all have exited, and passes on what they report."""

import signal
import time
from collections.abc import Callable
from pathlib import Path

from paceline.store.attempts import Ledger
from paceline.store.states import Order, Outcome
from paceline_worker.outbox import Outbox
from paceline_worker.processes import Message, Processes
from paceline_worker.verdict import MAX_MESSAGE, Verdict

TICK_SECONDS = 0.05
GRACE_SECONDS = 1.0
"""Once a rank has failed, the others have this long to finish a checkpoint and to say what they saw."""
MAX_LOG_LINES = 100_000

_RECORDS = ("event", "contents", "resolved", "started", "progress", "epoch", "figure", "summary")


class Watch:
    def __init__(self, processes: Processes, outbox: Outbox, checkpoints: Path, stall_seconds: float) -> None:
        self._processes = processes
        self._outbox = outbox
        self._checkpoints = checkpoints
        self._stall_seconds = stall_seconds
        self._verdict = Verdict()
        self._ended: set[int] = set()
        self._training = False
        self._killed = False
        self._kill_at = float("inf")
        self._heard_at = time.monotonic()
        self._lines_left = MAX_LOG_LINES

    def run(self, order: Callable[[], Order]) -> Verdict:
        asked = False
        while self._processes:
            for rank, message in self._processes.listen(TICK_SECONDS):
                self._hear(rank, message)
            clock = time.monotonic()
            match order():
                case Order.STOP if self._training and not asked:
                    self._processes.ask_to_stop()
                    asked = True
                case Order.STOP | Order.DROP as now if now is Order.DROP or not self._training:
                    self._conclude(Verdict(Outcome.STOPPED), grace=0)
                case Order.ABORT:
                    self._conclude(Verdict(), GRACE_SECONDS)
            if clock - self._heard_at > self._stall_seconds:
                hung = f"its ranks made no progress for {self._stall_seconds:g} s"
                self._conclude(Verdict(Outcome.LOST, hung), grace=0)
            if time.monotonic() >= self._kill_at and not self._killed:
                self._killed = True
                self._processes.kill()
        return self._verdict

    def _conclude(self, verdict: Verdict, grace: float) -> None:
        self._verdict = self._verdict.worse(verdict)
        self._kill_at = min(self._kill_at, time.monotonic() + grace)

    def _hear(self, rank: int, message: Message) -> None:
        kind = message.pop("type")
        if kind == "output":  # not a sign of progress: a rank that hangs may well keep printing
            self._log(rank, message["lines"])
            return
        self._heard_at = time.monotonic()
        if kind in _RECORDS:
            self._outbox.record(getattr(Ledger, kind), **message)
        elif kind == "checkpoint":
            self._outbox.checkpoint(self._checkpoints / Path(message.pop("folder")).name, message)
        elif kind == "training":
            self._training = True
        elif kind == "end":
            self._end(rank, message)
        elif kind == "exit" and rank not in self._ended and not self._killed:
            self._conclude(_death(rank, message["code"]), GRACE_SECONDS)

    def _end(self, rank: int, message: Message) -> None:
        self._ended.add(rank)
        outcome = Outcome(message["outcome"]) if message["outcome"] else None
        if outcome is Outcome.FINISHED and rank:
            return  # only rank 0 knows that the final checkpoint is written
        text = message.get("message", "")[:MAX_MESSAGE].replace("\0", "") or None
        orderly = outcome in (None, Outcome.FINISHED, Outcome.STOPPED)
        self._conclude(Verdict(outcome, text, message.get("error_kind")), float("inf") if orderly else GRACE_SECONDS)

    def _log(self, rank: int, lines: list[str]) -> None:
        if self._lines_left <= 0:
            return
        kept = lines[: self._lines_left]
        self._lines_left -= len(kept)
        if not self._lines_left:
            kept.append(f"An attempt keeps {MAX_LOG_LINES:,} lines from each worker; the rest are dropped.")
        self._outbox.record(Ledger.log, rank, kept)


def _death(rank: int, code: int | None) -> Verdict:
    if code is None:
        return Verdict(Outcome.LOST, "the worker's fork server died")
    if code == -signal.SIGKILL:
        return Verdict(Outcome.KILLED, f"rank {rank} was killed, as happens when memory runs out")
    how = f"died ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
    return Verdict(Outcome.LOST, f"rank {rank} {how}")
