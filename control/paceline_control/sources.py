"""Data where it lies: in a folder or under an s3:// prefix that the operator has allowed."""

import itertools
import os
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import unquote, urlsplit

from paceline.errors import MissingObjectError
from paceline.formats.files.archives import check_name, is_junk
from paceline.formats.files.folders import target_of
from paceline.formats.files.ranged import FileListing
from paceline.settings import Settings
from paceline.spec import SpecError
from paceline_control.storage import Storage


def split_pattern(location: str) -> tuple[str, str | None]:
    """The folder or the prefix, and the pattern with which the location ends, if its last step has a `*`."""
    parent, _, last = location.rpartition("/")
    return (parent, last) if "*" in last else (location, None)


def open_source(location: str, pattern: str | None, settings: Settings) -> tuple[str, Storage, FileListing]:
    """The location's URL, its store, and its files, none of which is read. It is not looked at unless it is allowed."""
    roots = [root for root in map(_parts, settings.data_roots) if root]
    if not (parts := _parts(location)) or not _within(parts, roots):
        allowed = ", ".join(settings.data_roots) or "nothing"
        raise SpecError({"source": f"is not within PACELINE_DATA_ROOTS, which allows {allowed}"})
    private = _private(settings)
    if any(_within(parts, [place]) or _within(place, [parts]) for place in private):
        raise SpecError({"source": "holds the service's own files; name a folder or a prefix beside them"})
    url = Path(*parts).as_uri() if parts[0] == "/" else f"s3://{'/'.join(parts[1:])}"
    try:
        source = Storage(url, create=False)
        found = source.files(skip=is_junk)
        wanted = (file for file in found if fnmatchcase(file.name.partition("/")[0], pattern)) if pattern else found
        files = list(itertools.islice(wanted, settings.max_files + 1))
    except MissingObjectError:
        files = []
    if not 1 <= len(files) <= settings.max_files:
        matching = f' that match "{pattern}"' if pattern else ""
        raise SpecError({"source": f"must be a folder or a prefix with 1 to {settings.max_files:,} files{matching}"})
    for name, _, version in files if parts[0] == "/" else []:
        check_name(name)
        if not (target := target_of(version)):
            continue
        if not _within(steps := Path(target).parts, roots):
            raise SpecError({"source": f"{name} is a link that leads out of PACELINE_DATA_ROOTS"})
        # A job that reads the file where it lies sees the folder that it is in.
        if _within(steps, private) or any(_within(place, [steps[:-1]]) for place in private):
            raise SpecError({"source": f"{name} is a link to the service's own files, or to a folder that has them"})
    return url, source, FileListing.of(files)


def _private(settings: Settings) -> list[tuple[str, ...]]:
    """Where every user's work is kept. An operator's root may well hold these: a whole bucket, or a whole disk."""
    objects = [f"{settings.storage.rstrip('/')}/{name}" for name in ("datasets", "jobs")]
    local = [str(settings.home / name) for name in ("cache", "scratch", "token", "secret.key", "paceline.db")]
    return [parts for parts in map(_parts, objects + local) if parts]


def _parts(location: str) -> tuple[str, ...] | None:
    """A location, step by step, with its links followed; None if it is neither a folder's nor a prefix."""
    if location.startswith("s3://"):
        steps = location.removeprefix("s3://").rstrip("/").split("/")
        plain = all(step not in ("", ".", "..") and not set(step) & set("%?#@\\") for step in steps)
        return ("s3", *steps) if plain else None
    path = Path(unquote(urlsplit(location).path) if location.startswith("file:///") else location)
    return Path(os.path.realpath(path)).parts if path.is_absolute() and "\0" not in str(path) else None


def _within(parts: tuple[str, ...], roots: list[tuple[str, ...]]) -> bool:
    return any(parts[: len(root)] == root for root in roots)
