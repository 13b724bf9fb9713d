"""Watches what a script writes, and tells which of its states are whole. Its methods block, and run in threads."""

import math
import signal
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from paceline.errors import printable
from paceline.spec import ScriptSpec
from paceline_worker import messages
from paceline_worker.workload import Launch
from paceline_worker.workloads.scripts import endings
from paceline_worker.workloads.scripts.coordinator import QUIET_SECONDS
from paceline_worker.workloads.scripts.outputs.fitting import Excess, fit
from paceline_worker.workloads.scripts.outputs.output import UNFINISHED, Copies, Moment
from paceline_worker.workloads.scripts.outputs.places import Places, within
from paceline_worker.workloads.scripts.outputs.salvage import Death, Salvage
from paceline_worker.workloads.scripts.outputs.scanning import CLOCK_TICK_NS, Scan, Scanner
from paceline_worker.workloads.scripts.outputs.writers import Writers
from paceline_worker.workloads.scripts.reports import Warn
from paceline_worker.workloads.scripts.wire import Note

PATIENCE_SECONDS = 10.0
"""In the working folder, a file that stays open or small files that keep changing hold a save up for only so long."""
LULL_SECONDS = 0.5
"""A script that has written nothing for so long is taken to be between two checkpoints."""
EXPENDABLE_SECONDS = 60.0
"""So much work, or that of one period, is given up sooner than a folder is stored that may be torn."""
LARGE_BYTES = 1 << 20
DYING_NS = 60 * 10**9
"""A script may take so long from its traceback to its exit."""
HANDLER_NS = 10**8
"""A file that is still written so long after SIGTERM is being finished by a handler."""


