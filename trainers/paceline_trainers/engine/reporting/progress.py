"""Tracks the time spent training over all attempts and where it went, the throughput, and the time that is left."""

import resource
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from paceline_trainers.engine.distributed.group import Group
from paceline_trainers.engine.reporting.reporter import Progress
from paceline_trainers.engine.reporting.stopwatch import Phase, Stopwatch
from paceline_trainers.engine.run import Run

REPORT_SECONDS = 0.4
WINDOW = 120
"""Reports over which speed is averaged."""
ADVICE_SECONDS = 10.0
ADVICE: Mapping[Phase, str] = {
    "data": "More devices share that work, and lighter augmentation lessens it. For a slow Dataset, set data.workers.",
    "communication": "Fewer devices, or a larger batch, may be faster.",
    "validation": "A smaller validation set, or longer epochs, would be faster.",
    "checkpoints": "Save less often. Each epoch that improves is saved too, so longer epochs help.",
}


class ProgressTracker:
    def __init__(self, run: Run, group: Group) -> None:
        self._run = run
        self._group = group
        self._earlier = 0.0
        self._epoch_began = 0.0
        self._started = time.monotonic()
        self._marks: deque[tuple[float, int, int, int]] = deque(maxlen=WINDOW)
        self._stopwatch = Stopwatch()
        self._peaks: dict[str, int] = {}
        self._advised: list[str] = []

    def start(self) -> None:
        self._group.stopwatch = self._stopwatch
        self._started = time.monotonic()
        self._marks.append((self._started, self._run.step, self._run.rows_seen, self._run.tokens_seen))

    @property
    def seconds(self) -> float:
        return self._earlier + time.monotonic() - self._started

    @property
    def epoch_seconds(self) -> float:
        return self.seconds - self._epoch_began

    def begin_epoch(self) -> None:
        self._epoch_began = self.seconds

    def progress(self, epoch: int, now: bool) -> Progress | None:
        """The latest figures, if a report is due or is wanted `now`."""
        run, clock = self._run, time.monotonic()
        if not now and clock - self._marks[-1][0] < REPORT_SECONDS:
            return None
        then, step, rows, tokens = self._marks[0]
        self._marks.append((clock, run.step, run.rows_seen, run.tokens_seen))
        speed = (run.rows_seen - rows) / (clock - then)
        left = (run.total_steps - run.step) * (clock - then) / (run.step - step)
        reading = round((run.tokens_seen - tokens) / (clock - then), 1) or None
        return Progress(
            epoch, run.step, run.total_steps, round(speed, 1), round(left, 1), self._phases(), self._memory(), reading
        )

    def standing(self, epoch: int, step: int) -> Progress:
        """The figures of a job that goes no further."""
        return Progress(epoch, step, self._run.total_steps, seconds=self._phases(), peak_memory_bytes=self._memory())

    def _phases(self) -> dict[str, float]:
        timed = self._stopwatch.seconds
        return {
            name: round(each, 3) for name, each in [("compute", self.seconds - sum(timed.values())), *timed.items()]
        }

    def _memory(self) -> dict[str, int]:
        found = {"host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}
        if self._group.device.type == "cuda":
            found["device"] = torch.cuda.max_memory_allocated()
        self._peaks = self._peaks | {name: max(size, self._peaks.get(name, 0)) for name, size in found.items()}
        return self._peaks

    def advice(self) -> str | None:
        """Advice for a phase other than compute that takes most of the time. Each phase gets it once."""
        for phase, seconds in self._stopwatch.seconds.items():
            if self.seconds > ADVICE_SECONDS and seconds > self.seconds / 2 and phase not in self._advised:
                self._advised.append(phase)
                return f"{seconds / self.seconds:.0%} of the time goes on {phase}. {ADVICE[phase]}"
        return None

    def state_dict(self) -> dict[str, Any]:
        profile = {"phases": self._stopwatch.seconds, "peaks": self._memory(), "advised": self._advised}
        return {"seconds": self.seconds, "epoch_began": self._epoch_began, **profile}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._earlier, self._epoch_began = state["seconds"], state["epoch_began"]
        self._stopwatch.seconds, self._peaks, self._advised = state["phases"], state["peaks"], state["advised"]
