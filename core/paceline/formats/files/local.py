"""Which files a user means by some paths, on the command line or in a spec."""

import glob
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

from paceline.errors import NotFoundError, PacelineError
from paceline.formats.files.archives import is_junk
from paceline.formats.pretrained import CONFIG, SAVED_TOOL_TEMPLATE, PretrainedError, used_files
from paceline.spec import MAX_SPEC_BYTES, JobSpec, SpecError, WorkloadSpec, parse_json, parse_yaml, validate
from paceline.spec.data import ROLES
from paceline.spec.families.language_model import MAX_TEMPLATE_CHARACTERS, TEMPLATE_FIELD, is_jinja
from paceline.spec.image import FILE_ENDINGS, FORMS, IMAGE
from paceline.spec.overrides import overridden
from paceline.spec.sweep import parse_sweep
from paceline.spec.training.pretrained import BASE, BASE_FIELD
from paceline.spec.workloads import check_modes, parse_new_job

NOT_YET_UPLOADED = "ds-000000000000"
"""Stands for a model's folder or an image's file in a spec that is only checked, or that is trained with no service."""

_RANGE = re.compile(r"\{([0-9]{1,9})\.\.([0-9]{1,9})\}")
"""As in WebDataset's `shard-{000..123}.tar`."""


def local_files(paths: Iterable[Path]) -> dict[str, Path]:
    """One dataset's files, by name. Those of a folder are named by their path within it."""
    files: dict[str, Path] = {}
    for path in paths:
        if not (found := _matches(path.expanduser())):
            raise NotFoundError(f"no file at {path}")
        for name, file in found.items():
            if files.setdefault(name, file) != file:
                raise PacelineError(f"{files[name]} and {file} have the same name")
    return files


def _matches(path: Path) -> dict[str, Path]:
    """The file at `path`, the files below that folder, or the files that match that pattern."""
    if path.is_file():
        return {path.name: path}
    # The glob module follows links to folders, and takes an absolute pattern; Path's does neither.
    if path.is_dir():
        below = glob.glob("**", root_dir=path, recursive=True)  # noqa: PTH207
        return {name: path / name for name in sorted(below) if not is_junk(name) and (path / name).is_file()}
    if numbers := _RANGE.search(path.name):
        (first, last), files = numbers.groups(), dict[str, Path]()
        for number in range(int(first), int(last) + 1):
            if not (file := path.with_name(_RANGE.sub(str(number).zfill(len(first)), path.name, 1))).is_file():
                raise NotFoundError(f"no file at {file}")
            files[file.name] = file
        return files
    return {file.name: file for file in sorted(map(Path, glob.glob(str(path)))) if file.is_file()}  # noqa: PTH207


class LocalSpec:
    """A spec, or its file, with the local files that it names."""

    def __init__(
        self,
        spec: Mapping[str, Any] | Path,
        overrides: Mapping[str, Any] | None = None,
        *,
        beside: Path = Path(),
        typed: Iterable[str] = (),
    ) -> None:
        """For a document that was read from a file: `beside` is its folder, and `typed` have been overridden."""

        def base_of(role: str, item: str) -> Path:
            """A path in a file is relative to that file, and one in an override to the working folder."""
            place = f"{'.'.join(_place(role))}.{item}."
            given = any(place.startswith(f"{path}.") for path in (*(overrides or ()), *typed))
            return Path() if given else spec.parent if isinstance(spec, Path) else beside

        self._document = overridden(read_spec(spec) if isinstance(spec, Path) else spec, overrides or {})
        if isinstance(data := self._document.get("data"), str | Path):
            self._document["data"] = data = {"train": data}
        named = {role: data.get(role) for role in ROLES} if isinstance(data, Mapping) else {}
        named["code"] = self._document.get("code")
        self.is_script = "command" in self._document
        self.is_sweep = "sweep" in self._document
        if self.is_script:
            inputs = self._document.get("inputs")
            named = dict(starmap(_input, inputs.items())) if isinstance(inputs, Mapping) else {}
            named["code"] = self._document.get("code")
        if isinstance(predict := self._document.get("predict"), Mapping):
            named = {"predict.data": predict.get("data")}
        self.project = self._document.get("project")
        found = {role: named_paths(value, partial(base_of, role), self.is_script) for role, value in named.items()}
        found[BASE] = _model_files(self._document, partial(base_of, BASE))
        found[IMAGE] = _image_file(self._document.get(IMAGE), partial(base_of, IMAGE)) if self.is_script else []
        self._document = _with_template_text(self._document, partial(base_of, TEMPLATE_FIELD))
        self.paths = {role: paths for role, paths in found.items() if paths}

    def document(self, names: Mapping[str, str | None]) -> dict[str, Any]:
        """The spec, with these names in place of its paths."""
        document = dict(self._document)
        for role, name in names.items():
            document = _replaced(document, _place(role), name)
        return document

    def check(self) -> WorkloadSpec:
        """Raise SpecError unless it is a valid spec, of any workload. For a sweep, this is one trial's."""
        document = self._named_after_files()
        return parse_sweep(document)[2] if self.is_sweep else parse_new_job(document)

    def validated(self) -> JobSpec:
        """As the spec of a training job."""
        check_modes(spec := validate(JobSpec, self._named_after_files()))
        return spec

    def _named_after_files(self) -> dict[str, Any]:
        names = {role: paths[0].name or "." for role, paths in self.paths.items()}
        return self.document(names | {role: NOT_YET_UPLOADED for role in (BASE, IMAGE) if role in names})


