"""Files of one job's checkpoint as another's input. They stay where they lie, and are read as a dataset's are."""

import hashlib
import threading
from functools import cached_property, lru_cache
from typing import IO

from pydantic_core import from_json, to_json

from paceline.errors import first_few, nearest
from paceline.formats.architecture import Architecture, parse_config
from paceline.formats.files.streams import DataError, seekable
from paceline.formats.inspection import Inspection, inspect_files
from paceline.formats.pretrained import CONFIG, PretrainedError, model_folder
from paceline.settings import Settings
from paceline_control.storage import Storage
from paceline_control.store.models import Dataset, Input, Json

_WORKDIR = "workdir/"


def within(files: Json, path: str) -> Json:
    """The file or the folder at `path`, with names relative to it. A script's working folder is looked into too."""
    for each in (path, _WORKDIR + path):
        if each in files:
            return {each.rpartition("/")[2]: files[each]}
        if below := {name[len(each) + 1 :]: file for name, file in files.items() if name.startswith(f"{each}/")}:
            return below
    likely = nearest(path, names := [name.removeprefix(_WORKDIR) for name in list(files)[:1000]])
    hint = f'did you mean "{likely}"?' if likely else f"it has {first_few(names, 10)}"
    raise DataError(f'the checkpoint has no "{path}"; {hint}')


def as_dataset(row: Input) -> Dataset:
    """One that is in no table, and has all of its files with their keys."""
    # Not the hash of its contents, by which workers' caches know a dataset: a job's own code can claim any of those.
    digest = hashlib.sha256(f"{row.checkpoint_id}/{row.path or ''}".encode()).hexdigest()
    sha256 = (str(row.checkpoint_id).removeprefix("ckpt-") + digest)[: len(digest)]
    return Dataset(
        name=row.path or row.source_job_id,
        version=0,
        by_hash=False,
        sha256=sha256,
        size=row.size,
        file_count=len(row.files),
        files=[file | {"name": name} for name, file in row.files.items()],
        inspection=row.inspection or Inspection().model_dump(),
    )


def checkpoint_behind(sha256: str) -> str:
    """The id that it has, if that hash is one of `as_dataset`."""
    return f"ckpt-{sha256[:12]}"


def config_of(files: Json) -> Json | None:
    """The config of the transformer in a script's checkpoint, or else in a trainer's."""
    try:
        return dict(files[model_folder("", files) + CONFIG])
    except (PretrainedError, KeyError):
        return next((file for name, file in files.items() if name.endswith(f"/{CONFIG}")), None)


def open_stored(storage: Storage, file: Json) -> IO[bytes]:
    """It may be a part of a pack."""
    key, at = file["key"], file.get("offset", 0)
    return seekable(lambda start, stop: next(storage.read(key, at + start, at + stop)), file["size"], 1 << 20)


class Inspector:
    """Reads the headers of outputs: one at a time, and once for many children."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._lock = settings, threading.Lock()
        self._inspect = lru_cache(maxsize=8)(self._read_headers)

    @cached_property
    def _storage(self) -> Storage:
        return Storage(self._settings.storage)

    def data(self, files: Json) -> Json:
        with self._lock:
            return self._inspect(to_json(files)).model_dump(mode="json")

    def model(self, config: Json) -> Json:
        try:
            architecture = Architecture.of(parse_config(open_stored(self._storage, config)))
        except PretrainedError:  # which its job will report
            architecture = None
        return Inspection(form="model", architecture=architecture).model_dump(mode="json")

    def _read_headers(self, listing: bytes) -> Inspection:
        files = from_json(listing)
        return inspect_files(files, lambda name: open_stored(self._storage, files[name]), self._settings.limits)
