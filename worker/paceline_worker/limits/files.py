"""Finds the files that a job holds: those in its folders, those that it has open, and its own RAM disks."""

import os
import re
import stat
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from paceline_worker.disk import entries, walk

FileId = tuple[int, int]
"""A device and an inode."""
BLOCK = 512
LEAST_BYTES = 4096
"""What an empty file counts for, as a disk can also run out of inodes."""
MAX_REMEMBERED = 100_000


def written(folders: Iterable[Path], since_ns: int, skipped: Collection[Path] = ()) -> int:
    """The bytes of what was made or changed below these folders. Holes do not count, and a hard link counts once."""
    total, links = 0, Counter[FileId]()
    for status in walk(folders, skipped):
        if status.st_ctime_ns < since_ns:
            continue
        if status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode):
            links[key := (status.st_dev, status.st_ino)] += 1
            # To link to an input changes its ctime, and takes no room.
            if links[key] != (1 if status.st_mtime_ns >= since_ns else status.st_nlink):
                continue
        total += max(status.st_blocks * BLOCK, LEAST_BYTES)
    return total


def _ram_mounts(process: object) -> dict[int, str]:
    """Where a process sees each RAM disk, by its device."""
    found = {}
    for line in Path(f"/proc/{process}/mountinfo").read_bytes().splitlines():
        if b" - tmpfs " in line:
            _, _, device, _, place, *_ = line.split()
            place = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), place)
            found[os.makedev(*map(int, device.split(b":")))] = os.fsdecode(place)
    return found


@cache
def _unnamed_memory() -> int:
    """The device of memfd, System V's segments and anonymous shared mappings."""
    with os.fdopen(os.memfd_create("probe"), "rb") as file:
        return os.fstat(file.fileno()).st_dev


class LooseFiles:
    """What no walk of a job's folders finds: deleted files, and those in the machine's own /tmp and /dev/shm."""

    def __init__(self, home: Path, since_ns: int) -> None:
        """`home` has the job's folders. Its files count as disk, even if it is a RAM disk."""
        self.on_disk = 0
        self.in_memory: dict[FileId, int] = {}
        self.ram_devices = {_unnamed_memory()}
        """Those that the job shares with the machine."""
        self._home, self._home_device, self._since_ns = f"{home}/", home.stat().st_dev, since_ns
        self._temporary = ("/tmp/", "/var/tmp/", "/dev/shm/", f"{os.path.realpath(tempfile.gettempdir())}/")
        self._remembered: dict[FileId, str] = {}
        self._ram_disks: dict[int, int] = {}
        """A descriptor of each that is the job's own, so that it can still be measured when the job has died of it."""

    def in_ram_disks(self) -> int:
        usages = map(os.statvfs, list(self._ram_disks.values()))
        return sum((each.f_blocks - each.f_bfree) * each.f_frsize for each in usages)

    def in_ram(self) -> int:
        return self.in_ram_disks() + sum(self.in_memory.values())

    def survey(self, pids: Sequence[int]) -> None:
        self.find_ram_disks(pids)
        found = {(each.st_dev, each.st_ino): each for pid in pids for each in self._open_in(pid)}
        for key, path in list(self._remembered.items()):
            with suppress(OSError):
                if ((status := os.lstat(path)).st_dev, status.st_ino) == key:
                    found[key] = status
                    continue
            del self._remembered[key]
        sizes = {key: each.st_blocks * BLOCK for key, each in found.items() if key[0] not in self._ram_disks}
        self.in_memory = {key: size for key, size in sizes.items() if key[0] in self.ram_devices - {self._home_device}}
        self.on_disk = sum(sizes.values()) - sum(self.in_memory.values())

    def _open_in(self, pid: int) -> Iterator[os.stat_result]:
        for link, mode in entries(f"/proc/{pid}/fd"):
            with suppress(OSError):
                if not (path := os.readlink(link)).startswith("/"):  # noqa: PTH115 - a pipe or a socket
                    continue
                is_deleted, is_written = path.endswith(" (deleted)"), mode.st_mode & stat.S_IWUSR
                is_temporary = path.startswith(self._temporary) and not path.startswith(self._home)
                if not (is_deleted or (is_written and is_temporary)):
                    continue
                status = os.stat(link)  # noqa: PTH116
                is_its_own = is_written or status.st_mtime_ns >= self._since_ns
                if stat.S_ISREG(status.st_mode) and not status.st_nlink and is_its_own:
                    yield status
                elif stat.S_ISREG(status.st_mode) and not is_deleted and len(self._remembered) < MAX_REMEMBERED:
                    self._remembered[status.st_dev, status.st_ino] = path

    def find_ram_disks(self, pids: Sequence[int]) -> None:
        spaces = {}
        for pid in pids:
            with suppress(OSError):
                spaces[os.readlink(f"/proc/{pid}/ns/mnt")] = pid  # noqa: PTH115
        spaces.pop(os.readlink("/proc/self/ns/mnt"), None)  # noqa: PTH115
        if spaces or len(self.ram_devices) == 1:
            self.ram_devices = {_unnamed_memory(), *_ram_mounts("self")}
        for pid in spaces.values():
            with suppress(OSError):
                for device, place in _ram_mounts(pid).items():
                    if device not in self.ram_devices and device not in self._ram_disks:
                        self._open_ram_disk(device, f"/proc/{pid}/root{place}")

    def _open_ram_disk(self, device: int, path: str) -> None:
        with suppress(OSError):
            if os.fstat(descriptor := os.open(path, os.O_PATH | os.O_NOFOLLOW)).st_dev == device:
                self._ram_disks[device] = descriptor
            else:  # another mount covers it
                os.close(descriptor)

    def close(self) -> None:
        while self._ram_disks:
            os.close(self._ram_disks.popitem()[1])
