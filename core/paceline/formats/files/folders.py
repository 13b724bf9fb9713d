"""The files of a folder that is read where it lies, and their versions.

A version is the size and the time of the last change, in microseconds, as some shared disks keep no finer ones. For a
file behind a link, its real path follows: anyone can forge a time, and so a link that is redirected must count too.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from paceline.errors import ChangedObjectError
from paceline.formats.files.streams import DataError


def version_of(status: os.stat_result, target: str = "") -> str:
    version = f"{status.st_size}-{status.st_mtime_ns // 1000}"
    return f"{version} {target}" if target else version


def target_of(version: str) -> str:
    """The file's real path, if it lies behind a link."""
    return version.partition(" ")[2]


def walk(folder: Path, skip: Callable[[str], bool]) -> Iterator[tuple[str, int, str]]:
    """Each file's name, size and version, in no order. `skip` is asked of the name of each entry of each folder."""
    pending = [("", os.path.realpath(folder), {folder.stat().st_ino})]
    while pending:
        prefix, real, above = pending.pop()
        is_moved = real != str(folder / prefix)
        with os.scandir(real) as entries:
            for entry in entries:
                if skip(entry.name):
                    continue
                name, is_link = prefix + entry.name, entry.is_symlink()
                if is_link and not os.path.exists(entry):  # noqa: PTH110 - Path's raises for some broken links
                    continue
                path = os.path.realpath(entry) if is_link else entry.path
                if entry.is_file():
                    yield name, (status := entry.stat()).st_size, version_of(status, path * (is_link or is_moved))
                elif entry.is_dir():
                    if is_link and entry.stat().st_ino in above:
                        raise DataError(f"{name} is a link to a folder that it is in")
                    pending.append((f"{name}/", path, above | {entry.stat().st_ino}))


def read_version(path: str, version: str, start: int, stop: int) -> bytes:
    """A range of a file, if that still has this version once it has been read. `path` is taken to have no link."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # it may have become a pipe
    try:
        real = os.readlink(f"/proc/self/fd/{descriptor}")  # noqa: PTH115 - Path's takes longer than the read
        target, status, data = real * (real != path), os.fstat(descriptor), b""
        while version_of(status, target) == version and (left := min(stop, status.st_size) - start - len(data)) > 0:
            data += os.pread(descriptor, left, start + len(data))  # one call gives under 2 GiB
            status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    if version_of(status, target) != version:
        raise ChangedObjectError(f"{path} has changed")
    return data
