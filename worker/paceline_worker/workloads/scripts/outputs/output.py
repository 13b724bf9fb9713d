"""Copies of what a script has written: puts a checkpoint back, takes new copies, and hands them to the worker."""

import hashlib
import itertools
import os
import re
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from paceline.errors import PacelineError
from paceline.formats.checkpoint import StoredFile
from paceline_worker.workload import Launch
from paceline_worker.workloads.scripts.outputs.fitting import empty_folders
from paceline_worker.workloads.scripts.outputs.places import WORKDIR, Places, within
from paceline_worker.workloads.scripts.outputs.scanning import CLOCK_TICK_NS, Scan, Scanner, Stamp

UNFINISHED = "unfinished"
BLOCK_BYTES = 1 << 20


class OutputError(PacelineError):
    """The output folder cannot be used."""


class Copy(NamedTuple):
    stamp: Stamp
    file: StoredFile
    is_mapped: bool = False


@dataclass
class Moment:
    """The script's folders at one moment, by real paths."""

    files: dict[str, Copy] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    empty_folders: set[str] = field(default_factory=set)
    aside: dict[str, Copy] = field(default_factory=dict)
    """Stored for the user to look at, and never put back."""


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    files: dict[str, StoredFile]
    untouched: list[str]
    details: dict[str, Any]


