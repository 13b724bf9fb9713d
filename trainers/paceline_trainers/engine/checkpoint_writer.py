"""Writes checkpoints off the training path."""

import json
import platform
import shutil
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.utils._pytree import KeyPath, keystr, tree_leaves, tree_map_with_path

from paceline import __version__
from paceline.formats.checkpoint import (
    COMMON_WEIGHTS,
    FORMAT_VERSION,
    MANIFEST,
    STATE,
    WEIGHTS,
    Manifest,
    Sharding,
    StoredFile,
)
from paceline.formats.lineage import Lineage
from paceline_trainers.engine.checkpoints import weights_of
from paceline_trainers.engine.distributed.group import Group
from paceline_trainers.engine.distributed.slices import is_sliced, local
from paceline_trainers.engine.errors import TrainingError
from paceline_trainers.engine.parts import Part
from paceline_trainers.engine.reporting.reporter import Reporter, Saved

_LISTING_BYTES = 512
"""Enough for the names, sizes and hashes of one rank's shards."""


class DiskError(Exception):
    """A checkpoint could not be written. Another attempt, perhaps elsewhere, may have room."""


class _Staging:
    """Copies on the host. Each checkpoint reuses the last one's memory, as new pages cost more than the copying."""

    def __init__(self) -> None:
        self._spare: dict[object, list[Tensor]] = {}
        self._used: dict[object, list[Tensor]] = {}

    def begin(self) -> None:
        self._spare, self._used = self._used, {}

    def preallocate(self, weights: Iterable[Tensor], state: Iterable[Tensor]) -> None:
        """Allocate the copies ahead of time, and touch their pages."""
        likes = [*map(_as_stored, weights), *(torch.empty_like(each, device="meta") for each in state)]
        for like in likes:
            # Through numpy, as torch would start a second pool of threads, and then neither would wait awake.
            torch.empty(0, dtype=torch.uint8).set_(self._room(like).untyped_storage()).numpy().fill(0)

    def weight(self, tensor: Tensor) -> Tensor:
        """Contiguous and apart from the others, as safetensors takes no strided or tied tensors."""
        return self._copy(tensor, _as_stored(tensor))

    def dense(self, tensor: Tensor) -> Tensor:
        """The same, in its own type."""
        return self._copy(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))

    def state(self, value: object) -> object:
        if isinstance(value, Tensor):
            dense = value.layout is torch.strided
            return self._copy(value, torch.empty_like(value, device="meta")) if dense else value.to("cpu", copy=True)
        if type(value) not in (bool, int, float, str, bytes, type(None)):  # it would be saved, and then not load
            kind = type(value).__name__
            raise TrainingError(
                "user_code", f"a trainer's state holds a {kind}; use tensors, numbers, text, lists and dicts"
            )
        return value

    def _copy(self, tensor: Tensor, like: Tensor) -> Tensor:
        return self._room(like).copy_(tensor.detach())

    def _room(self, like: Tensor) -> Tensor:
        spare = self._spare.get(key := (like.shape, like.stride(), like.dtype))
        copy = spare.pop() if spare else torch.empty_like(like, device="cpu")
        self._used.setdefault(key, []).append(copy)
        return copy


def _as_stored(weight: Tensor) -> Tensor:
    return torch.empty(weight.shape, dtype=torch.float32 if weight.is_floating_point() else weight.dtype, device="meta")


@dataclass
class _Contents:
    """What one rank writes."""

    weights: dict[str, Tensor] = field(default_factory=dict)
    state: Any = None
    """It has a tensor on the meta device in the place of each that is sharded."""
    own_weights: dict[str, Tensor] = field(default_factory=dict)
    own_state: dict[str, Tensor] = field(default_factory=dict)
    shapes: dict[str, list[int]] = field(default_factory=dict)
    rows: set[int] = field(default_factory=set)