def _input(name: object, given: Any) -> tuple[str, Any]:
    """The field that names the dataset of a script's input, and its value."""
    if "." in str(name):  # which the spec's check refuses
        return "", None
    return (f"inputs.{name}.dataset", given.get("dataset")) if isinstance(given, Mapping) else (f"inputs.{name}", given)


def _place(role: str) -> list[str]:
    return ["data", role] if role in ROLES else BASE_FIELD.split(".") if role == BASE else role.split(".")


def _replaced(section: Mapping[str, Any], keys: list[str], value: object) -> dict[str, Any]:
    return {**section, keys[0]: _replaced(section[keys[0]], keys[1:], value) if keys[1:] else value}


def _value_at(document: Any, keys: list[str]) -> Any:
    for key in keys:
        document = document.get(key) if isinstance(document, Mapping) else None
    return document


def _with_template_text(document: dict[str, Any], base_of: Callable[[str], Path]) -> dict[str, Any]:
    """If the spec names a chat template's file, its text goes in its place. So no worker opens a path from a spec."""
    given = _value_at(document, keys := TEMPLATE_FIELD.split("."))
    if not isinstance(given, str | Path) or is_jinja(str(given)):
        return document
    if not (paths := named_paths(given, base_of)):
        raise SpecError({TEMPLATE_FIELD: "is neither a Jinja template nor the name of a file"})
    try:
        with paths[0].open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TEMPLATE_CHARACTERS + 1)
    except (OSError, UnicodeError):
        raise SpecError({TEMPLATE_FIELD: f"{paths[0]} cannot be read as a file of text in UTF-8"}) from None
    if not is_jinja(text) or paths[0].suffix == ".json":
        raise SpecError({TEMPLATE_FIELD: f"{paths[0]} is not a Jinja template"})
    return _replaced(document, keys, text)


def _image_file(given: object, base_of: Callable[[str], Path]) -> list[Path]:
    """None if the spec names a dataset or a registry's image, even if a folder has that name too."""
    if not isinstance(given, str | Path):
        return []
    paths = named_paths(given, base_of)
    if paths and paths[0].is_file():
        return paths
    if paths and (isinstance(given, Path) or given.startswith((".", "/", "~")) or given.endswith("/")):
        raise SpecError({IMAGE: f"must be {FORMS}, and {paths[0]} is not a file"})
    if re.fullmatch("[^:]*/[^:]*", str(given)) and str(given).endswith(FILE_ENDINGS):
        raise NotFoundError(f"no file at {base_of('0') / given}")
    return []


def _model_files(document: Any, base_of: Callable[[str], Path]) -> list[Path]:
    """If the spec names a pretrained model's folder, those of its files that are used."""
    document = _value_at(document, _place(BASE))
    if not (isinstance(document, str | Path) and (paths := named_paths(document, base_of, bare_folders=True))):
        return []
    folder = paths[0]
    if isinstance(document, str) and not document.startswith((".", "/", "~")) and not (folder / CONFIG).is_file():
        return []  # a hub id that happens to be a folder's name too
    if not folder.is_dir():
        raise SpecError({BASE_FIELD: f"{folder} is a file; name the model's folder, which has its {CONFIG}"})
    try:
        there = [*(each.name for each in folder.iterdir()), SAVED_TOOL_TEMPLATE]
        names = used_files(str(folder), [name for name in there if (folder / name).is_file()])
    except PretrainedError as error:
        raise SpecError({BASE_FIELD: str(error)}) from None
    return [folder.resolve() / name for name in names]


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


def named_paths(value: object, base_of: Callable[[str], Path], bare_folders: bool = False) -> list[Path]:
    """The paths that a field names, beside the spec or here; none if it names a dataset."""
    entries = list(value) if isinstance(value, list | tuple) else [value]
    paths = []
    for number, entry in enumerate(entries):
        if not isinstance(entry, str | Path) or not 0 < len(str(entry)) < 1000 or "\0" in str(entry):
            return []
        path, base = Path(entry).expanduser(), base_of(str(number))
        surely_local = entry is not value or isinstance(entry, Path) or entry.startswith(("/", "./", "../", "~/"))
        # For a trainer a bare word is a dataset's name even if a folder has it too; ./word and word/ are the folder.
        folders = bare_folders or surely_local or "/" in str(entry)
        found = [each for each in (base / path, path) if _exists(each, folders)]
        if surely_local and not found:
            raise NotFoundError(f"no file at {base / path}")
        paths += found[:1]
    return paths


def _exists(path: Path, folders: bool) -> bool:
    try:
        return folders if path.is_dir() else bool(_matches(path))
    except OSError:  # too long for a file's name
        return False
