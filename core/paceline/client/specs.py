"""Spec files on the client's side, and the local data that they name."""

from pathlib import Path
from typing import Any

from paceline.errors import NotFoundError
from paceline.formats.local import matches
from paceline.spec import MAX_SPEC_BYTES, SpecError, parse_json, parse_yaml

ROLES = ("train", "validation")


def read_spec(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_SPEC_BYTES + 1)
    except OSError as error:
        raise NotFoundError(f"cannot read {path}: {error.strerror}") from None
    spec = parse_json(text) if path.suffix.lower() == ".json" else parse_yaml(text)
    if not isinstance(spec, dict):
        raise SpecError({"": f"{path} must hold a mapping of keys to values"})
    return spec


def local_paths(value: object, base: Path) -> list[Path]:
    """The paths that a field of `data` names, beside the spec or here; none if it names a dataset."""
    entries: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(entry, str) and 0 < len(entry.encode()) < 4096 for entry in entries):
        return []
    paths = []
    for entry in entries:
        path = Path(entry).expanduser()
        # A bare word is a dataset's name even if a folder has it too; ./word is the folder.
        is_word = "/" not in entry and not isinstance(value, list)
        found = [each for each in (base / path, path) if _exists(each, folders=not is_word)]
        if not found and (isinstance(value, list) or entry.startswith(("/", "./", "../", "~/"))):
            raise NotFoundError(f"no file at {base / path}")
        paths += found[:1]
    return paths


def _exists(path: Path, folders: bool) -> bool:
    try:
        return (folders or not path.is_dir()) and bool(matches(path))
    except OSError:  # too long for a file's name
        return False
