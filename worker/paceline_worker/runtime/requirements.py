"""Reads what a job's `packages` ask for, through every file that they name. Only files within its code are read."""

import codecs
import os
import re
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from paceline.spec.environment import EnvironmentSpec, is_requirements_file, unreadable_file
from paceline.states import Outcome
from paceline_worker.status import EndedEarlyError

LOCK, PROJECT = "uv.lock", "pyproject.toml"
MAX_FILES = 200
MAX_FILE_BYTES = 16 << 20
_METADATA = (PROJECT, "setup.py", "setup.cfg")
_ARCHIVES = (".whl", ".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst")
_NAMES_A_PATH = re.compile(r"(-[rcf]|--requirement|--constraint|--find-links)[\s=]*(.+)")
_EDITABLE = re.compile(r"(-e|--editable)[\s=]*")


class Requirements:
    def __init__(self, spec: EnvironmentSpec, code: Path) -> None:
        self._code = code
        files = spec.requirements_files()
        self.contents = {name: self._read(name) for name in files}
        """Each file that bears on what is installed."""
        self.named = [each for each in spec.packages if each not in files]
        self.asked: list[str] = []
        self.constraints: list[str] = []
        self._lists: dict[str, list[str]] = {}
        """Each requirements file, as uv can read it."""
        self._outermost = [name for name in files if Path(name).name not in (LOCK, *_METADATA)]
        self._projects: list[Path] = []
        self.locked: dict[Path, bool] = {}
        """The folders that have a lock, and whether the project itself is to be installed."""
        for name in files:
            self._add_list(name, self.asked) if name in self._outermost else self._add_project(Path(name))
        for each in self.named:
            self._add_entry(each, self.asked)

    def arguments(self, folder: Path) -> list[object]:
        """For `uv pip install`, with the copies of the files in `folder`."""
        for name, lines in self._lists.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text("\n".join(lines), "utf-8")
        files = [*(folder / os.path.normpath(name) for name in self._outermost), *self._projects]
        return [word for file in files for word in ("--requirements", file)]

    def _add_project(self, file: Path) -> None:
        lock = file.with_name(LOCK)
        if file == lock or (file.name == PROJECT and (self._code / lock).is_file()):
            self.locked[file.parent] = self.locked.get(file.parent, False) or file == lock
            self._note(str(lock))
            self._note(str(file := file.with_name(PROJECT)))
        self._projects += [file] * (file not in self._projects)
        self._add_metadata(file.parent, self.asked)

    def _add_metadata(self, folder: Path, into: list[str]) -> None:
        present = [name for name in _METADATA if (self._code / folder / name).is_file()]
        if "setup.py" in present and (self._code / folder / "requirements.txt").is_file():  # it commonly reads that
            present.append("requirements.txt")
        for name in present:
            text = self._note(str(folder / name))
            with suppress(tomllib.TOMLDecodeError, KeyError, TypeError):  # uv says what is wrong with it
                into += map(str, tomllib.loads(text)["project"]["dependencies"]) if name == PROJECT else []

    def _add_list(self, name: str, into: list[str]) -> None:
        if (name := os.path.normpath(name)) in self._lists:
            return
        self._lists[name] = lines = []
        for line in logical_lines(self._note(name)):
            if option := _NAMES_A_PATH.fullmatch(line):
                lines.append(self._follow(option[1], option[2].strip("\"'"), Path(name).parent, into))
            elif line.startswith("-") and not _EDITABLE.match(line):
                lines.append(line)
            else:
                entry = line[editable.end() :] if (editable := _EDITABLE.match(line)) else line
                lines.append(entry if "+" in entry and "://" in entry else line)  # uv edits only local folders
                self._add_entry(entry, into)

    def _follow(self, option: str, target: str, folder: Path, into: list[str]) -> str:
        name = os.path.normpath(folder / target)
        if "://" in target or "${" in target:
            return f"{option} {target}"
        if option in ("-f", "--find-links"):
            return f"{option} {self._code / name if (self._code / name).exists() else target}"
        if _leaves(name):
            return f"{option} {self._code / name}"
        self._add_list(name, self.constraints if option in ("-c", "--constraint") else into)
        return f"{option} {os.path.relpath(name, folder)}"

    def _add_entry(self, entry: str, into: list[str]) -> None:
        into.append(entry)
        if fault := unreadable_file(entry):
            _refuse(fault)
        is_a_name = bool(re.fullmatch(r"\w[\w.-]*", entry)) and not entry.endswith(_ARCHIVES)
        if is_a_name and (is_requirements_file(entry) or os.path.isfile(self._code / entry)):  # noqa: PTH113
            _refuse(
                f"{entry} is a file's name, and is not looked up as a package. A requirements file reads another with "
                f"`-r {entry}`. For a package of that name, write `{entry}>=0`"
            )
        path = os.path.normpath(re.split(r"[\[;#]", entry.rpartition("@")[2].strip().removeprefix("file:"))[0].strip())
        if not _leaves(path) and not is_a_name and os.path.isdir(self._code / path):  # noqa: PTH112 - it may be too long
            self._add_metadata(Path(path), into)

    def _note(self, name: str) -> str:
        if (known := next((each for each in self.contents if Path(each) == Path(name)), None)) is None:
            if len(self.contents) >= MAX_FILES:
                _refuse(f"they name more than {MAX_FILES} files")
            self.contents[known := name] = self._read(name)
        data = self.contents[known]
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes `pip freeze`
        return data.decode("utf-16" if is_wide else "utf-8-sig", "replace")

    def _read(self, name: str) -> bytes:
        if not os.path.isfile(path := self._code / name):  # noqa: PTH113
            _refuse(f"the code has no file {name}")
        if path.stat().st_size > MAX_FILE_BYTES:
            _refuse(f"{name} is larger than {MAX_FILE_BYTES >> 20} MiB")
        return path.read_bytes()


def logical_lines(text: str) -> list[str]:
    """Without comments, and with continued lines joined."""
    joined = re.sub(r"\\\n", " ", "\n".join(re.sub(r"(^|\s)#.*", "", line) for line in text.splitlines()))
    return [line.strip() for line in joined.split("\n") if line.strip()]


def parsed(lines: Iterable[str]) -> Iterator[Requirement]:
    """Those that name a package, and apply to this machine."""
    for line in lines:
        with suppress(InvalidRequirement):
            requirement = Requirement(line.partition(" --")[0].strip())
            if not requirement.marker or requirement.marker.evaluate():
                yield requirement


def asks_for_another(lines: list[str], name: str, version: str) -> bool:
    """Whether any line rules out that version of a package, or gives its own file or address."""
    theirs = (each for each in parsed(lines) if canonicalize_name(each.name) == name)
    if any(each.url or not each.specifier.contains(version, prereleases=True) for each in theirs):
        return True
    return any(re.search(rf"(^|/){name}-\d[^/\s]*\.whl|#egg={name}(&|$)", line) for line in lines)


def _leaves(name: str) -> bool:
    return name.startswith("/") or ".." in Path(name).parts


def _refuse(fault: str) -> NoReturn:
    raise EndedEarlyError(Outcome.FAILED, f"packages: {fault}", "environment")
