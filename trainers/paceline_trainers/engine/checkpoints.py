"""Which weights a checkpoint holds, whether they are fit to be saved, and how it is read."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._pytree import KeyPath, keystr, tree_map_with_path

from paceline.formats.checkpoint import (
    COMMON_WEIGHTS,
    STATE,
    WEIGHTS,
    CheckpointError,
    Sharding,
    read_manifest,
    rows_of,
)
from paceline_trainers.engine.deferred import Deferred, Span, read_rows
from paceline_trainers.engine.distributed.group import Group
from paceline_trainers.engine.distributed.slices import is_sliced, local, own_part
from paceline_trainers.engine.errors import TrainingError
from paceline_trainers.engine.parts import Part, plain_key
from paceline_trainers.engine.reporting.metrics import diverged
from paceline_trainers.engine.tensor_files import read_tensors

_OLD_KEYS = {"tally": "accumulator", "pace": "progress", "scoring": "evaluator"}


def weights_of(parts: Mapping[str, Part]) -> dict[str, Tensor]:
    """The live tensors, keyed `part.parameter`."""
    return {
        f"{name}.{plain_key(key)}": tensor
        for name, part in parts.items()
        for key, tensor in part.module.state_dict().items()
        if key not in part.omitted
    }


def read_weights(folder: Path) -> dict[str, Tensor]:
    """All of them, in memory."""
    return {key: read_rows(each) for key, each in stored_weights(folder).items()}


def stored_weights(folder: Path) -> dict[str, Tensor]:
    """They are deferred, and whole, however many ranks wrote them."""
    manifest = read_manifest(folder, needed=())
    if not (sharding := manifest.sharding):
        return read_tensors(folder / WEIGHTS)
    shards = _StoredShards(folder, sharding, "weights")
    likes = {key: torch.empty(shape, device="meta") for key, shape in (manifest.shapes or {}).items()}
    return read_tensors(folder / COMMON_WEIGHTS) | {key: shards.joined(key, like) for key, like in likes.items()}


def load_weights(parts: Mapping[str, Part], folder: Path) -> None:
    """A sharded weight reads only this rank's rows, and a deferred one reads nothing yet."""
    stored, live = stored_weights(folder), weights_of(parts)
    if {key: each.shape for key, each in stored.items()} != {key: each.shape for key, each in live.items()}:
        raise CheckpointError(f"{folder} holds the weights of another network")
    for key, tensor in live.items():
        local(tensor).copy_(own_part(stored[key], tensor))


def load_state(folder: Path, whole: bool = True) -> dict[str, Any]:
    """In today's form, whichever release wrote it. Unless `whole`, take a large tensor's rows with `own_part`."""
    stored = torch.load(folder / STATE, map_location="cpu", weights_only=True, mmap=not whole)
    if sharding := read_manifest(folder, needed=()).sharding:
        shards = _StoredShards(folder, sharding, "state")

        def found(path: KeyPath, leaf: object) -> object:
            if not (isinstance(leaf, Tensor) and leaf.is_meta):
                return leaf
            joined = shards.joined(keystr(path), leaf)
            return read_rows(joined) if whole else joined

        stored = tree_map_with_path(found, stored)
    state = {_OLD_KEYS.get(key, key): value for key, value in stored.items()}
    state["evaluator"].setdefault("notices", {})
    return state


class _StoredShards:
    """Opens a rank's file only when its rows are read, as a worker fetches no others."""

    def __init__(self, folder: Path, sharding: Sharding, kind: Literal["weights", "state"]) -> None:
        self._folder, self._sharding = folder, sharding
        self._tensors_of = cache(lambda rank: read_tensors(folder / sharding.files_of(rank)[kind == "state"]))

    def joined(self, key: str, like: Tensor) -> Tensor:
        def read(rows: Span) -> Tensor:
            start, stop, _ = (rows if isinstance(rows, slice) else slice(None)).indices(len(like))
            joined = torch.empty(like[rows].shape, dtype=like.dtype)
            for rank in self._sharding.holders(len(like), slice(start, stop)):
                held, piece = rows_of(rank, self._sharding.ranks, len(like)), self._tensors_of(rank).get(key)
                if piece is None or piece.shape != like[held].shape:
                    raise CheckpointError(f"{self._folder} is damaged: its shard {rank} lacks rows of {key}")
                first, last = max(start, held.start), min(stop, held.stop)
                joined[first - start : last - start] = read_rows(piece, slice(first - held.start, last - held.start))
            return joined

        return Deferred(like, read)


def check_weights(parts: Mapping[str, Part], group: Group, step: int) -> None:
    """Fail, on every rank, if the weights are not finite, or if those that are not sharded differ among the ranks."""
    named = ((part, *each) for part in parts.values() for each in part.module.named_parameters())
    parameters = [parameter.detach() for part, key, parameter in named if key not in part.omitted]
    held = [torch.zeros(1, device=group.device), *map(local, parameters)]
    # Each of these reads the weights once, and allocates nothing. A NaN becomes the lowest and the highest.
    finite = torch.stack([bound for each in held if each.numel() for bound in each.aminmax()]).isfinite().all()
    compared = [each for each in parameters if group.size > 1 and not is_sliced(each)]
    sums = [parameter.float().view(torch.int32).sum(dtype=torch.int32).long() for parameter in compared]
    by_rank = group.gather(torch.stack([finite.long(), *sums])).cpu()
    if not by_rank[:, 0].all():
        raise diverged(f"at step {step} the weights are not finite")
    if not (by_rank == by_rank[0]).all():
        raise TrainingError("internal", f"at step {step} the ranks hold different weights")
