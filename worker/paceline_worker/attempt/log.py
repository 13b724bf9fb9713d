"""Keeps an attempt's log within its limits: the beginning stays, the end rolls on, and the middle is dropped."""

import threading
from collections import deque
from collections.abc import Callable
from itertools import groupby
from operator import itemgetter

from paceline.plane.records import LogCut, Printed, Record, row_bytes
from paceline_worker.lines import MAX_LOG_BYTES, MAX_LOG_LINES, TAIL_SHARE

FLOOD_BYTES_A_SECOND = 300_000
"""Past the limits, the end of the log is stored at this rate at most, so that a flood cannot hold the database."""


class AttemptLog:
    def __init__(self, record: Callable[[Record], None], room: int | None) -> None:
        self._record = record
        limit = MAX_LOG_BYTES if room is None else min(MAX_LOG_BYTES, room // 2)
        self._lines_left, self._bytes_left = MAX_LOG_LINES, limit * (1 - TAIL_SHARE)
        self._tail_lines, self._tail_room = MAX_LOG_LINES * TAIL_SHARE, limit * TAIL_SHARE
        quota = "" if room is None else ", within half of the room that its owner's quota leaves"
        limits = f"{MAX_LOG_LINES:,} lines and {MAX_LOG_BYTES >> 20} MiB from each worker{quota}"
        self._notice = f"Lines are dropped here. An attempt keeps the beginning and the end of its log, up to {limits}."
        self._tail = deque[tuple[int, str]]()
        self._stored = self._stale = 0
        """How many of the tail's first lines the database has, and how many before those it should let go of."""
        self._ranks: set[int] = set()
        self._has_notice = False
        self._pause = 0.0
        self._timer: threading.Timer | None = None
        self._lock = threading.Lock()

    def add(self, rank: int, lines: list[str]) -> None:
        with self._lock:
            self._ranks.add(rank)
            fitting = []
            for line in lines:
                self._lines_left, self._bytes_left = self._lines_left - 1, self._bytes_left - row_bytes(line)
                if fits := not self._is_full:
                    fitting.append(line)
                self._roll(rank, line, fits)
            if fitting:
                self._record(Printed(rank=rank, lines=fitting))
            if self._is_full and not self._timer:
                self._timer = threading.Timer(max(0.5, self._pause), self.flush)
                self._timer.daemon = True
                self._timer.start()

    @property
    def _is_full(self) -> bool:
        return min(self._lines_left, self._bytes_left) < 0

    def _roll(self, rank: int, line: str, fits: bool) -> None:
        self._tail.append((rank, line))
        self._tail_room, self._stored = self._tail_room - row_bytes(line), self._stored + fits
        while self._tail and (len(self._tail) > self._tail_lines or self._tail_room < 0):
            self._tail_room += row_bytes(self._tail.popleft()[1])
            if self._stored:  # until the log is full, what leaves the tail is its beginning
                self._stored, self._stale = self._stored - 1, self._stale + (not fits)

    def flush(self) -> None:
        with self._lock:
            if not self._timer:
                return
            self._timer.cancel()
            new, self._timer = list(self._tail)[self._stored :], None
            notice = self._notice if not self._has_notice and (self._stale or not self._stored) else None
            self._record(LogCut(ranks=sorted(self._ranks), keep=self._stored, drop=self._stale, notice=notice))
            for rank, group in groupby(new, key=itemgetter(0)):
                self._record(Printed(rank=rank, lines=[line for _, line in group]))
            self._stored, self._stale, self._has_notice = len(self._tail), 0, self._has_notice or bool(notice)
            self._pause = sum(row_bytes(line) for _, line in new) / FLOOD_BYTES_A_SECOND
