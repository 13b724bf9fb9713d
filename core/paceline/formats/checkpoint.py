"""A checkpoint's files, and the manifest that describes and guards them."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ValidationError

from paceline.errors import PacelineError
from paceline.formats.files.digests import file_sha256

FORMAT_VERSION = 1
WEIGHTS = "model.safetensors"
STATE = "state.pt"
MANIFEST = "manifest.json"
CODE = "code.zip"
"""Only in the checkpoints of a job with uploaded code."""
MAX_FILES = 200_000
"""On each worker."""
MAX_NAME_BYTES = 800
_LOG = re.compile(
    r"(\.(log|out|err|csv|jsonl|wandb)|\.tfevents\.[^/]*|(^|[/_.-])logs?([_.-][^/]*)?\.txt)$|(^|/)wandb/", re.IGNORECASE
)
_RECORD = re.compile(r"(?<![a-z])(logs?|metrics?|history|wandb)(?![a-z])", re.IGNORECASE)


def is_log(name: str) -> bool:
    """Such a file grows all the time, and half of one does no harm."""
    return bool(_LOG.search(name))


def is_mere_log(name: str) -> bool:
    """No script resumes from it, as one may from a growing table of results."""
    return is_log(name) and (not name.lower().endswith((".csv", ".jsonl")) or bool(_RECORD.search(name)))


def is_storable(name: str) -> bool:
    plain = name.isprintable() and "\\" not in name and {"", ".", ".."}.isdisjoint(name.split("/"))
    return plain and len(name.encode()) <= MAX_NAME_BYTES


def _relative(name: str) -> str:
    if not is_storable(name):
        raise ValueError("must be a relative path of up to 800 bytes, with no backslash or control character")
    return name


FileName = Annotated[str, AfterValidator(_relative)]
"""The name of a checkpoint's file, which may lie in a subfolder."""


class CheckpointError(PacelineError):
    """A checkpoint is missing, damaged, or not for this use."""


class StoredFile(BaseModel):
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "StoredFile":
        return cls(size=path.stat().st_size, sha256=file_sha256(path))


def list_files(folder: Path) -> dict[str, StoredFile]:
    """The files below a folder, with their hashes."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): StoredFile.of(path) for path in paths}


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    spec: dict[str, Any]
    epoch: int
    """The epoch that `step` belongs to, from 1."""
    step: int
    metrics: dict[str, float | None]
    """The values of the last epoch that was scored."""
    data: dict[str, Any]
    versions: dict[str, str]
    files: dict[str, StoredFile]


def read_manifest(folder: Path, needed: tuple[str, ...] = (WEIGHTS, STATE)) -> Manifest:
    """Read a checkpoint's manifest, and check the `needed` files against it."""
    for name in (MANIFEST, *needed):
        if not (folder / name).is_file():
            raise CheckpointError(f"{folder} is not a whole checkpoint: it has no {name}")
    try:
        manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except ValidationError as error:
        raise CheckpointError(f"{folder / MANIFEST} is damaged: {error.errors()[0]['msg']}") from None
    if manifest.format_version > FORMAT_VERSION:
        raise CheckpointError(f"{folder} has format version {manifest.format_version}; upgrade Paceline")
    for name in needed:
        if StoredFile.of(folder / name) != manifest.files.get(name):
            raise CheckpointError(f"{folder / name} is damaged: its SHA-256 is not the manifest's")
    return manifest
