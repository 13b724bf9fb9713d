"""Which files a user means by some paths."""

import glob
from collections.abc import Iterable
from pathlib import Path

from paceline.errors import NotFoundError, PacelineError


def matches(path: Path) -> list[Path]:
    """The file at `path`, the visible files of that folder, or the files that match that pattern."""
    path = path.expanduser()
    if path.is_file():
        return [path]
    pattern = f"{glob.escape(str(path))}/*" if path.is_dir() else str(path)
    return sorted(filter(Path.is_file, map(Path, glob.glob(pattern))))  # noqa: PTH207 - the pattern may be absolute


def local_files(paths: Iterable[Path]) -> dict[str, Path]:
    """One dataset's files, by name."""
    files: dict[str, Path] = {}
    for path in paths:
        if not (found := matches(path)):
            raise NotFoundError(f"no file at {path}")
        for file in found:
            if files.setdefault(file.name, file) != file:
                raise PacelineError(f"{files[file.name]} and {file} have the same name")
    return files
