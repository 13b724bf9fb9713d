"""Ignore files, read as git reads them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pathspec import GitIgnoreSpec

from paceline.errors import PacelineError

IGNORE_FILE = ".pacelineignore"
_CACHES = [".git", "__pycache__/", ".ipynb_checkpoints/", ".DS_Store", ".mypy_cache/", ".pytest_cache/", ".ruff_cache/"]
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta", "service.lock", "written.db")
"""What gives away a virtual environment, a conda environment and a Paceline home, whatever they are called."""


@dataclass(frozen=True)
class IgnoreRules:
    """Each ignore file's folder and patterns. A later one overrules an earlier."""

    files: tuple[tuple[Path, GitIgnoreSpec], ...] = ()

    @classmethod
    def of_caches(cls, folder: Path, *more: str) -> Self:
        """What tools leave behind below `folder`, and `more` patterns."""
        return cls(((folder, GitIgnoreSpec.from_lines([*_CACHES, *more])),))

    def reading(self, folder: Path, name: str = IGNORE_FILE) -> "IgnoreRules":
        """These rules, and then those of the folder's ignore file, if it has one."""
        if not (folder / name).is_file():
            return self
        lines = (folder / name).read_text("utf-8-sig", "surrogateescape").splitlines()
        try:
            return IgnoreRules((*self.files, (folder, GitIgnoreSpec.from_lines(lines))))
        except ValueError as error:
            raise PacelineError(f"an ignore file in {folder} has a wrong line: {error}") from None

    def ignores(self, path: Path, is_folder: bool) -> bool | None:
        """None if no pattern matches."""
        line = self._deciding_line(path, is_folder)
        return None if line is None else not line.startswith("!")

    def asks_for(self, path: Path, is_folder: bool) -> bool:
        """Whether a line with `!` spells out its name. `!*.json` was not written with a key in mind."""
        line = self._deciding_line(path, is_folder) or ""
        return line.startswith("!") and Path(_unescaped(line[1:])).name == path.name

    def asked_for(self) -> Iterator[Path]:
        """The paths that lines with `!` name."""
        for base, spec in self.files:
            lines = (str(getattr(each, "pattern", "")) for each in spec.patterns)
            yield from (base / _unescaped(line[1:]).lstrip("/") for line in lines if line.startswith("!"))

    def _deciding_line(self, path: Path, is_folder: bool) -> str | None:
        for base, spec in reversed(self.files):
            name = path.relative_to(base).as_posix() + ("/" if is_folder else "")
            if (index := spec.check_file(name).index) is not None:
                return str(getattr(spec.patterns[index], "pattern", ""))
        return None


def _unescaped(pattern: str) -> str:
    return re.sub(r"\\(.)", r"\1", pattern.rstrip())


def is_environment(folder: Path) -> bool:
    return any((folder / mark).exists() for mark in _ENVIRONMENT_MARKS)