class Saver:
    def __init__(self, spec: ScriptSpec, launch: Launch, warn: Warn) -> None:
        self.excess: Excess | None = None
        self.has_library = False
        """Whether the script has imported `paceline.job`, and so may be on its way to its first `save`."""
        self._launch, self._warn = launch, warn
        self._places = Places(spec, launch)
        self._scanner = Scanner(self._places, launch, keeps_working=not spec.output)
        self._output = Copies(self._places, self._scanner, launch)
        period = spec.checkpoint.every_seconds or math.inf
        self._quiet, self._patience = min(QUIET_SECONDS, period / 2), min(PATIENCE_SECONDS, 2 * period)
        self._expendable = max(spec.checkpoint.every_seconds or 0, EXPENDABLE_SECONDS)
        self._whole_at = time.monotonic()
        self._copying = threading.Lock()
        self._is_explicit = bool(launch.resumed.details.get("explicit"))
        self._last_save: tuple[dict[str, Any], dict[str, Any]] = {"step": launch.resumed.step}, {}
        self._writers = Writers(self._scanner.being_written)
        self._sizes: dict[str, int] = {}
        """The largest that each file was seen to be."""
        self._growing: set[str] = set()
        self._missed_at: dict[str, int] = {}
        """When each file of the last whole state was first found to be gone."""
        self._calm_at = math.inf
        """When the working folder was last seen quiet."""
        self._tracebacks = deque[int](maxlen=100)
        self._signal: tuple[int, set[str]] | None = None
        self._has_ended = self._has_succeeded = self._has_handler = False
        self._remains: Moment | None = None
        self._left_out: list[str] = []

    def restore(self) -> None:
        if outdated := self._output.restore():
            names = printable(", ".join(outdated[:5])) + (" and more" if outdated[5:] else "")
            self._warn("code", f"The code has changed at {names}, so what the script wrote there is not put back.")
        self._whole_at = time.monotonic()

    def note_lines(self, lines: Sequence[str]) -> None:
        if any("Traceback (most recent call last)" in line for line in lines):
            self._tracebacks.append(time.time_ns())

    def note_signal(self) -> None:
        self._has_handler = _catches_sigterm()
        self._signal = time.time_ns(), self.look() | self._writers.dropped

    def look(self) -> set[str]:
        """The files that are open for writing."""
        return self._writers.look()

    def is_in_mid_write(self) -> bool:
        return any(not self._is_kept_open(path) for path in self.look())

    def _is_kept_open(self, path: str) -> bool:
        """As a database is, or the target of a `>`."""
        is_old = self._writers.open_seconds(path) > self._patience
        return is_old and path not in self._growing and not within(path, self._places.output)

    def _is_chatter(self, path: str, scan: Scan) -> bool:
        if within(path, self._places.output):
            return False
        known = self._output.whole.files.get(path)
        stamp = scan.files.get(path) or (known and known.stamp)
        is_small = not stamp or stamp.size < LARGE_BYTES
        return self._is_kept_open(path) or (is_small and self._calm_at < time.monotonic() - self._patience)

    def _scan(self) -> Scan:
        scan = self._scanner.scan()
        self.excess = fit(scan, self._places, self._launch.max_output_bytes)
        self._left_out = scan.left_out[:1]
        missing = self._output.whole.files.keys() - scan.files.keys()
        self._missed_at = {path: self._missed_at.get(path) or time.time_ns() for path in missing}
        return scan

    def _age(self, scan: Scan, chatter: bool) -> float:
        """Seconds since the last change, other than to a log."""
        is_log, output = self._scanner.is_log, self._places.output
        skipped = self._is_kept_open if chatter else partial(self._is_chatter, scan=scan)
        changes = [stamp.changed for path, stamp in scan.files.items() if not (is_log(path) or skipped(path))]
        changes += [at for path, at in scan.folders.items() if within(path, output) and not is_log(f"{path}/.")]
        return (time.time_ns() - max(changes, default=0)) / 1e9

    def still_seconds(self, writers: bool = True) -> float:
        """With `writers`, for how long the folders have looked whole; without, for how long nothing was written."""
        if self._has_ended:
            files = (self._remains or self._output.whole).files
            changes = (copy.stamp.changed for path, copy in files.items() if not self._scanner.is_log(path))
            return (time.time_ns() - max(changes, default=0)) / 1e9
        return self._settled_seconds(self._scan()) if writers else self._age(self._scan(), chatter=True)

    def _settled_seconds(self, scan: Scan) -> float:
        if any(path in scan.files and not self._is_kept_open(path) for path in self.look()):
            return 0.0
        raised_at, dropped, unseen = self._raised_at(), self._that_matter(self._writers.dropped), self._writers.unseen
        death = self._death(raised_at or time.time_ns(), has_raised=bool(raised_at), open_files=dropped, unseen=unseen)
        if (raised_at or unseen) and Salvage(self._scanner, self._output, scan).torn(death):
            return 0.0
        return min(self._age(scan, chatter=False), self._since_deletion(scan))

    def _since_deletion(self, scan: Scan) -> float:
        """A script may delete its last checkpoint just before it writes the next."""
        is_log, missed = self._scanner.is_log, self._missed_at.items()
        times = (at for path, at in missed if not (is_log(path) or self._is_chatter(path, scan)))
        return (time.time_ns() - max(times, default=0)) / 1e9

    def _that_matter(self, open_files: set[str]) -> set[str]:
        """A file that is kept open and has no earlier version is as whole as it will get."""
        return {path for path in open_files if path in self._output.whole.files or not self._is_kept_open(path)}

    def _raised_at(self) -> int | None:
        return next((at for at in list(self._tracebacks) if at > time.time_ns() - DYING_NS), None)

    def _death(self, at: int, **facts: Any) -> Death:
        return Death(at, sizes=self._sizes, **facts)

    def watch(self) -> None:
        """Keep a copy of each quiet state, so that a later write that is cut off costs no more than that write."""
        scan, before = self._scan(), self._sizes
        self._sizes = {path: max(stamp.size, before.get(path, 0)) for path, stamp in scan.files.items()}
        self._growing = {path for path in self.look() if self._sizes.get(path, 0) >= before.get(path, 0) + LARGE_BYTES}
        if self._calm_at == math.inf or self._age(scan, chatter=True) >= self._quiet:
            self._calm_at = time.monotonic()
        with self._copying:
            # With several workers, only the coordinator knows when all are quiet at once.
            may_hold = self._launch.nodes == 1 and not (self._is_explicit or self._has_ended or self._signal)
            known = {path: copy.stamp for path, copy in self._output.whole.files.items()}
            is_new = any(known.get(path) != at for path, at in scan.files.items() if not self._scanner.is_log(path))
            if may_hold and is_new and self._settled_seconds(scan) >= self._quiet:
                try:
                    self._copy_if_unmoved(scan)
                except OSError:  # the script needs the room more
                    self._output.keep(self._output.whole)

    def _copy_if_unmoved(self, scan: Scan) -> bool:
        output, unsteady = self._output, self.look()
        state = output.copy(scan, (path for path in scan.files if path not in unsteady))
        after = self._scan()
        unsteady |= self.look() | {path for path, _ in scan.files.items() ^ after.files.items()}
        unsteady = {path for path in unsteady & {*scan.files, *after.files} if not self._scanner.is_log(path)}
        if not all(self._is_chatter(path, after) for path in unsteady):
            output.keep(output.whole)
            return False
        state.files = {path: copy for path, copy in state.files.items() if path not in unsteady}
        state.files |= {path: output.whole.files[path] for path in unsteady & output.whole.files.keys()}
        output.keep(state)
        self._whole_at = time.monotonic()
        return True

    def settle(self, code: int, lines: Sequence[str], has_failed: bool) -> None:
        """Decide what to store, now that the command has exited."""
        ended_at = time.time_ns()
        with self._copying:
            self._has_succeeded = code == 0 and not self._signal
            scan = self._last_scan()
            if self._has_succeeded:
                self._remains = self._output.copy(scan)
            elif self._is_explicit:
                saved = self._output.whole
                state = Salvage(self._scanner, self._output, scan).with_wandb(has_failed)
                self._remains = state if self._launch.nodes == 1 and state != saved else None
            elif self.has_library and code and not has_failed and self._was_cut_short(scan, code, ended_at):
                self._warn("torn", "The script was stopped amid its writes, so the last whole checkpoint stands.")
                is_alone = self._launch.nodes == 1
                self._remains = Salvage(self._scanner, self._output, scan).last_whole() if is_alone else None
            else:
                self._remains = self._salvaged(scan, self._how_it_died(scan, code, lines, ended_at), has_failed)
            if self._remains and self._remains.aside:
                name = self._places.name(max(self._remains.aside, key=lambda path: scan.files[path].size))
                where = f"{UNFINISHED}/{printable(name)}"
                self._warn("aside", f"What it wrote after its last whole checkpoint is stored apart, as in {where}.")
            self._has_ended = True

    def _was_cut_short(self, scan: Scan, code: int, ended_at: int) -> bool:
        """Whether it may have ended between two files of one checkpoint, and little is lost with them."""
        at, known = self._signal[0] if self._signal else ended_at, self._output.whole.files
        changes = (
            stamp.changed
            for path, stamp in scan.files.items()
            if not (self._scanner.is_log(path) or self._is_chatter(path, scan))
            and (path not in known or known[path].stamp != stamp)
        )
        latest = max(changes, default=0)
        is_handled = self._has_handler and latest > at - CLOCK_TICK_NS and code != 128 + 9
        is_recent = latest > at - LULL_SECONDS * 1e9
        return is_recent and not is_handled and time.monotonic() < self._whole_at + self._expendable

    def _last_scan(self) -> Scan:
        scan, scanner = self._scan(), self._scanner
        if not (self._has_succeeded and (stray := scanner.unstored(scan))) or self.excess:
            return scan
        name = printable(self._places.shown(max(stray, key=stray.__getitem__)))
        if scanner.keeps_working:
            self._warn("stray", f"It wrote {name}, which is not stored, as .pacelineignore excludes it.")
        elif all(map(scanner.is_log, scan.files)):
            self._warn("stray", f"It saved nothing in its `output` folder, so {name} and the like are stored instead.")
            scanner.keeps_working = True
            return self._scan()
        else:
            advice = "Without `output` in the spec, all that a script writes in its working folder is stored."
            self._warn("stray", f"It wrote {name} outside its output folder, which is not stored. {advice}")
        return scan

    def _how_it_died(self, scan: Scan, code: int, lines: Sequence[str], ended_at: int) -> Death:
        raised_at = self._raised_at()
        if self._signal:
            at, open_files = self._signal
            finished = {path for path in open_files & scan.files.keys() if scan.files[path].changed > at + HANDLER_NS}
            open_files = open_files - finished if code != 128 + 9 else open_files
            if not self._has_handler:  # the signal may have come while `open` emptied a file
                late = (path for path, stamp in scan.files.items() if stamp.changed > at - CLOCK_TICK_NS)
                open_files = open_files | {path for path in late if self._sizes.get(path) and not scan.files[path].size}
            facts: dict[str, Any] = {"has_raised": bool(raised_at and raised_at > at)}
        elif code > 128 or endings.was_killed(code, lines):
            open_files, facts = self.look() | self._writers.dropped, {"is_abrupt": True, "unseen": self._writers.unseen}
        else:
            open_files, facts = set(), {"has_raised": True}
        return self._death(raised_at or ended_at, lines=list(lines), open_files=self._that_matter(open_files), **facts)

    def _salvaged(self, scan: Scan, death: Death, has_failed: bool) -> Moment | None:
        salvage = Salvage(self._scanner, self._output, scan)
        if not (torn := salvage.torn(death)):
            return self._output.copy(scan)
        name = printable(self._places.shown(min(torn)))
        self._warn("torn", f"The script ended while it wrote {name}, so the last whole checkpoint stands.")
        back = salvage.set_back(torn)
        if self._launch.nodes > 1:  # the other workers' files would be newer than those that go back
            return salvage.without(back, torn) if has_failed and back.isdisjoint(self._output.whole.files) else None
        return salvage.without(back, torn) if has_failed else salvage.last_whole()

    def report(self, note: Note, seconds: float) -> messages.CheckpointReport | None:
        """This worker's shard of the checkpoint that the coordinator asks for, unless its folders are not whole."""
        with self._copying:
            if self._has_ended and note["explicit"] and not (self._is_explicit or self._has_succeeded):
                return None  # it died during its first save, perhaps before another rank had written
            self._is_explicit = self._is_explicit or note["explicit"]
            fields, details = note["checkpoint"], note["details"]
            if self._has_ended:
                if not self._remains:
                    return None
                if self._is_explicit and not self._has_succeeded:  # it is the last save again, with a little more
                    fields, details = self._last_save[0], self._last_save[1] or self._resumed_details(details)
                self._output.keep(self._remains)
            elif note["occasion"] != "quiet":
                self._output.keep(self._output.copy(self._scan()))
            elif self._settled_seconds(scan := self._scan()) < self._quiet or not self._copy_if_unmoved(scan):
                return None
            self._last_save, snapshot = (fields, details), self._output.snapshot(note["serial"])
        self._tell_of_omissions()
        return messages.CheckpointReport(
            folder=snapshot.folder,
            files=snapshot.files,
            seconds=seconds,
            details=snapshot.details | details | {"explicit": note["explicit"]},
            shard=messages.ShardOfCheckpoint(serial=note["serial"], untouched=snapshot.untouched, by_hash=True),
            **fields,
        )

    def _tell_of_omissions(self) -> None:
        if excess := self.excess:
            self._warn("excess", excess.message)
        for path in self._left_out:
            kinds = "links to what the script did not write, special files, and names with a backslash or a control"
            name = printable(self._places.shown(path))
            self._warn("left out", f"{name} is not stored. A checkpoint lacks {kinds} character.")

    def _resumed_details(self, details: dict[str, Any]) -> dict[str, Any]:
        return {key: self._launch.resumed.details.get(key, value) for key, value in details.items()}


def _catches_sigterm() -> bool:
    """Whether a process of the script does, other than a shell or a launcher, which only pass it on."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, OSError):
            status = Path(f"/proc/{process.pid}/status").read_bytes()
            caught = int(status.partition(b"\nSigCgt:")[2].split()[0], 16)
            if caught >> (signal.SIGTERM - 1) & 1 and not process.children():
                return True
    return False