class Copies:
    def __init__(self, places: Places, scanner: Scanner, launch: Launch) -> None:
        self.whole = Moment()
        """The last state that is known to be whole."""
        self._places, self._scanner, self._launch = places, scanner, launch
        self._copies = launch.scratch / "copies"
        """The files of that state, by their hashes. A snapshot is a folder of hard links to them."""
        self._copied = {file.sha256 for file in launch.resumed.files.values()}
        self._restored: dict[str, Stamp] = {}
        self._variants: dict[str, list[Any]] = launch.resumed.details.get("variants", {})
        """Each with the node that wrote it, and the name that it had there."""
        self._made: set[str] = set()

    def restore(self) -> list[str]:
        """Returns the files of the working folder that were not put back, because the code has been changed there."""
        places, source = self._places, self._launch.resume
        places.arrange()
        if places.output.resolve() != places.output:  # building a package can put anything in the working folder
            raise OutputError("The output folder is a link, or lies behind one.")
        if source:
            shutil.rmtree(places.output, ignore_errors=True)  # the code may have brought a folder of that name
        for folder in (self._copies, places.output):
            folder.mkdir(parents=True, exist_ok=True)
        for path, files in places.inputs.items():
            self._show_input(path, Path(str(files)))
        self._scanner.note_code()
        return self._put_back(source) if source else []

    def _show_input(self, path: str, folder: Path) -> None:
        """It takes the place of what the code has there. A path such as `data/train.csv` stands for a lone file."""
        if not self._make_folder(path.rpartition("/")[0]):
            raise OutputError(f"No input can be put at {self._places.shown(path)}, as a file or a link is in the way.")
        shutil.rmtree(path, ignore_errors=True)
        Path(path).unlink(missing_ok=True)
        files = list(itertools.islice(folder.iterdir(), 2))
        is_file = len(files) == 1 and files[0].is_file() and Path(path).suffix.lower() == files[0].suffix.lower() != ""
        Path(path).symlink_to(files[0] if is_file else folder)

    def _put_back(self, source: Path) -> list[str]:
        """With the files' times too, as scripts often take the newest file for their latest checkpoint."""
        resumed, places, outdated = self._launch.resumed, self._places, []
        stamps, links, working, code, aside, folders = (
            resumed.details.get(key, {}) for key in ("files", "links", "working", "code", "aside", "folders")
        )
        mine = {name: each for each, (node, name) in self._variants.items() if node == self._launch.node}
        for sha256, name in {file.sha256: name for name, file in resumed.files.items()}.items():
            (source / name).replace(self._copies / sha256)
        for name in (each for each in resumed.files if not (each in links or each in aside or each in self._variants)):
            path, stored = places.path(name, working), mine.get(name, name)
            if (name in working and code.get(name) != self._code_version(path)) or not self._make_way(path):
                outdated.append(places.shown(path))
                continue
            shutil.copyfile(self._copies / resumed.files[stored].sha256, path)
            modified, executable = stamps.get(stored, (time.time_ns(), False))
            Path(path).chmod(0o755 if executable else 0o644)
            os.utime(path, ns=(modified, modified))
            self._restored[name] = Stamp.of(os.lstat(path))
            self.whole.files[path] = Copy(self._restored[name], resumed.files[stored])
        self.whole.empty_folders = {path for name in folders if self._make_folder(path := places.path(name, working))}
        for name, target in links.items():
            path = places.path(name, working)
            real = places.path(os.path.normpath(Path(name).parent / target), working)
            if (name not in working or code.get(name) == self._code_version(path)) and self._make_way(path):
                Path(path).symlink_to(os.path.relpath(real, Path(path).parent))
                self.whole.links[path] = real
        time.sleep(CLOCK_TICK_NS / 1e9)
        return outdated

    def _code_version(self, path: str) -> str | None:
        """The hash of the file that the job's code has there, or of the zip or the registered dataset that it is in."""
        code = self._launch.datasets.get("code")
        if not (code and self._scanner.code.get(path)):
            return None
        (first, *others), name = code.files, self._places.in_working(path) or ""
        cached = code.files.get(first if not others and first.lower().endswith(".zip") else name)
        if not cached:
            return None
        return cached.name if re.fullmatch("[0-9a-f]{64}", cached.name) else code.cache.name[:64]

    def _make_folder(self, path: str) -> bool:
        """Never through a link, which a package's build may have left in order to have us write elsewhere."""
        if path not in self._made and os.path.realpath(path) == path:
            with suppress(FileExistsError, NotADirectoryError):
                Path(path).mkdir(parents=True, exist_ok=True)
                self._made.add(path)
        return path in self._made

    def _make_way(self, path: str) -> bool:
        if self._make_folder(path.rpartition("/")[0]):
            with suppress(IsADirectoryError):
                Path(path).unlink(missing_ok=True)
                return True
        return False

    def copy(self, scan: Scan, paths: Iterable[str] | None = None) -> Moment:
        """Of the scan's files, or only of `paths`. Only those that have changed are read."""
        newest = max((stamp.changed for stamp in scan.files.values()), default=0)
        time.sleep(min(max(newest + CLOCK_TICK_NS - time.time_ns(), 0), CLOCK_TICK_NS) / 1e9)
        mapped, state = self._scanner.mapped(), Moment({}, scan.links, empty_folders(scan))
        for path in scan.files if paths is None else paths:
            stamp, known = scan.files[path], self.whole.files.get(path)
            if known and known.stamp == stamp and not (known.is_mapped or path in mapped):
                state.files[path] = known
                continue
            with suppress(FileNotFoundError):  # it has just been removed, or swapped for a link
                state.files[path] = Copy(stamp, self._copy(path, stamp.size), path in mapped)
        return state

    def _copy(self, path: str, size: int) -> StoredFile:
        if size <= BLOCK_BYTES:
            with self._scanner.open(path) as source:
                data = source.read(size)
            file = StoredFile(size=len(data), sha256=hashlib.sha256(data).hexdigest())
            if file.sha256 not in self._copied:
                (self._copies / file.sha256).write_bytes(data)
                self._copied.add(file.sha256)
            return file
        digest, draft = hashlib.sha256(), self._copies / "draft"
        with self._scanner.open(path) as source, draft.open("wb") as target:
            while block := source.read(min(BLOCK_BYTES, size - target.tell())):  # a log may go on growing
                digest.update(block)
                target.write(block)
            file = StoredFile(size=target.tell(), sha256=digest.hexdigest())
        draft.replace(self._copies / file.sha256)
        self._copied.add(file.sha256)
        return file

    def keep(self, state: Moment) -> None:
        """Take `state` as the last whole one, and remove every other copy."""
        self.whole = state
        needed = {each.file.sha256 for kept in (state.files, state.aside) for each in kept.values()}
        needed |= {self._launch.resumed.files[name].sha256 for name in self._variants}
        for stale in self._copied - needed:
            (self._copies / stale).unlink()
        (self._copies / "draft").unlink(missing_ok=True)
        self._copied = needed

    def snapshot(self, serial: int) -> Snapshot:
        """Of the last whole state."""
        state, places = self.whole, self._places
        paths = {*state.files, *state.links, *state.links.values(), *state.empty_folders, *state.aside}
        tops = {places.name(path).partition("/")[0] for path in paths if within(path, places.output)}
        workdir, unfinished = (_free(name, tops) for name in (WORKDIR, UNFINISHED))
        names = {path: places.name(path, workdir) for path in paths}
        working = {path: relative for path in paths if (relative := places.in_working(path))}
        copies = {names[path]: copy for path, copy in state.files.items()}
        aside = {f"{unfinished}/{names[path]}": copy for path, copy in state.aside.items()}
        details = {
            "files": {name: (copy.stamp.modified, copy.stamp.executable) for name, copy in copies.items()},
            "links": {
                names[link]: os.path.relpath(f"/{names[target]}", Path("/", names[link]).parent)
                for link, target in state.links.items()
            },
            "folders": {names[path]: True for path in state.empty_folders},
            "working": {names[path]: relative for path, relative in working.items()},
            "code": {names[path]: version for path in working if (version := self._code_version(path))},
            "aside": dict.fromkeys(aside, True),
            "variants": self._variants,
        }
        untouched = {
            name for name, copy in copies.items() if (copy.stamp, copy.is_mapped) == (self._restored.get(name), False)
        }
        for link, target in state.links.items():  # in a download, a link to a file is that file
            if target in state.files:
                copies[names[link]] = state.files[target]
                untouched |= {names[link]} if names[target] in untouched else set()
        files = {name: self._launch.resumed.files[name] for name in self._variants}
        untouched |= files.keys()
        files |= {name: copy.file for name, copy in (copies | aside).items()}
        (folder := self._launch.checkpoints / f"save-{serial}").mkdir()
        for sha256 in {file.sha256 for file in files.values()}:
            os.link(f"{self._copies}/{sha256}", f"{folder}/{sha256}")
        return Snapshot(folder, files, sorted(untouched), details)


def _free(name: str, taken: set[str]) -> str:
    return _free(f"{name}+", taken) if name in taken else name
