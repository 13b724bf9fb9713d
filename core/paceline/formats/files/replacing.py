"""Keeps results from replacing a user's own files. A file may be replaced if Paceline wrote it, and it is unchanged."""

import os
import sqlite3
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path

from paceline.errors import ConflictError, first_few, printable
from paceline.formats.checkpoint import MANIFEST, CheckpointError, read_manifest
from paceline.formats.files.digests import file_sha256
from paceline.home import WRITTEN, Home

_MOST_NAMED = 5


class WouldReplaceError(ConflictError):
    """A result would replace files that Paceline did not write, or that were changed since. Nothing was written."""

    def __init__(self, paths: list[Path]) -> None:
        listed = printable(first_few(list(map(str, paths)), _MOST_NAMED))
        super().__init__(
            f"this would replace {listed}, which Paceline did not "
            "write or which changed since. Choose another place, or give --force (in Python, force=True)."
        )


def check_replaceable(targets: Mapping[Path, str | None]) -> None:
    """Each target comes with the SHA-256 that it is to have, if that is known."""
    held = {path: found for path, coming in targets.items() if (found := _contents(path)) not in (None, coming)}
    if not held:
        return
    written: dict[Path, tuple[str] | None] = {}
    with _record() as record:
        query = "SELECT contents FROM written WHERE path = ?"
        written = {path: record.execute(query, [key]).fetchone() for path, key in _keys(held).items()}
    listed = cache(_listed_by_manifest)
    foreign = [
        path
        for path, found in held.items()
        if written.get(path) != (found,) and all(listed(folder).get(path) != found for folder in path.parents[:2])
    ]
    if foreign:
        raise WouldReplaceError(sorted(foreign))


def remember(written: Mapping[Path, str | None], downloads: Collection[Path] = ()) -> None:
    """Each path comes with its SHA-256, if that is known. `downloads` are those that a download has created."""
    rows = [(key, found) for path, key in _keys(written).items() if (found := written[path] or _contents(path))]
    with _record() as record, record:
        record.executemany("REPLACE INTO written VALUES (?, ?)", rows)
        record.executemany("REPLACE INTO downloaded VALUES (?)", [[key] for key in _keys(downloads).values()])


def downloads_in(folder: Path) -> dict[Path, str]:
    """The real paths below a real folder to which checkpoints were downloaded, with the SHA-256 that each had."""
    start, found = os.fsencode(folder).rstrip(b"/"), {}
    if (Home.of_client().path / WRITTEN).exists():
        with _record() as record:
            query = "SELECT path, contents FROM written JOIN downloaded USING (path) WHERE path > ? AND path < ?"
            rows = record.execute(query, [start + b"/", start + b"0"])
            found = {Path(os.fsdecode(path)): contents for path, contents in rows}
    return found


@contextmanager
def writing(path: Path, force: bool) -> Iterator[None]:
    """Guard one file, which the block writes."""
    real = path.resolve() if path.is_symlink() else path
    if not force:
        check_replaceable({real: None})
    before = _stamp(real)
    try:
        yield
    finally:
        if _stamp(real) != before:
            remember({real: None})


@contextmanager
def staged(folder: Path, force: bool, outdated: Collection[Path] = ()) -> Iterator[Path]:
    """A place to write to. Its files then move into `folder` and `outdated` are deleted, all of them or none."""
    existing = next(each for each in (folder, *folder.parents) if each.is_dir())
    with tempfile.TemporaryDirectory(dir=existing, prefix=".paceline-") as scratch:
        yield Path(scratch)
        drafts = {folder / each.relative_to(scratch): each for each in Path(scratch).rglob("*") if each.is_file()}
        hashes = {target: file_sha256(draft) for target, draft in drafts.items()}
        if not force:
            check_replaceable(dict.fromkeys(outdated) | hashes)
        put(drafts, hashes)
    for path in set(outdated) - drafts.keys():
        path.unlink()


def put(drafts: Mapping[Path, Path], hashes: Mapping[Path, str], is_download: bool = False) -> None:
    """Move each draft, which may be a link, to its target."""
    moved, new = [], {target for target in drafts if is_download and not os.path.lexists(target)}
    try:
        for target, draft in drafts.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(target)
            moved.append(target)
    finally:
        remember({target: hashes.get(target) for target in moved}, new.intersection(moved))


def _contents(path: Path) -> str | None:
    """None if there is nothing to lose, as with an empty file or /dev/stdout."""
    if path.is_symlink():
        return f"link to {printable(str(path.readlink()))}"
    return file_sha256(path) if path.is_file() and path.stat().st_size else None


def _stamp(path: Path) -> Iterable[int]:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else ()


def _keys(paths: Iterable[Path]) -> dict[Path, bytes]:
    real = cache(Path.resolve)
    return {path: os.fsencode(real(path.parent) / path.name) for path in paths}


def _listed_by_manifest(folder: Path) -> dict[Path, str]:
    """A trainer's checkpoint vouches for its own files, wherever it was downloaded."""
    try:
        files = read_manifest(folder, needed=()).files
    except CheckpointError:
        return {}
    listed = {folder / name: file.sha256 for name, file in files.items()}
    return listed | {folder / MANIFEST: file_sha256(folder / MANIFEST)}


@contextmanager
def _record() -> Iterator[sqlite3.Connection]:
    """It lies in the home, so that a folder holds only the result. A machine with no home to write to keeps none."""
    home = Home.of_client()
    with suppress(OSError):
        home.create()
        (home.path / WRITTEN).touch(mode=0o600, exist_ok=False)
    try:
        connection = sqlite3.connect(home.path / WRITTEN, timeout=60)
    except sqlite3.OperationalError:
        connection = sqlite3.connect(":memory:")
    with closing(connection), suppress(sqlite3.OperationalError):
        connection.execute("CREATE TABLE IF NOT EXISTS written (path BLOB PRIMARY KEY, contents TEXT) WITHOUT ROWID")
        connection.execute("CREATE TABLE IF NOT EXISTS downloaded (path BLOB PRIMARY KEY) WITHOUT ROWID")
        yield connection
