"""Finds the event files that an attempt writes in its own folders, and turns what they gain into reports."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from paceline.errors import storable
from paceline_worker.disk import open_within
from paceline_worker.limits.pacing import Pace
from paceline_worker.workloads.scripts.reports import BURST, MAX_NAMES, PER_SECOND, Ration, Report, Warn
from paceline_worker.workloads.scripts.tensorboard.files import DamagedRecordError, Scalar, events, scalars
from paceline_worker.workloads.scripts.tensorboard.naming import CurveNames, EventWriter, run_of

MAX_FILES = 2000
MAX_NAME = 200
FEWEST_POINTS = 10
"""However fast a script logs, each look keeps so many of each curve."""
TURN_RECORDS = 1000
"""Files take turns, so that a flood in one holds up no other."""
SEARCHES_PART = 0.002
LOOK_SECONDS, CATCH_UP_SECONDS, LAST_SECONDS = 0.25, 2.0, 20.0
"""The CPU time that reading may take: at each look, before a checkpoint, and once the script has ended."""
_NOT_SEARCHED = (".git", "__pycache__", "node_modules", "site-packages")


@dataclass
class _Stream:
    """A file and its copies, as after `cp -r runs $PACELINE_OUTPUT`."""

    writer: EventWriter
    offset: int = 0
    names: dict[str, str | None] = field(default_factory=dict)
    """By tag."""


@dataclass
class _Found:
    top: Path
    folder: str
    """The same in each attempt, whose `top` is another."""
    size: int = 0
    """At the last look."""
    done: float = 0
    """The size at which it last had nothing more to give."""


class EventFollower:
    """Its methods block, and one thread at a time may call them."""

    def __init__(
        self,
        folders: Sequence[Path],
        skipped: Collection[str],
        earlier: dict[str, Any],
        mask: Callable[[str], str],
        warn: Warn,
    ) -> None:
        """It is made just before the script starts. `earlier` is the `state` that its checkpoint has."""
        self._folders, self._skipped, self._mask, self._warn = folders, {*skipped, *map(str, folders)}, mask, warn
        self.names = CurveNames(earlier)
        self._began = time.time()
        self._files: dict[str, _Found] = {}
        self._streams: dict[tuple[str, float], _Stream] = {}
        self._curves: set[str] = set()
        self._searches, self._ration = Pace(SEARCHES_PART), Ration()

    def look(self) -> list[Report]:
        """It stays one look behind, so that a script that also calls `job.report` has done so first."""
        if self._searches.is_due():
            self._search()
        reports = self._read(LOOK_SECONDS)
        self._measure()
        return reports

    def catch_up(self, is_last: bool = False) -> list[Report]:
        if is_last or self._searches.is_due(is_urgent=True):
            self._search()
        self._measure()
        reports = self._read(LAST_SECONDS if is_last else CATCH_UP_SECONDS)
        if is_last and self._unread():
            late = f"were not all read within {LAST_SECONDS:g} s of its end, so its curves stop early"
            self._warn("events left", f"The script's TensorBoard events {late}. Log less often.")
        return reports

    def _search(self) -> None:
        with self._searches.measuring():
            for top in self._folders:
                for path in self._event_files(str(top)):
                    if len(self._files) < MAX_FILES:
                        folder = Path("/", Path(path).parent.relative_to(top.parent))
                        self._files[path] = _Found(top, self._mask(storable(str(folder))))
                    else:
                        self._warn("event files", f"Only {MAX_FILES:,} TensorBoard event files are followed.")

    def _event_files(self, top: str) -> Iterator[str]:
        """Those that are not known yet. It follows no link, and reads only names, as there may be a million files."""
        pending = [] if os.path.islink(top) else [top]  # noqa: PTH114
        while pending:
            with suppress(OSError), os.scandir(pending.pop()) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        pending += [entry.path] * (entry.name not in _NOT_SEARCHED and entry.path not in self._skipped)
                    elif ".tfevents." in entry.name and entry.path not in self._files:
                        # What came with the code, or was put back from a checkpoint, has kept its time.
                        is_its = entry.is_file(follow_symlinks=False) and self._is_new(entry.stat().st_mtime)
                        yield from [entry.path] * is_its

    def _is_new(self, moment: float) -> bool:
        """TensorFlow's first event has whole seconds, and a file system's clock may be coarse."""
        return math.floor(self._began - 0.05) <= moment <= time.time() + 60

    def _measure(self) -> None:
        for path, found in list(self._files.items()):
            try:
                found.size = os.lstat(path).st_size
            except OSError:
                del self._files[path]

    def _unread(self) -> list[str]:
        return [path for path, found in self._files.items() if found.size != found.done != math.inf]

    def _read(self, seconds: float) -> list[Report]:
        deadline, taken = time.thread_time() + seconds, list[tuple[_Stream, Scalar]]()
        while (unread := self._unread()) and time.thread_time() < deadline:
            for path in (path for path in unread if time.thread_time() < deadline):
                found = self._files[path] = self._files.pop(path)  # to the back of the line
                try:
                    with open_within(found.top, path) as file:
                        taken += self._turn(path, found, file)
                except OSError:
                    found.done = found.size
                except DamagedRecordError:
                    found.done, name = math.inf, self._mask(Path(path).name)
                    self._warn("events damaged", f"{name} is damaged, so its further TensorBoard events are not read.")
        return self._reports(taken)

    def _turn(self, path: str, found: _Found, file: IO[bytes]) -> Iterator[tuple[_Stream, Scalar]]:
        _, first = next(events(file, 0, found.size), (0, None))
        # A model that the script downloads may come with the events of its own training.
        if first and self._is_new(first.wall_time):
            writer = EventWriter(found.folder, path.rpartition("/")[2], first.wall_time)
            stream = self._streams.setdefault((writer.name, writer.born), _Stream(writer))
            for count, (end, event) in enumerate(events(file, stream.offset, found.size), 1):
                stream.offset = end
                yield from ((stream, scalar) for scalar in scalars(event))
                if count == TURN_RECORDS:
                    return
        found.done = found.size

    def _reports(self, taken: list[tuple[_Stream, Scalar]]) -> list[Report]:
        curves: dict[str, dict[int, Scalar]] = defaultdict(dict)
        runs = {run_of(each.folder) for each in self._files.values()} if taken else set()
        for stream, scalar in sorted(taken, key=lambda each: each[0].writer.born):
            if scalar.tag not in stream.names and len(stream.names) < 2 * MAX_NAMES:
                stream.names[scalar.tag] = self._name(stream.writer, scalar.tag, runs)
            if (name := stream.names.get(scalar.tag)) and self.names.accepts(name, stream.writer, scalar):
                curves[name][scalar.step] = scalar
        rows: dict[int, list[tuple[str, Scalar]]] = defaultdict(list)
        most = max(FEWEST_POINTS, int(self._ration.left()))
        for name, points in curves.items():
            for scalar in self._thinned(list(points.values()), most):
                rows[scalar.step].append((name, scalar))
        self._ration.take(len(rows))
        return [
            Report(
                rank=0,
                step=step,
                values={name: scalar.value for name, scalar in row},
                ages={name: self._age(scalar) for name, scalar in row},
            )
            for step, row in sorted(rows.items())
        ]

    def _age(self, scalar: Scalar) -> float:
        return max(0.0, time.time() - scalar.time) if self._is_new(scalar.time) else 0.0

    def _name(self, writer: EventWriter, tag: str, runs: set[str]) -> str | None:
        if len(self._curves) >= MAX_NAMES and tag not in self._curves:
            self._warn("tags", f"A job may have {MAX_NAMES} curves, so further TensorBoard tags are left out.")
            return None
        if not tag or len(tag) > MAX_NAME or len(name := self.names.name(writer, self._mask(tag), runs)) > MAX_NAME:
            self._warn("tag", f"A TensorBoard tag is left out, as a curve's name must have 1 to {MAX_NAME} characters.")
            return None
        self._curves.add(name)
        return name

    def _thinned(self, points: list[Scalar], most: int) -> list[Scalar]:
        """Evenly, and with the last. A writer may flush minutes of events at once."""
        if len(points) > most:
            limit = f"After the first {BURST:,} steps, about {PER_SECOND} a second are stored"
            self._warn("events rate", f"{limit} of the TensorBoard events. Log less often to choose them yourself.")
        return points[:: -math.ceil(len(points) / most)][::-1]
