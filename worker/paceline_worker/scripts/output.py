"""A script's output folder: puts a checkpoint back in it, tells whether it is being written, and copies it."""

import hashlib
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from pydantic import ByteSize, TypeAdapter, ValidationError

from paceline.errors import PacelineError
from paceline.formats.checkpoint import MAX_FILES, FileName, StoredFile
from paceline.formats.code_folder import largest
from paceline_worker.disk import open_within
from paceline_worker.workload import Launch

CLOCK_TICK_NS = 20_000_000
"""A file that is written twice within one tick of the kernel's clock keeps its time."""
_LOG = re.compile(
    r"(\.(log|out|err|csv|jsonl|wandb)|\.tfevents\.[^/]*|(^|[/_.-])logs?([_.-][^/]*)?\.txt)$", re.IGNORECASE
)
"""These grow all the time, and half of one does no harm."""
_NAME = TypeAdapter[str](FileName)


class OutputError(PacelineError):
    """The folder is past a limit."""


class Stamp(NamedTuple):
    """While a file keeps this, it keeps its bytes."""

    inode: int
    size: int
    modified: int
    changed: int
    executable: bool


@dataclass
class Scan:
    files: dict[str, Stamp] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    """Those that stay within the folder, each with its target relative to itself."""
    folders: dict[str, int] = field(default_factory=dict)
    """With the time of each one's last change."""
    left_out: list[str] = field(default_factory=list)

    def without_logs(self) -> dict[str, Stamp]:
        return {name: stamp for name, stamp in self.files.items() if not _LOG.search(name)}

    def still_seconds(self) -> float:
        changes = [*(stamp.changed for stamp in self.without_logs().values()), *self.folders.values()]
        return (time.time_ns() - max(changes, default=0)) / 1e9


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    files: dict[str, StoredFile]
    untouched: list[str]
    details: dict[str, Any]


