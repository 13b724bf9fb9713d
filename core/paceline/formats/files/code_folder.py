"""A script's code folder: which of its files go with the job, and the listing by which they are stored."""

import hashlib
import os
import subprocess
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ByteSize, Field, TypeAdapter, ValidationError

from paceline.errors import PacelineError, first_few, printable
from paceline.formats.checkpoint import FileName
from paceline.formats.files.archives import is_junk
from paceline.formats.files.credentials import is_credential
from paceline.formats.files.digests import file_sha256
from paceline.formats.files.ignoring import IGNORE_FILE, IgnoreRules, is_environment
from paceline.formats.files.local import local_files
from paceline.formats.files.replacing import downloads_in

MAX_FILES = 10_000
MAX_BYTES = 500 << 20
EMPTY_MARK = ".paceline-empty"
"""A listing has only files. This one stands for its folder, and the worker removes it."""
_DOWNLOADS = ("/checkpoints/job-*/", "/artifacts/job-*/")
_MOST_NAMED = 20

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class LeftBehindWarning(UserWarning):
    """Files of a code folder were not sent, as they look like credentials, lie outside it, or are downloads."""


class CodeEntry(BaseModel):
    name: FileName
    size: int = Field(ge=0)
    sha256: Sha256
    executable: bool = False


LISTING = TypeAdapter(list[CodeEntry])


def listing_sha256(listing: list[CodeEntry]) -> str:
    return hashlib.sha256(LISTING.dump_json(sorted(listing, key=lambda entry: entry.name))).hexdigest()


def list_code(folder: Path, left_out: Collection[Path] = ()) -> list[CodeEntry]:
    """The files that go with a script, or an error if they are too many or too large."""
    folder, sizes = folder.resolve(), {}
    walk = _Walk(folder, left_out, with_git=True)
    for path in walk.files():
        sizes[path.relative_to(folder).as_posix()] = 0 if path.name == EMPTY_MARK else path.stat().st_size
        if len(sizes) > 5 * MAX_FILES:  # enough to say where they are
            break
    check_size(sizes)
    walk.warn()
    return [_entry(folder, name, size) for name, size in sorted(sizes.items())]


def loose_code(paths: list[Path]) -> dict[str, Path]:
    """The files of a trainer's `code`, or of a list of paths, by name. A file that is named by itself always goes."""
    files, kept = local_files(paths), set(paths)
    for path in (each for each in paths if not each.is_file()):
        if path.is_dir():
            walk = _Walk(path.resolve(), (), with_git=False)
            kept |= {path / each.relative_to(walk.root) for each in walk.files()}
        else:
            walk = _Walk(path.parent.resolve(), (), with_git=False)
            kept |= {each for each in local_files([path]).values() if walk.lets_through(each)}
        walk.warn()
    if not (files := {name: path for name, path in files.items() if path in kept}):
        raise PacelineError(f"code: {paths[0]} has no file that may be sent")
    return files


def check_size(sizes: dict[str, int]) -> None:
    advice = "List them in .pacelineignore, and give data as `inputs`."
    if len(sizes) > MAX_FILES:
        counts = Counter(name.partition("/")[0] for name in sizes)
        most = ", ".join(f"{printable(name)} ({count:,})" for name, count in counts.most_common(3))
        raise PacelineError(f"the code folder has more than {MAX_FILES:,} files; most are in {most}. {advice}")
    if (total := sum(sizes.values())) > MAX_BYTES:
        limit = f"holds {_bytes(total)}, and may hold {_bytes(MAX_BYTES)}"
        raise PacelineError(f"the code folder {limit}; the largest files are {largest(sizes)}. {advice}")


def largest(sizes: dict[str, int]) -> str:
    return ", ".join(f"{printable(name)} ({_bytes(size)})" for name, size in Counter(sizes).most_common(3))


def _bytes(count: int) -> str:
    return ByteSize(count).human_readable(separator=" ")


def _entry(folder: Path, name: str, size: int) -> CodeEntry:
    path = folder / name
    try:
        if path.name == EMPTY_MARK:
            return CodeEntry(name=name, size=0, sha256=hashlib.sha256().hexdigest())
        return CodeEntry(name=name, size=size, sha256=file_sha256(path), executable=bool(path.stat().st_mode & 0o100))
    except ValidationError:
        fault = "is not UTF-8, or has a backslash or a control character"
        raise PacelineError(f"the name {name!a} in the code folder {fault}; rename or ignore it") from None


class _Place(NamedTuple):
    """What holds within one folder."""

    own: IgnoreRules
    git: IgnoreRules
    above: frozenset[Path]
    """The real folders that lead here, so that a link to one of them is no endless way."""
    ignored: bool = False
    """It is entered only for what git tracks in it, or what a line with `!` names."""


