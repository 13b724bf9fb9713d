"""Clocks: time spent training over all attempts, throughput, and the time that is left."""

import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from paceline_trainers.engine.group import Group
from paceline_trainers.engine.reporter import Progress
from paceline_trainers.engine.run import Run

REPORT_SECONDS = 0.4
WINDOW = 120
"""Reports over which speed is averaged."""
ADVICE_SECONDS = 5.0


class Pace:
    def __init__(self, run: Run, group: Group) -> None:
        self._run = run
        self._group = group
        self._earlier = 0.0
        self._epoch_began = 0.0
        self._started = time.monotonic()
        self._marks: deque[tuple[float, int, int]] = deque(maxlen=WINDOW)
        self._advised = False

    def start(self) -> None:
        self._group.seconds_communicating = 0.0
        self._started = time.monotonic()
        self._marks.append((self._started, self._run.step, self._run.rows_seen))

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
        then, step, rows = self._marks[0]
        self._marks.append((clock, run.step, run.rows_seen))
        speed = (run.rows_seen - rows) / (clock - then)
        left = (run.total_steps - run.step) * (clock - then) / (run.step - step)
        return Progress(epoch, run.step, run.total_steps, round(speed, 1), round(left, 1))

    def advice(self) -> str | None:
        """Say, once, if the ranks spend most of their time on each other."""
        elapsed = time.monotonic() - self._started
        share = self._group.seconds_communicating / elapsed
        if self._advised or elapsed < ADVICE_SECONDS or share < 0.5:
            return None
        self._advised = True
        return f"{share:.0%} of the time goes on communication. Fewer devices, or a larger batch, may be faster."

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds, "epoch_began": self._epoch_began}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._earlier, self._epoch_began = state["seconds"], state["epoch_began"]
