"""A script's code folder: which of its files go with the job, and the listing by which they are stored."""

import hashlib
import os
import subprocess
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pathspec import GitIgnoreSpec
from pydantic import BaseModel, ByteSize, Field, TypeAdapter, ValidationError

from paceline.errors import PacelineError, printable
from paceline.formats.checkpoint import FileName
from paceline.formats.digests import file_sha256

MAX_FILES = 10_000
MAX_BYTES = 500 << 20
_NEVER_SENT = [".git", "__pycache__/", ".ipynb_checkpoints/", ".DS_Store", "/checkpoints/job-*/", "/artifacts/job-*/"]
_NEVER_SENT += [".mypy_cache/", ".pytest_cache/", ".ruff_cache/"]
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta", "service.lock")
"""What gives away a virtual environment, a conda environment and a Paceline home, whatever they are called."""

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Rules = list[tuple[Path, GitIgnoreSpec]]
"""Each ignore file's folder and patterns. A later one overrules an earlier."""


class CodeEntry(BaseModel):
    name: FileName
    size: int = Field(ge=0)
    sha256: Sha256
    executable: bool = False


LISTING = TypeAdapter(list[CodeEntry])


def listing_sha256(listing: list[CodeEntry]) -> str:
    return hashlib.sha256(LISTING.dump_json(sorted(listing, key=lambda entry: entry.name))).hexdigest()


def list_code(folder: Path, left_out: Collection[Path] = ()) -> list[CodeEntry]:
    """The files that no ignore file excludes, or an error if they are too many or too large."""
    folder, sizes = folder.resolve(), {}
    skipped = {each.resolve() for each in left_out}
    for path in _walk(folder, _rules_above(folder), skipped, {folder}):
        sizes[path.relative_to(folder).as_posix()] = path.stat().st_size
        if len(sizes) > 5 * MAX_FILES:  # enough to say where they are
            break
    check_size(sizes)
    return [_entry(folder, name, size) for name, size in sorted(sizes.items())]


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
        return CodeEntry(name=name, size=size, sha256=file_sha256(path), executable=bool(path.stat().st_mode & 0o100))
    except ValidationError:
        fault = "is not UTF-8, or has a backslash or a control character"
        raise PacelineError(f"the name {name!a} in the code folder {fault}; rename or ignore it") from None


def _read_rules(folder: Path, names: Iterable[str] = (".gitignore", ".pacelineignore")) -> Rules:
    paths = [folder / name for name in names if (folder / name).is_file()]
    texts = [path.read_text("utf-8-sig", "surrogateescape") for path in paths]
    try:
        return [(folder, GitIgnoreSpec.from_lines(text.splitlines())) for text in texts]
    except ValueError as error:
        raise PacelineError(f"an ignore file in {folder} has a wrong line: {error}") from None


def _rules_above(folder: Path) -> Rules:
    """Those of the repository that the folder lies in, unless they exclude the folder itself."""
    rules: Rules = []
    if root := next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None):
        rules += _read_rules(root, [".git/info/exclude"])
        for above in reversed(folder.parents):
            rules += _read_rules(above) if above.is_relative_to(root) else []
        if folder != root and _is_ignored(folder, True, rules):
            rules = []
    return [(folder, GitIgnoreSpec.from_lines(_NEVER_SENT)), *rules]


def _is_ignored(path: Path, is_folder: bool, rules: Rules) -> bool:
    for base, patterns in reversed(rules):
        name = path.relative_to(base).as_posix() + ("/" if is_folder else "")
        if (ignored := patterns.check_file(name).include) is not None:
            return ignored
    return False


def _walk(folder: Path, rules: Rules, skipped: set[Path], above: set[Path]) -> Iterator[Path]:
    """Links are followed, as the worker could not follow them."""
    rules = rules + _read_rules(folder)
    for path in sorted(folder.iterdir()):
        is_folder = os.path.isdir(path)  # noqa: PTH112 - Path's raises for a link that leads to itself
        if not (is_folder or os.path.isfile(path)) or _is_ignored(path, is_folder, rules):  # noqa: PTH113
            continue
        if (real := path.resolve()) in skipped or real in above:
            continue
        if not is_folder:
            yield path
        elif not any((path / mark).exists() for mark in _ENVIRONMENT_MARKS):
            yield from _walk(path, rules, skipped, above | {real})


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