class _Walk:
    """Links are followed, as the worker could not follow them."""

    def __init__(self, root: Path, left_out: Collection[Path], with_git: bool) -> None:
        self.root, self._with_git = root, with_git
        self._left_out = {each.resolve() for each in left_out}
        self._caches = IgnoreRules.of_caches(root, *_DOWNLOADS)
        self._tracked: set[Path] = set()
        self._leading_to_wanted: set[Path] = set()
        self._credentials: list[str] = []
        self._links: list[str] = []
        self._downloads: list[str] = []
        self._downloaded = downloads_in(root)

    def files(self) -> Iterator[Path]:
        own, git = _rules_above(self.root)
        return self._below(self.root, _Place(own, git if self._with_git else IgnoreRules(), frozenset({self.root})))

    def lets_through(self, file: Path) -> bool:
        """For a file that a pattern has matched."""
        folder = file.parent.resolve()
        place = _Place(IgnoreRules().reading(folder), IgnoreRules(), frozenset({folder}))
        return not self._holds_back(folder / file.name, False, place)

    def warn(self) -> None:
        for names, what in (
            (self._credentials, "look like credentials"),
            (self._links, "are links that lead out"),
            (self._downloads, "are downloads of earlier jobs"),
        ):
            if names:
                listed = printable(first_few(names, _MOST_NAMED))
                advice = f"To send one, write ! and its name in {IGNORE_FILE}. To hear no more of it, write its name."
                message = f"These files of the code folder stay behind, as they {what}: {listed}. {advice}"
                warnings.warn(message, LeftBehindWarning, stacklevel=2)

    def _below(self, folder: Path, place: _Place) -> Iterator[Path]:
        place = self._enter(folder, place)
        for path in sorted(folder.iterdir()):
            is_folder = os.path.isdir(path)  # noqa: PTH112 - Path's raises for a link that leads to itself
            if not (is_folder or os.path.isfile(path)):  # noqa: PTH113
                continue
            if (ignored := self._is_ignored(path, is_folder, place)) and path not in self._leading_to_wanted:
                continue
            if (real := path.resolve()) in self._left_out or real in place.above:
                continue
            if (is_folder and is_environment(path)) or self._holds_back(path, is_folder, place):
                continue
            if not is_folder:
                yield from [] if ignored else [path]
                continue
            inside = self._below(path, place._replace(above=place.above | {real}, ignored=ignored))
            credentials, downloads = len(self._credentials), len(self._downloads)
            if first := next(inside, None):
                yield first
                yield from inside
            elif self._downloads[downloads:]:
                self._downloads[downloads:] = [self._name(path)]
            elif not ignored and credentials == len(self._credentials):
                yield path / EMPTY_MARK

    def _enter(self, folder: Path, place: _Place) -> _Place:
        own = place.own.reading(folder)
        wanted = list(own.asked_for()) if own is not place.own or folder == self.root else []
        if self._with_git and (folder == self.root or (folder / ".git").exists()):
            self._tracked.update(tracked := _tracked_files(folder))
            wanted += tracked
        for parent in {path.parent for path in wanted}:
            self._leading_to_wanted.update([parent, *parent.parents])
        return place._replace(own=own, git=place.git.reading(folder, ".gitignore") if self._with_git else place.git)

    def _is_ignored(self, path: Path, is_folder: bool, place: _Place) -> bool:
        if not self._with_git and is_junk(path.name):
            return True
        if place.own.asks_for(path, is_folder):
            return False
        if (own := place.own.ignores(path, is_folder)) or path.name == ".git":  # its settings may hold a token
            return True
        if own is False:
            return place.ignored and path not in self._tracked
        if self._caches.ignores(path, is_folder):
            return True
        return path not in self._tracked and (place.ignored or bool(place.git.ignores(path, is_folder)))

    def _holds_back(self, path: Path, is_folder: bool, place: _Place) -> bool:
        if place.own.asks_for(path, is_folder):
            return False
        name, real = self._name(path), path.resolve()
        if place.above.isdisjoint(real.parents):
            self._links.append(name)
            return True
        if not is_folder and any(is_credential(path, each) for each in {name, self._name(real)}):
            self._credentials.append(name)
            return True
        # A download may be large, may hold a secret, and may be taken by the script for its own checkpoint.
        may_be_download = not is_folder and real in self._downloaded and path not in self._tracked
        if may_be_download and place.own.ignores(path, False) is None and file_sha256(real) == self._downloaded[real]:
            self._downloads.append(name)
            return True
        return False

    def _name(self, path: Path) -> str:
        return (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()


def _rules_above(folder: Path) -> tuple[IgnoreRules, IgnoreRules]:
    """Paceline's and git's, of the repository that the folder lies in, unless they exclude the folder itself."""
    own = git = IgnoreRules()
    if root := next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None):
        git = git.reading(root, ".git/info/exclude")
        for above in (each for each in reversed(folder.parents) if each.is_relative_to(root)):
            own, git = own.reading(above), git.reading(above, ".gitignore")
    own, git = (IgnoreRules() if folder != root and each.ignores(folder, True) else each for each in (own, git))
    return own, git


def _tracked_files(folder: Path) -> list[Path]:
    with suppress(OSError, subprocess.CalledProcessError):
        listed = subprocess.run(["git", "ls-files", "-z"], cwd=folder, capture_output=True, check=True).stdout
        return [folder / os.fsdecode(name) for name in listed.split(b"\0") if name]
    return []


def git_state(folder: Path) -> dict[str, Any] | None:
    """The commit that the folder was checked out from, if it is in a repository that has one."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--", "."]
    with suppress(OSError, subprocess.CalledProcessError):
        lines = subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout.splitlines()
        heads = dict(line.decode(errors="replace").split(" ", 2)[1:] for line in lines if line.startswith(b"# "))
        if heads["branch.oid"] != "(initial)":
            branch = None if heads["branch.head"] == "(detached)" else heads["branch.head"][:200]
            return {"commit": heads["branch.oid"], "branch": branch, "dirty": len(lines) > len(heads)}
    return None
