"""Decides what to store of the files that a script has left, when it may have ended in the middle of a write."""

import heapq
from contextlib import suppress
from dataclasses import dataclass, field

from paceline_worker.workloads.scripts.outputs import tearing
from paceline_worker.workloads.scripts.outputs.output import Copies, Moment
from paceline_worker.workloads.scripts.outputs.scanning import CLOCK_TICK_NS, Scan, Scanner

RECENT_NS = 3 * 10**9
"""A write that the failure cut off is no older than this."""
KILL_NS = 10**9
MOST_EXAMINED = 200


@dataclass
class Death:
    at: int
    """When it printed its traceback, or else when it ended."""
    is_abrupt: bool = False
    """A signal that we did not send has ended it, so nobody saw which files it had open."""
    has_raised: bool = False
    lines: list[str] = field(default_factory=list)
    open_files: set[str] = field(default_factory=set)
    unseen: list[range] = field(default_factory=list)
    """The times at which a process may have had a file open without being seen to."""
    sizes: dict[str, int] = field(default_factory=dict)
    """The largest that each file was seen to be."""


class Salvage:
    def __init__(self, scanner: Scanner, output: Copies, scan: Scan) -> None:
        self._scanner, self._output, self._scan = scanner, output, scan
        self._before = before = output.whole.files
        self._logs = set(filter(scanner.is_log, scan.files))
        self._changed = {
            path
            for path, stamp in scan.files.items()
            if path not in self._logs and (path not in before or before[path].stamp != stamp)
        }

    def torn(self, death: Death) -> dict[str, bool]:
        """The files that may have been cut off, each with whether that is certain."""
        files, found = self._scan.files, dict[str, bool]()
        latest = heapq.nlargest(MOST_EXAMINED, self._changed, key=lambda path: files[path].changed)
        recent = [path for path in latest if files[path].changed > death.at - RECENT_NS]
        in_write = bool(recent) and death.has_raised and tearing.raised_while_writing(death.lines, self._scanner.open)
        unseen = {path for path in latest if any(files[path].changed in span for span in death.unseen)}
        for path in {*recent, *unseen, *(death.open_files & self._changed)}:
            stamp = files[path]
            if (is_whole := self._is_whole(path)) is not None:
                found |= {} if is_whole else {path: True}
            elif path in death.open_files:
                found[path] = path in self._before
            elif path in unseen or (death.is_abrupt and stamp.changed > death.at - KILL_NS):
                found[path] = False
            elif death.has_raised and stamp.changed > files[latest[0]].changed - CLOCK_TICK_NS:
                # An exception closes the file on its way out, so only its size can tell it from a whole one.
                earlier = max(death.sizes.get(path, 0), self._before[path].stamp.size if path in self._before else 0)
                if (in_write and stamp.changed == files[latest[0]].changed) or stamp.size < earlier * 2 / 3:
                    found[path] = in_write and stamp.size < earlier
        return found

    def _is_whole(self, path: str) -> bool | None:
        with suppress(OSError), self._scanner.open(path) as file:
            return tearing.is_whole(path, file)
        return None

    def last_whole(self) -> Moment:
        """For a job that will go on: the last whole state, with the logs as they are."""
        whole = self._output.whole
        return Moment(whole.files | self._output.copy(self._scan, self._logs).files, whole.links, whole.empty_folders)

    def with_wandb(self, has_failed: bool) -> Moment:
        """For a script that calls `job.save()`: its last save, with W&B's run as it is, and any later whole model."""
        whole, scan = self._output.whole, self._scan
        run = self._output.copy(scan, [path for path in self._logs if "/wandb/" in path])
        largest = heapq.nlargest(MOST_EXAMINED, self._changed, key=lambda path: scan.files[path].size)
        aside = self._output.copy(scan, filter(self._is_whole, largest)).files if has_failed else {}
        return Moment(whole.files | run.files, whole.links, whole.empty_folders, aside)

    def set_back(self, torn: dict[str, bool]) -> set[str]:
        """For a job that has failed: the files that belong to one checkpoint with a torn one, and those themselves."""
        earlier = [path for path in self._before if not self._scanner.is_log(path)]
        back = set(torn)
        for folder in {path.rpartition("/")[0] for path in torn.keys() - self._before.keys()}:
            is_new = folder in self._scan.folders and not any(path.startswith(f"{folder}/") for path in earlier)
            if is_new and (earlier or any(map(str.isdigit, folder.rpartition("/")[2]))):  # as is `checkpoint-500`
                back |= {path for path in self._changed if path.startswith(f"{folder}/")}
        if back != torn.keys() - self._before.keys():
            back |= self._changed & self._before.keys()
        return back

    def without(self, back: set[str], torn: dict[str, bool]) -> Moment:
        """Those files have their last whole versions, and what may yet be of use is set aside."""
        state = self._output.copy(self._scan, (path for path in self._scan.files if not torn.get(path)))
        state.aside = {path: state.files.pop(path) for path in back & state.files.keys()}
        state.files = self._before | state.files  # it may have deleted its last checkpoint to make room for this one
        emptied = {path.rpartition("/")[0] for path in back - self._before.keys()}
        links = {link: target for link, target in state.links.items() if target not in back and target not in emptied}
        state.links = {link: to for link, to in (self._output.whole.links | links).items() if link not in state.files}
        parents = {path.rpartition("/")[0] for path in state.files}
        state.files = {path: copy for path, copy in state.files.items() if path not in parents}
        return state
