"""Writes checkpoints off the training path, and loads them."""

import json
import platform
import shutil
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from paceline import __version__
from paceline.formats.checkpoint import MANIFEST, STATE, WEIGHTS, CheckpointError, Manifest, StoredFile
from paceline_trainers.engine.distributed.group import Group
from paceline_trainers.engine.errors import TrainingError
from paceline_trainers.engine.parts import Part, plain_key
from paceline_trainers.engine.reporting.metrics import diverged
from paceline_trainers.engine.reporting.reporter import Reporter, Saved

_OLD_KEYS = {"tally": "accumulator", "pace": "progress", "scoring": "evaluator"}


class DiskError(Exception):
    """A checkpoint could not be written. Another attempt, perhaps elsewhere, may have room."""


def weights_of(parts: Mapping[str, Part]) -> dict[str, Tensor]:
    """The live tensors, keyed `part.parameter`."""
    return {
        f"{name}.{plain_key(key)}": tensor
        for name, part in parts.items()
        for key, tensor in part.module.state_dict().items()
        if key not in part.omitted
    }


def load_weights(parts: Mapping[str, Part], folder: Path) -> None:
    stored = safetensors.torch.load_file(folder / WEIGHTS)
    live = weights_of(parts)
    if {key: each.shape for key, each in stored.items()} != {key: each.shape for key, each in live.items()}:
        raise CheckpointError(f"{folder / WEIGHTS} holds the weights of another network")
    for key, tensor in live.items():
        tensor.copy_(stored[key])


def load_state(folder: Path) -> dict[str, Any]:
    """In today's form, whichever release wrote it."""
    stored = torch.load(folder / STATE, map_location="cpu", weights_only=True)
    state = {_OLD_KEYS.get(key, key): value for key, value in stored.items()}
    state["evaluator"].setdefault("notices", {})
    return state


def check_weights(parts: Mapping[str, Part], group: Group, step: int) -> None:
    """Fail, on every rank, if the weights are not finite or are not the same on all."""
    named = ((part, *each) for part in parts.values() for each in part.module.named_parameters())
    parameters = [parameter.detach() for part, key, parameter in named if key not in part.omitted]
    # Each of these reads the weights once, and allocates nothing. A NaN becomes the lowest and the highest.
    finite = torch.stack([bound for each in parameters if each.numel() for bound in each.aminmax()]).isfinite().all()
    compared = parameters if group.size > 1 else []
    sums = [parameter.float().view(torch.int32).sum(dtype=torch.int32).long() for parameter in compared]
    by_rank = group.gather(torch.stack([finite.long(), *sums])).cpu()
    if not by_rank[:, 0].all():
        raise diverged(f"at step {step} the weights are not finite")
    if not (by_rank == by_rank[0]).all():
        raise TrainingError("internal", f"at step {step} the ranks hold different weights")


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


class CheckpointWriter:
    """Copies a checkpoint's tensors at once, and writes them while training goes on. One at a time."""

    def __init__(
        self, reporter: Reporter, spec: dict[str, Any], data: dict[str, Any], copies: Mapping[str, Path]
    ) -> None:
        """`copies` are files that each checkpoint carries, by their names there."""
        self._reporter = reporter
        self._spec = spec
        self._data = data
        self._copies = copies
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None
        self._staging = _Staging()

    def reserve(self, parts: Mapping[str, Part], state: object) -> None:
        """Allocate the first checkpoint's memory in the background, as that takes far longer than the copy."""
        tensors = [each for each in tree_leaves(state) if isinstance(each, Tensor) and each.layout is torch.strided]
        self._writing = self._thread.submit(self._staging.preallocate, weights_of(parts).values(), tensors)

    def save(self, saved: Saved, parts: Mapping[str, Part], state: dict[str, Any]) -> None:
        self.wait()
        self._staging.begin()
        weights = {key: self._staging.weight(tensor) for key, tensor in weights_of(parts).items()}
        self._writing = self._thread.submit(self._write, saved, weights, tree_map(self._staging.state, state))

    def wait(self) -> None:
        """Wait for the checkpoint that is being written, and raise its error if it has one."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _write(self, saved: Saved, weights: dict[str, Tensor], state: dict[str, Any]) -> None:
        draft = saved.folder.with_suffix(".draft")
        try:
            draft.mkdir(parents=True, exist_ok=True)
            safetensors.torch.save_file(weights, draft / WEIGHTS)
            torch.save(state, draft / STATE)
            for name, path in self._copies.items():
                (draft / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, draft / name)
            manifest = Manifest(
                spec=self._spec,
                epoch=saved.epoch,
                step=saved.step,
                metrics=saved.metrics,
                data=self._data,
                versions={"paceline": __version__, "torch": torch.__version__, "python": platform.python_version()},
                files={name: StoredFile.of(draft / name) for name in (WEIGHTS, STATE, *self._copies)},
            )
            (draft / MANIFEST).write_text(json.dumps(manifest.model_dump(), indent=1, allow_nan=False) + "\n")
            shutil.rmtree(saved.folder, ignore_errors=True)
            draft.rename(saved.folder)
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:  # torch.save raises RuntimeError
            free = shutil.disk_usage(next(path for path in draft.parents if path.exists())).free
            shutil.rmtree(draft, ignore_errors=True)
            cause = "the worker's disk is full" if free < 1 << 20 else str(error).splitlines()[0]
            raise DiskError(f"the checkpoint at step {saved.step} could not be written: {cause}") from error
        self._reporter.checkpoint(saved)