class CheckpointWriter:
    """Copies a checkpoint's tensors at once, and writes them while training goes on. One at a time."""

    def __init__(
        self,
        reporter: Reporter,
        spec: dict[str, Any],
        data: dict[str, Any],
        copies: Mapping[str, Path],
        group: Group | None = None,
        lineage: Lineage | None = None,
    ) -> None:
        """`copies` are files that each checkpoint carries, by their names there.

        With the `group` over which the weights are sharded, every rank has a writer, and makes the same calls.
        """
        self._reporter = reporter
        self._spec = spec
        self._data = data
        self._copies = copies
        self._lineage = lineage
        self._rank, self._ranks = (group.rank, group.size) if group else (0, 0)
        self._gather = group.aside() if group else None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None
        self._staging = _Staging()

    def reserve(self, parts: Mapping[str, Part], state: object) -> None:
        """Allocate the first checkpoint's memory in the background, as that takes far longer than the copy."""
        tensors = [
            local(each) for each in tree_leaves(state) if isinstance(each, Tensor) and each.layout is torch.strided
        ]
        weights = list(map(local, weights_of(parts).values()))
        self._writing = self._thread.submit(self._staging.preallocate, weights, tensors)

    def save(self, saved: Saved, parts: Mapping[str, Part], state: dict[str, Any]) -> None:
        self.wait()
        self._staging.begin()
        staging, contents = self._staging, _Contents()

        def copied(path: KeyPath, leaf: object) -> object:
            if not is_sliced(leaf):
                return None if self._rank else staging.state(leaf)
            contents.own_state[keystr(path)] = staging.dense(local(leaf))
            contents.rows.add(len(leaf))
            return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta")

        for key, tensor in weights_of(parts).items():
            if is_sliced(tensor):
                contents.own_weights[key], contents.shapes[key] = staging.weight(local(tensor)), list(tensor.shape)
                contents.rows.add(len(tensor))
            elif not self._rank:
                contents.weights[key] = staging.weight(tensor)
        contents.state = tree_map_with_path(copied, state)
        self._writing = self._thread.submit(self._write, saved, contents)

    def wait(self) -> None:
        """Wait for the checkpoint that is being written, and raise its error if it has one."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _write(self, saved: Saved, contents: _Contents) -> None:
        sharding = Sharding(ranks=self._ranks, rows=sorted(contents.rows)) if self._ranks else None
        # Ranks share a folder, so none can rename it. Its manifest comes last, and says that it is whole.
        folder = saved.folder if sharding else saved.folder.with_suffix(".draft")
        try:
            (folder / COMMON_WEIGHTS if sharding else folder / WEIGHTS).parent.mkdir(parents=True, exist_ok=True)
            files = {} if self._rank else self._write_common(folder, contents)
            files |= self._write_shards(folder, contents, sharding) if sharding else {}
            if not self._rank:
                self._write_manifest(folder, saved, files, sharding, contents.shapes)
                files[MANIFEST] = StoredFile.of(folder / MANIFEST)
            if not sharding:
                shutil.rmtree(saved.folder, ignore_errors=True)
                folder.rename(saved.folder)
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:  # torch.save raises RuntimeError
            free = shutil.disk_usage(next(path for path in folder.parents if path.exists())).free
            if not sharding:
                shutil.rmtree(folder, ignore_errors=True)
            cause = "the worker's disk is full" if free < 1 << 20 else str(error).splitlines()[0]
            raise DiskError(f"the checkpoint at step {saved.step} could not be written: {cause}") from error
        self._reporter.checkpoint(replace(saved, files=files, sharding=sharding))

    def _write_common(self, folder: Path, contents: _Contents) -> dict[str, StoredFile]:
        weights = COMMON_WEIGHTS if self._ranks else WEIGHTS
        safetensors.torch.save_file(contents.weights, folder / weights)
        torch.save(contents.state, folder / STATE)
        for name, path in self._copies.items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
        return {name: StoredFile.of(folder / name) for name in (weights, STATE, *self._copies)}

    def _write_shards(self, folder: Path, contents: _Contents, sharding: Sharding) -> dict[str, StoredFile]:
        """Returns every rank's files, once all have been written."""
        assert self._gather
        own = {}
        for name, tensors in zip(
            sharding.files_of(self._rank), (contents.own_weights, contents.own_state), strict=True
        ):
            safetensors.torch.save_file(tensors, folder / name)
            own[name] = StoredFile.of(folder / name).model_dump()
        told = self._gather(torch.tensor(list(json.dumps(own).encode().ljust(_LISTING_BYTES)), dtype=torch.uint8))
        return {name: StoredFile(**file) for each in told for name, file in json.loads(bytes(each.numpy())).items()}

    def _write_manifest(
        self,
        folder: Path,
        saved: Saved,
        files: dict[str, StoredFile],
        sharding: Sharding | None,
        shapes: dict[str, list[int]],
    ) -> None:
        manifest = Manifest(
            format_version=FORMAT_VERSION if sharding else 1,
            spec=self._spec,
            epoch=saved.epoch,
            step=saved.step,
            metrics=saved.metrics,
            data=self._data,
            versions={"paceline": __version__, "torch": torch.__version__, "python": platform.python_version()},
            files=files,
            sharding=sharding,
            shapes=shapes,
        )
        fields = manifest.model_dump(exclude={"lineage"} if sharding else {"lineage", "sharding", "shapes"})
        fields |= {"lineage": self._lineage.model_dump(exclude_defaults=True)} if self._lineage else {}
        (folder / MANIFEST).write_text(json.dumps(fields, indent=1, allow_nan=False) + "\n")
