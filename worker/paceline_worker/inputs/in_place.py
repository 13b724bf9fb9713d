"""A registered folder that this worker sees, and so does not copy."""

import itertools
import os
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote, urlsplit

from paceline.errors import ChangedObjectError
from paceline.formats.files.archives import is_junk
from paceline.formats.files.folders import read_version, target_of, walk
from paceline.formats.files.ranged import FileListing, ListedFile, as_listed, changed

PROBES = 16
MAX_MOUNTS = 1000
"""And as many hidden entries. Each takes three of the 9,000 arguments that bubblewrap allows."""
_HARMLESS = ("._", ".DS_Store", ".ipynb_checkpoints")


def folder_of(source: str | None) -> Path | None:
    parts = urlsplit(source or "")
    return Path(unquote(parts.path, errors="surrogateescape")) if parts.scheme == "file" else None


def spread(listing: FileListing, count: int) -> list[ListedFile]:
    """So many of its files at most, evenly spaced."""
    return [listing[index] for index in range(0, len(listing), -(-len(listing) // count))]


class FolderInPlace:
    def __init__(self, path: Path, listing: FileListing) -> None:
        self.path, self._listing = path, listing
        linked = (target_of(file.version) for file in listing) if b" /" in listing.lines else ()
        self._targets = {Path(each) for each in {target.rpartition("/")[0] for target in linked if target}}

    @property
    def mounts(self) -> list[Path]:
        """The folders that have its files. The path of none has a link."""
        return [self.path, *(each for each in self._targets if not each.is_relative_to(self.path))]

    def is_here(self) -> bool:
        """Whether the folder at that path is the registered one, or a copy with its times. Some files may differ."""
        is_real = all(os.path.realpath(each) == str(each) for each in self.mounts)
        return is_real and any(map(self._has, spread(self._listing, PROBES)))

    @cached_property
    def hidden(self) -> list[Path]:
        """What begins with a dot, as .git and .ssh do. It is in no dataset, and so a sandbox must cover it."""
        found: list[Path] = []
        for parent, folders, files in itertools.chain.from_iterable(map(os.walk, self.mounts)):
            names = (each for each in (*folders, *files) if each.startswith(".") and not each.startswith(_HARMLESS))
            found += [path for name in names if not (path := Path(parent, name)).is_symlink()]
            folders[:] = [each for each in folders if not each.startswith(".")]
        return found

    def suits_a_sandbox(self, home: Path) -> bool:
        has_home = any(home.resolve().is_relative_to(each) for each in self.mounts)
        return not has_home and max(len(self.mounts), len(self.hidden)) <= MAX_MOUNTS

    def _has(self, file: ListedFile) -> bool:
        try:
            read_version(f"{self.path}/{file.name}", file.version, 0, 0)
        except (OSError, ChangedObjectError):
            return False
        return True

    def check(self, advance: Callable[[int], None]) -> bool:
        """Raise DataError for a file that is not as listed. Returns whether the folder is only those, with no link."""
        unseen, is_plain = {file.name: file.version for file in self._listing}, not self._targets
        with as_listed(str(self.path)):
            for name, size, version in walk(self.path, is_junk):
                if (listed := unseen.pop(name, None)) not in (None, version):
                    raise changed(f"{self.path}/{name}", is_gone=False)
                is_plain &= bool(listed)
                advance(size if listed else 0)
        for name in unseen:
            raise changed(f"{self.path}/{name}", is_gone=True)
        return is_plain

    def paths(self) -> Iterator[tuple[str, Path]]:
        return ((file.name, Path(target_of(file.version) or f"{self.path}/{file.name}")) for file in self._listing)

    def link_into(self, folder: Path, alive: Callable[[], None]) -> None:
        """Make a tree of links that shows the listed files, and none that came later."""
        for name, path in self.paths():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(path)
            alive()