class OutputFolder:
    def __init__(self, path: Path, launch: Launch) -> None:
        self.path = path
        self._launch = launch
        self._copies = launch.scratch / "copies"
        """The files of the last snapshot, by their hashes. A snapshot is a folder of hard links to them."""
        self._known: dict[str, tuple[Stamp, StoredFile]] = {}
        self._restored: dict[str, Stamp] = {}

    def restore(self) -> None:
        """With the files' times too, as scripts often take the newest file for their latest checkpoint."""
        resumed, source = self._launch.resumed, self._launch.resume
        if self.path.resolve() != self.path:  # building a package can put anything in the working folder
            raise OutputError("The output folder is a link, or lies behind one.")
        if source:
            shutil.rmtree(self.path, ignore_errors=True)  # the code may have brought a folder of that name
        for folder in (self._copies, self.path, *(self.path / name for name in resumed.details.get("folders", ()))):
            folder.mkdir(parents=True, exist_ok=True)
        links = resumed.details.get("links", {})
        for name, file in resumed.files.items() if source else ():
            copy = (Path(str(source)) / name).replace(self._copies / file.sha256)
            if name not in links:
                (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(copy, path)
                modified, executable = resumed.details.get("files", {}).get(name, (time.time_ns(), False))
                path.chmod(0o755 if executable else 0o644)
                os.utime(path, ns=(modified, modified))
        for name, target in links.items():
            with suppress(FileExistsError, FileNotFoundError):
                (self.path / name).symlink_to(target)
        if source:
            self._restored = self.scan().files
            self._known = {name: (stamp, resumed.files[name]) for name, stamp in self._restored.items()}
            time.sleep(CLOCK_TICK_NS / 1e9)

    def scan(self) -> Scan:
        scan, entries = Scan(), 0
        for name, status in self._walk(self.path, "") if self.path.resolve() == self.path else ():
            if (entries := entries + 1) > 2 * MAX_FILES or len(scan.files) + len(scan.links) > MAX_FILES:
                break
            if not _is_storable(name):
                scan.left_out.append(name)
            elif stat.S_ISDIR(status.st_mode):
                scan.folders[name] = status.st_ctime_ns
            elif stat.S_ISREG(status.st_mode):
                times = status.st_mtime_ns, status.st_ctime_ns
                scan.files[name] = Stamp(status.st_ino, status.st_size, *times, bool(status.st_mode & 0o100))
            elif stat.S_ISLNK(status.st_mode) and self.path in (to := Path(os.path.realpath(self.path / name))).parents:
                scan.links[name] = os.path.relpath(to, (self.path / name).parent)
            else:
                scan.left_out.append(name)
        if entries > 2 * MAX_FILES or len(scan.files) + len(scan.links) > MAX_FILES:
            raise OutputError(
                f"The output folder may have {MAX_FILES:,} files, and has more. Pack them, or keep fewer."
            )
        sizes, limit = {name: stamp.size for name, stamp in scan.files.items()}, self._launch.max_output_bytes
        if sum(sizes.values()) > limit:
            allowed = f"{ByteSize(limit).human_readable(separator=' ')} (PACELINE_MAX_OUTPUT_BYTES)"
            raise OutputError(
                f"The output folder may hold {allowed}, and holds more. Its largest are {largest(sizes)}."
            )
        return scan

    def _walk(self, folder: Path, prefix: str) -> Iterator[tuple[str, os.stat_result]]:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    yield prefix + entry.name, entry.stat(follow_symlinks=False)
                    if entry.is_dir(follow_symlinks=False) and _is_storable(prefix + entry.name):
                        yield from self._walk(Path(entry.path), f"{prefix}{entry.name}/")

    def being_written(self) -> list[str]:
        """The files, other than logs, that one of the script's processes has open for writing."""
        paths: set[str] = set()
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error, OSError):
                paths |= {file.path for file in process.open_files() if file.mode != "r"}
        return [name for name in self._names(paths) if not _LOG.search(name)]

    def _mapped(self) -> list[str]:
        """Writing through a memory map need not change a file's time."""
        paths: set[str] = set()
        for process in psutil.Process().children(recursive=True):
            with suppress(OSError):
                maps = os.fsdecode(Path(f"/proc/{process.pid}/maps").read_bytes())
                paths.update(re.findall(r"^\S+ .w.s \S+ \S+ \S+ +(.*)$", maps, re.MULTILINE))
        return self._names(paths)

    def _names(self, paths: set[str]) -> list[str]:
        return sorted(path.removeprefix(f"{self.path}/") for path in paths if path.startswith(f"{self.path}/"))

    def snapshot(self, scan: Scan, serial: int) -> Snapshot:
        """Only the files that have changed are read."""
        newest = max((stamp.changed for stamp in scan.files.values()), default=0)
        time.sleep(min(max(newest + CLOCK_TICK_NS - time.time_ns(), 0), CLOCK_TICK_NS) / 1e9)
        mapped, files = set(self._mapped()), {}
        for name, stamp in scan.files.items():
            known_stamp, known = self._known.get(name, (None, None))
            with suppress(FileNotFoundError):  # it has just been removed, or swapped for a link
                files[name] = (
                    known if known and known_stamp == stamp and name not in mapped else self._copy(name, stamp)
                )
        self._known = {name: (scan.files[name], file) for name, file in files.items() if name not in mapped}
        details = {
            "files": {name: (scan.files[name].modified, scan.files[name].executable) for name in files},
            "links": scan.links,
            "folders": dict.fromkeys(scan.folders, True),
        }
        untouched = [name for name in files if self._restored.get(name) == scan.files[name] and name not in mapped]
        for name, target in scan.links.items():  # in a download, a link to a file is that file
            if file := files.get(real := os.path.normpath(Path(name).parent / target)):
                files[name] = file
                untouched += [name] if real in untouched else []
        (folder := self._launch.checkpoints / f"save-{serial}").mkdir()
        for name, file in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).hardlink_to(self._copies / file.sha256)
        for stale in {path.name for path in self._copies.iterdir()} - {file.sha256 for file in files.values()}:
            (self._copies / stale).unlink()
        return Snapshot(folder, files, untouched, details)

    def _copy(self, name: str, stamp: Stamp) -> StoredFile:
        digest, draft = hashlib.sha256(), self._copies / "draft"
        with open_within(self.path, name) as source, draft.open("wb") as target:
            while block := source.read(min(1 << 20, stamp.size - target.tell())):  # a log may go on growing
                digest.update(block)
                target.write(block)
            file = StoredFile(size=target.tell(), sha256=digest.hexdigest())
        draft.replace(self._copies / file.sha256)
        return file


def _is_storable(name: str) -> bool:
    try:
        return _NAME.validate_python(name) == name
    except ValidationError:
        return False
