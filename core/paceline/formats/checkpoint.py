"""A checkpoint's files, and the manifest that describes and guards them."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt, ValidationError

from paceline.errors import PacelineError
from paceline.formats.files.digests import file_sha256
from paceline.formats.lineage import Lineage

FORMAT_VERSION = 2
"""The newest. It adds shards, and a checkpoint with none is still written as version 1."""
WEIGHTS = "model.safetensors"
STATE = "state.pt"
MANIFEST = "manifest.json"
CODE = "code.zip"
"""Only in the checkpoints of a job with uploaded code."""
COMMON_WEIGHTS = "shards/model-common.safetensors"
"""In a sharded checkpoint, the buffers, which every rank holds whole."""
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


def rows_of(rank: int, ranks: int, rows: int) -> slice:
    """Those of a sharded tensor's rows that a rank holds, as FSDP cuts them. The last ranks may hold none."""
    width = -(-rows // ranks)
    return slice(min(rank * width, rows), min((rank + 1) * width, rows))


class Sharding(BaseModel):
    """How a checkpoint's tensors were cut. Each rank wrote its rows of the weights and of their state."""

    ranks: int = Field(ge=1, le=MAX_FILES // 2)
    rows: list[NonNegativeInt]
    """The numbers of rows that the tensors have."""

    def files_of(self, rank: int) -> tuple[str, str]:
        """Of the weights, and of the state."""
        place = f"{rank:05}-of-{self.ranks:05}.safetensors"
        return f"shards/model-{place}", f"shards/state-{place}"

    def holders(self, rows: int, wanted: slice) -> range:
        """The ranks that wrote these of a tensor's rows."""
        if wanted.start >= wanted.stop:
            return range(0)
        width = rows_of(0, self.ranks, rows).stop
        return range(wanted.start // width, (wanted.stop - 1) // width + 1)

    def files_beside(self, ranks: Iterable[int]) -> set[str]:
        """The shards of all other ranks."""
        return {name for rank in set(range(self.ranks)).difference(ranks) for name in self.files_of(rank)}

    def read_by(self, readers: Iterable[int], size: int) -> set[int]:
        """The ranks whose files these readers need, as some of a group of `size`."""
        spans = ((rows, rows_of(reader, size, rows)) for reader in readers for rows in self.rows)
        return {rank for span in spans for rank in self.holders(*span)}


def files_for(wanted: Collection[str], names: Collection[str]) -> list[str]:
    """The files that hold what is `wanted`, in a checkpoint with these `names`. Shards stand in for `WEIGHTS`."""
    if COMMON_WEIGHTS not in names:
        return list(wanted)
    prefixes = tuple({WEIGHTS: "shards/model-", STATE: "shards/state-"}.get(name, "/") for name in wanted)
    return [*(name for name in wanted if name != WEIGHTS), *(name for name in names if name.startswith(prefixes))]


class Manifest(BaseModel):
    format_version: int = 1
    spec: dict[str, Any]
    epoch: int
    """The epoch that `step` belongs to, from 1."""
    step: int
    metrics: dict[str, float | None]
    """The values of the last epoch that was scored."""
    data: dict[str, Any]
    versions: dict[str, str]
    files: dict[str, StoredFile]
    sharding: Sharding | None = None
    shapes: dict[str, list[NonNegativeInt]] | None = None
    """Of the weights that are in shards."""
    lineage: Lineage | None = None
    """None for training with no service, and in the checkpoints of earlier releases."""


def read_manifest(folder: Path, needed: tuple[str, ...] = (WEIGHTS, STATE)) -> Manifest:
    """Read a checkpoint's manifest, and check the `needed` files against it."""
    _check_has(folder, MANIFEST)
    try:
        manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except ValidationError as error:
        raise CheckpointError(f"{folder / MANIFEST} is damaged: {error.errors()[0]['msg']}") from None
    if manifest.format_version > FORMAT_VERSION:
        raise CheckpointError(f"{folder} has format version {manifest.format_version}; upgrade Paceline")
    for name in files_for(needed, manifest.files):
        _check_has(folder, name)
        if StoredFile.of(folder / name) != manifest.files.get(name):
            raise CheckpointError(f"{folder / name} is damaged: its SHA-256 is not the manifest's")
    return manifest


def _check_has(folder: Path, name: str) -> None:
    if not (is_storable(name) and (folder / name).is_file()):
        raise CheckpointError(f"{folder} is not a whole checkpoint: it has no {name}")
