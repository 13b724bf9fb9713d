"""Finds what a script has written: all of its output folder, and what is new or changed around its code."""

import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

import psutil

from paceline.formats.checkpoint import MAX_FILES, is_log, is_storable
from paceline.formats.files.ignoring import IGNORE_FILE, IgnoreRules, is_environment
from paceline_worker.disk import open_within
from paceline_worker.runtime.view import TMPDIR
from paceline_worker.workload import Launch
from paceline_worker.workloads.scripts.outputs.places import Places, within

CLOCK_TICK_NS = 20_000_000
"""A file that is written twice within one tick of the kernel's clock keeps its time."""
MAX_LINKS = 40
"""In one path, as for the kernel."""


class Stamp(NamedTuple):
    """While a file keeps this, it keeps its bytes."""

    inode: int
    size: int
    modified: int
    changed: int
    executable: bool

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, bool(status.st_mode & 0o100))


@dataclass
class Scan:
    files: dict[str, Stamp] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    """Those that stay within the job's folders, each with its real target."""
    folders: dict[str, int] = field(default_factory=dict)
    """With the time of each one's last change."""
    left_out: list[str] = field(default_factory=list)


class Scanner:
    def __init__(self, places: Places, launch: Launch, keeps_working: bool) -> None:
        self.keeps_working = keeps_working
        self.code: dict[str, Stamp | None] = {}
        """What the working folder held before the script, with None for what is not a file."""
        self._places, self._scratch = places, launch.scratch
        runtime = launch.user.runtime
        self._reach = sorted(runtime.view.writable) if runtime.is_confined else [Path("/")]
        """Where else the script itself can read, and so where a link may be followed."""
        self._tmpdir = runtime.view.moved.get(TMPDIR)
        self._caches = IgnoreRules.of_caches(places.tree, "!.git")  # a clone without it would break the next `git`
        self._rules: dict[str, IgnoreRules] = {}
        self._began = 0
        self._filled_at: dict[str, int] = {}
        self.is_log = lru_cache(2 * MAX_FILES)(lambda path: is_log(places.name(path)))
        self._is_storable = lru_cache(2 * MAX_FILES)(lambda path: is_storable(places.name(path, "workdir+")))
        self._is_ignored = lru_cache(2 * MAX_FILES)(self._ignores)

    def note_code(self) -> None:
        """Called while none of the user's code runs, so that no file can turn into a link before it is read."""
        for path, status in self._walk(str(self._places.tree), obey=False):
            self.code[path] = Stamp.of(status) if stat.S_ISREG(status.st_mode) else None
        for path in sorted(
            (each for each, stamp in self.code.items() if stamp and each.endswith(IGNORE_FILE)), key=len
        ):
            folder, _, name = path.rpartition("/")
            if name == IGNORE_FILE:
                self._rules[folder] = self._rules_at(path).reading(Path(folder))
        time.sleep(CLOCK_TICK_NS / 1e9)
        self._began = time.time_ns() - CLOCK_TICK_NS // 2

    def scan(self) -> Scan:
        scan, output, began = Scan(), self._places.output, time.time_ns()
        if output.resolve() == output:
            self._add(scan, self._walk(str(output), obey=False))
        if self.keeps_working:
            self._add(scan, self._changes(obey=True))
        followed: set[str] = set()
        while links := scan.links.keys() - followed:
            followed |= links
            for link in links:
                self._follow(scan, link)
        scan.links = {link: target for link, target in scan.links.items() if self._is_ours(target)}
        self._date_emptied(scan.files, began)
        return scan

    def _date_emptied(self, files: dict[str, Stamp], now: int) -> None:
        """While `open(…, "w")` frees a large file's blocks, the file has no bytes, its old time, and no descriptor."""
        before, filled_at = self._filled_at, {}
        for path, stamp in files.items():
            if not stamp.size and before.get(path) == stamp.changed:
                files[path], filled_at[path] = stamp._replace(changed=now), stamp.changed
            elif stamp.size and stamp.changed < now - CLOCK_TICK_NS:
                filled_at[path] = stamp.changed
        self._filled_at = filled_at

    def unstored(self, scan: Scan) -> dict[str, int]:
        """The sizes of the files that the script has written around its code, and that `scan` lacks."""
        files = ((path, status) for path, status in self._changes(obey=False) if stat.S_ISREG(status.st_mode))
        return {path: status.st_size for path, status in files if path not in scan.files}

    def open(self, path: str) -> IO[bytes]:
        """Raises FileNotFoundError if the path has come to lead where the script itself could not read."""
        places = self._places
        with suppress(FileNotFoundError):
            return open_within(places.tree if within(path, places.tree) else places.output, path)
        real = self._real(path)
        return open_within(next((each for each in self._reach if within(real, each)), places.tree), real)

    def being_written(self) -> dict[int, set[str]]:
        """For each living process of the script, the files other than logs that it has open for writing."""
        found = {}
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error, OSError):
                paths = self._ours({file.path for file in process.open_files() if file.mode != "r"})
                if process.num_fds():  # a process that dies loses its files before it leaves the list
                    found[process.pid] = {path for path in paths if not self.is_log(path)}
        return found

    def mapped(self) -> set[str]:
        """Writing through a memory map need not change a file's time."""
        paths: set[str] = set()
        for process in psutil.Process().children(recursive=True):
            with suppress(OSError):
                maps = os.fsdecode(Path(f"/proc/{process.pid}/maps").read_bytes())
                paths.update(re.findall(r"^\S+ .w.s \S+ \S+ \S+ +(.*)$", maps, re.MULTILINE))
        return self._ours(paths)

    def _real(self, path: str) -> str:
        """Where a path leads for the script, as a path of the worker's."""
        real = os.path.realpath(path)
        for _ in range(MAX_LINKS):
            if self._tmpdir and within(real, TMPDIR) and not within(real, self._tmpdir):
                real = os.path.realpath(real.replace(str(TMPDIR), str(self._tmpdir), 1))
        return real

    def _ours(self, paths: set[str]) -> set[str]:
        real = map(os.path.realpath, (path for path in paths if within(path, self._scratch)))
        return {path for path in real if self._is_ours(path)}

    def _is_ours(self, path: str) -> bool:
        return within(path, self._places.output) or within(path, self._places.tree)

    def _changes(self, obey: bool) -> Iterator[tuple[str, os.stat_result]]:
        for path, status in self._walk(str(self._places.tree), obey):
            if self.code.get(path, ()) != (Stamp.of(status) if stat.S_ISREG(status.st_mode) else None):
                yield path, status

    def _walk(self, top: str, obey: bool) -> Iterator[tuple[str, os.stat_result]]:
        """It follows no link, and enters the output folder only if it starts there."""
        pending, output = [top], str(self._places.output)
        is_working = within(top, self._places.tree) and not within(top, output)
        while pending:
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError), os.scandir(pending.pop()) as entries:
                for entry in entries:
                    path, is_folder = entry.path, entry.is_dir(follow_symlinks=False)
                    if path == output or path in self._places.inputs:
                        continue
                    if obey and self._rules and self._is_ignored(path, is_folder):
                        continue
                    if is_folder and is_working and self._is_disposable(path):
                        continue
                    with suppress(FileNotFoundError):
                        yield path, entry.stat(follow_symlinks=False)
                    pending += [path] if is_folder and len(path) < 2000 else []

    def _is_disposable(self, folder: str) -> bool:
        if within(str(self._places.work), folder):  # as after `python -m venv .`
            return False
        with suppress(OSError):
            return bool(self._caches.ignores(Path(folder), True)) or is_environment(Path(folder))
        return False

    def _rules_at(self, path: str) -> IgnoreRules:
        while path := path.rpartition("/")[0]:
            if path in self._rules:
                return self._rules[path]
        return IgnoreRules()

    def _ignores(self, path: str, is_folder: bool) -> bool:
        return bool(self._rules_at(path).ignores(Path(path), is_folder))

    def _add(self, scan: Scan, entries: Iterator[tuple[str, os.stat_result]]) -> None:
        for path, status in entries:
            if not (self._is_storable(path) and status.st_mode & stat.S_IRUSR):
                scan.left_out.append(path)
            elif stat.S_ISREG(status.st_mode):
                scan.files[path] = Stamp.of(status)
            elif stat.S_ISDIR(status.st_mode):
                scan.folders[path] = status.st_ctime_ns
            elif stat.S_ISLNK(status.st_mode):
                scan.links[path] = self._real(path)
            elif within(path, self._places.output):
                scan.left_out.append(path)

    def _follow(self, scan: Scan, link: str) -> None:
        """A link in the output folder asks for its target to be kept, wherever the script has put that."""
        target, is_result = scan.links[link], within(link, self._places.output)
        if self._is_ours(target):
            if is_result and not within(target, self._places.output):
                with suppress(OSError):
                    self._add(scan, iter([(target, os.lstat(target))]))
                    self._add(scan, self._walk(target, obey=False))
            return
        found = {link + path.removeprefix(target): status for path, status in self._made_outside(target, is_result)}
        self._add(scan, iter(found.items()))
        scan.left_out += [link] if is_result and not found else []

    def _made_outside(self, target: str, may_be_folder: bool) -> Iterator[tuple[str, os.stat_result]]:
        """The files there that were written during this attempt, unless they are the worker's."""
        home = str(self._scratch.parent.parent)
        is_workers = within(target, home) or within(home, target) or target.startswith(("/proc/", "/sys/"))
        if any(within(target, each) and not (is_workers and each == Path("/")) for each in self._reach):
            with suppress(OSError):
                if (status := os.lstat(target)).st_ctime_ns > self._began:
                    below = self._walk(target, obey=False) if may_be_folder and stat.S_ISDIR(status.st_mode) else ()
                    for path, each in [(target, status), *below]:
                        yield from (
                            [(path, each)] if stat.S_ISREG(each.st_mode) and each.st_ctime_ns > self._began else []
                        )
