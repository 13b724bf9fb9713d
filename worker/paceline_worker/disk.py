"""A worker's local disk: scratch space for its attempts, and a bounded cache of datasets.

Workers on one host may share both, so each folder has a lock file beside it that says it is in use.
"""

import hashlib
import itertools
import os
import secrets
import shutil
import stat
import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from paceline.locks import locked
from paceline.machine import free_disk, reserved_disk

WAITING = "waiting"
"""A file in the scratch folder of an attempt that waits for room. Two such must not wait for each other."""


def open_within(folder: Path, name: str) -> IO[bytes]:
    """Open a plain file in a folder that a job can write to, and so could swap for a link at any moment."""
    descriptor = os.open(folder / name, os.O_PATH)  # which opens no device and waits for no pipe
    try:
        opened = Path(f"/proc/self/fd/{descriptor}")
        if not (opened.readlink().is_relative_to(folder) and stat.S_ISREG(os.fstat(descriptor).st_mode)):
            raise FileNotFoundError(f"{name} is not a file within {folder}")
        return opened.open("rb")
    finally:
        os.close(descriptor)


def entries(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    """Those that can be read. No link is followed."""
    with suppress(OSError), os.scandir(folder) as found:
        for entry in found:
            with suppress(OSError):
                yield entry.path, entry.stat(follow_symlinks=False)


def walk(folders: Iterable[Path], skipped: Iterable[Path] = ()) -> Iterator[os.stat_result]:
    """All that lies below folders that a job may be changing. Python's own walks recurse, and fail on a deep tree."""
    pending, left_out = list(map(str, folders)), set(map(str, skipped))
    while pending:
        for path, status in entries(pending.pop()):
            if stat.S_ISDIR(status.st_mode) and path not in left_out:
                pending.append(path)
            yield status


def remove_tree(folder: Path) -> None:
    """Also one that a job has made read-only, or too deep for Python."""
    with suppress(RecursionError):
        shutil.rmtree(folder, ignore_errors=True)
    if folder.is_dir() and not folder.is_symlink():
        # Only folders: a file may be a hard link to an input.
        opening = ["find", folder, "-type", "d", "!", "-perm", "-u=rwx", "-exec", "chmod", "u+rwx", "{}", ";"]
        for command in (opening, ["rm", "-rf", "--one-file-system", folder]):
            subprocess.run(list(map(str, command)), stderr=subprocess.DEVNULL)


def _lock_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.lock")


def _remove_if_unused(folder: Path) -> bool:
    try:
        with locked(_lock_of(folder), wait=False):
            remove_tree(folder)
    except BlockingIOError:
        return False
    return True


def _size(folder: Path) -> int:
    return sum(status.st_size for status in walk([folder]))


def _fingerprint(folder: Path) -> str:
    """It changes when any file below the folder is written, added or removed."""
    digest = hashlib.sha256()
    for parent, folders, names in os.walk(folder):
        folders.sort()
        for name in sorted(names):
            with suppress(FileNotFoundError):
                status = os.lstat(f"{parent}/{name}")
                digest.update(os.fsencode(f"{parent}/{name} {status.st_size} {status.st_ctime_ns}"))
    return digest.hexdigest()


class Disk:
    def __init__(self, home: Path, cache_bytes: int) -> None:
        self.home = home = home.resolve()
        self._scratch = home / "scratch"
        self._cache = home / "cache"
        self._cache_bytes = cache_bytes
        self._sizes: dict[tuple[Path, int], int] = {}
        """By each folder and the time of its last use. An environment of packages has too many files to count often."""
        for folder in (home, self._scratch, self._cache):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.room = 0
        """What one job could have, if it were alone and the cache were emptied for it. `tidy` keeps it up to date."""
        self.writers: dict[Path, int] = {}
        """What each watched attempt has written, by its scratch folder. On a full disk, the largest must go."""

    @contextmanager
    def scratch(self, name: str | None = None) -> Iterator[Path]:
        """An empty folder. It has this name if that is free, as scripts keep their paths in their checkpoints."""
        with ExitStack() as stack:
            try:
                folder = self._scratch / (name or secrets.token_hex(8))
                stack.enter_context(locked(_lock_of(folder), wait=False))
            except BlockingIOError:
                folder = self._scratch / f"{name}-{secrets.token_hex(4)}"
                stack.enter_context(locked(_lock_of(folder)))
            try:
                remove_tree(folder)
                folder.mkdir(exist_ok=True)
                yield folder
            finally:
                remove_tree(folder)
                _lock_of(folder).unlink(missing_ok=True)

    @contextmanager
    def cached(self, key: str) -> Iterator[Path]:
        """A dataset's folder in the cache, which is not evicted while it is held."""
        folder = self._cache / key
        with locked(_lock_of(folder), shared=True):
            folder.mkdir(exist_ok=True)
            _lock_of(folder).touch()
            try:
                yield folder
            finally:
                _lock_of(folder).touch()

    @contextmanager
    def unaltered(self, key: str, fill: Callable[[Path], None]) -> Iterator[Path]:
        """A cached folder as `fill` makes it. If a job has written to it since, it is made anew."""
        for generation in itertools.count():
            with self.cached(f"{key}-{generation}") as folder:
                files, seal = folder / "files", folder / "seal"
                with locked(folder / "filling.lock"):
                    if not seal.exists():
                        remove_tree(files)
                        files.mkdir()
                        fill(files)
                        seal.write_text(_fingerprint(files))
                if seal.read_text() == _fingerprint(files):
                    yield files
                    return
            _remove_if_unused(folder)

    def keys(self) -> list[str]:
        return [path.name for path in self._cache.iterdir() if path.is_dir()]

    def files(self, key: str) -> list[Path]:
        return list((self._cache / key).glob("*"))

    def evict(self, key: str) -> bool:
        """Remove a cached folder, unless it is held."""
        return _remove_if_unused(self._cache / key)

    def tidy(self) -> None:
        """Remove the scratch of workers that died, and the longest unused datasets that exceed the limit."""
        for lock in self._scratch.glob("*.lock"):
            if _remove_if_unused(lock.with_suffix("")):
                lock.unlink(missing_ok=True)
        sizes = self._oldest_first()
        excess = sum(sizes.values()) - self._cache_bytes
        for folder in list(sizes):
            if excess > 0 and _remove_if_unused(folder):
                excess -= sizes.pop(folder)
        found = max(0, free_disk(self._cache) + sum(sizes.values()))
        self.room = max(found, self.room) if self.is_shared() else found  # what attempts hold is not counted
        self.clear_reserve()

    def clear_reserve(self) -> bool:
        """On a full disk, evict until there is room again. Returns whether there is."""
        for folder in self._oldest_first() if free_disk(self._cache) < 0 else ():
            if free_disk(self._cache) < reserved_disk(self._cache):
                _remove_if_unused(folder)
        return free_disk(self._cache) >= 0

    @property
    def has_grown(self) -> bool:
        """Whether something else has freed space since `room` was measured."""
        return free_disk(self._cache) > 1.1 * self.room

    def make_room(self, size: int, own: tuple[str, ...], spare: int = 0) -> int:
        """Evict until so many bytes are free, or in the folders whose keys begin as `own`. Returns how many are.

        Unless `size` is out of reach, it goes on for up to `spare` more.
        """
        if (free := free_disk(self._cache)) >= size + spare:
            return free
        sizes = self._oldest_first()
        held = sum(_size(folder) for folder in sizes if folder.name.startswith(own))
        others = {folder: each for folder, each in sizes.items() if not folder.name.startswith(own)}
        if (most := free + held + sum(others.values())) < size:
            return max(0, most)
        for folder in others:
            if free_disk(self._cache) + held < size + spare:
                _remove_if_unused(folder)
        return max(0, free_disk(self._cache) + held)

    def is_shared(self, own: Path | None = None) -> bool:
        """Whether an attempt holds space that will come free, other than that with the scratch folder `own`."""
        folders = (lock.with_suffix("") for lock in self._scratch.glob("*.lock"))
        return any(folder != own and not (folder / WAITING).exists() for folder in folders)

    def _oldest_first(self) -> dict[Path, int]:
        """The cached folders, with their sizes."""
        folders = [path for path in self._cache.iterdir() if path.is_dir() and _lock_of(path).exists()]
        uses = sorted(((folder, _lock_of(folder).stat().st_mtime_ns) for folder in folders), key=lambda use: use[1])
        self._sizes = sizes = {use: self._sizes.get(use) or _size(use[0]) for use in uses}
        return {folder: size for (folder, _), size in sizes.items()}
