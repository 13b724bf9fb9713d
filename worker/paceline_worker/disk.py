"""A worker's local disk: scratch space for its attempts, and a bounded cache of datasets.

Workers on one host may share both, so each folder has a lock file beside it that says it is in use.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from paceline.locks import locked


def _lock_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.lock")


def _remove_if_unused(folder: Path) -> bool:
    try:
        with locked(_lock_of(folder), wait=False):
            shutil.rmtree(folder, ignore_errors=True)
    except BlockingIOError:
        return False
    return True


def _size(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


class Disk:
    def __init__(self, home: Path, cache_bytes: int) -> None:
        self._scratch = home / "scratch"
        self._cache = home / "cache"
        self._cache_bytes = cache_bytes
        for folder in (home, self._scratch, self._cache):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    @contextmanager
    def scratch(self, name: str) -> Iterator[Path]:
        folder = self._scratch / name
        with locked(_lock_of(folder)):
            try:
                folder.mkdir(exist_ok=True)
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)
                _lock_of(folder).unlink(missing_ok=True)

    @contextmanager
    def cached(self, key: str) -> Iterator[Path]:
        """A dataset's folder in the cache, which is not evicted while it is held."""
        folder = self._cache / key
        with locked(_lock_of(folder), shared=True):
            folder.mkdir(exist_ok=True)
            _lock_of(folder).touch()
            yield folder

    def tidy(self) -> None:
        """Remove the scratch of workers that died, and the longest unused datasets that exceed the limit."""
        for lock in self._scratch.glob("*.lock"):
            if _remove_if_unused(lock.with_suffix("")):
                lock.unlink(missing_ok=True)
        folders = [path for path in self._cache.iterdir() if path.is_dir() and _lock_of(path).exists()]
        sizes = {folder: _size(folder) for folder in folders}
        excess = sum(sizes.values()) - self._cache_bytes
        for folder in sorted(folders, key=lambda folder: _lock_of(folder).stat().st_mtime):
            if excess > 0 and _remove_if_unused(folder):
                excess -= sizes[folder]
