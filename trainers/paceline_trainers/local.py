"""Training from a script or a notebook, in this process and on one device."""

import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from paceline.errors import ConflictError, NotFoundError
from paceline.formats import pretrained
from paceline.formats.artifacts.rendering import render
from paceline.formats.checkpoint import MANIFEST, CheckpointError, read_manifest
from paceline.formats.figures import Figure, files_of
from paceline.formats.files.local import LocalSpec, local_files
from paceline.formats.files.ranged import PlainFiles
from paceline.formats.inspection import stream_format
from paceline.formats.limits import AUTO_STREAM_BYTES, SCORED_STREAM_BYTES
from paceline.formats.roles import BUILTINS
from paceline.spec.decisions import Decisions
from paceline.spec.training.pretrained import BASE
from paceline_trainers.data.cache import Location
from paceline_trainers.data.streaming.block_cache import key_of
from paceline_trainers.engine import Group, Reporter, Saved
from paceline_trainers.engine.reporting.reporter import describe_epoch
from paceline_trainers.jobs import train_job
from paceline_trainers.pretrained_files import local_base
from paceline_trainers.stored import StoredModel
from paceline_trainers.warm_start import WarmWeights

_LINKS = ("best", "latest")
_UNFINISHED = ".paceline-unfinished"
"""The engine writes here, where no folder of the user's can have a checkpoint's name."""
_INDEXES = ".paceline-indexes"


class _IndexedFiles(PlainFiles):
    """Keeps its indexes beside the checkpoints, so that a run that resumes need not make them again."""

    def __init__(self, paths: Mapping[str, Path], cache: Path, indexes: Path) -> None:
        super().__init__(paths, cache)
        self._indexes = indexes / self.listing.sha256

    def stored_index(self, key: str) -> bytes | None:
        return path.read_bytes() if (path := self._indexes / key_of(key)).exists() else None

    def store_index(self, key: str, index: bytes) -> None:
        self._indexes.mkdir(parents=True, exist_ok=True)
        (draft := self._indexes / "draft").write_bytes(index)
        draft.replace(self._indexes / key_of(key))


def _is_large(location: Location, most_bytes: int) -> bool:
    """Whether it can be streamed, and is over this size."""
    size = sum(path.stat().st_size for path in location.files.values())
    return size > most_bytes and bool(stream_format(location.files))


class _Console(Reporter):
    """Prints the news, and keeps two checkpoints: the latest and the best."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self.base: Path | None = None
        """The folder of the pretrained model whose frozen weights the checkpoints lack."""
        self._figures: dict[str, tuple[int, Figure]] = {}

    def event(self, kind: str, message: str, step: int | None = None) -> None:
        print(message)

    def decided(self, decided: Decisions) -> None:
        print(*(f"{path}: {decision}" for path, decision in decided.items()), sep="\n")

    def figure(self, name: str, step: int, figure: Figure) -> None:
        self._figures[name] = step, figure

    def write_artifacts(self) -> None:
        (folder := self._out / "artifacts").mkdir(parents=True, exist_ok=True)
        for name, (step, figure) in self._figures.items():
            may_lack_a_font = "-epoch-" not in name and not figure.model_dump_json().isascii()
            for file in files_of(name, with_svg=may_lack_a_font):
                (folder / file).write_bytes(render(file, step, figure))

    def epoch(self, epoch: int, step: int, seconds: float, values: dict[str, float | None]) -> None:
        print(describe_epoch(epoch, step, seconds, values))

    def checkpoint(self, saved: Saved) -> None:
        if self.base:
            pretrained.link(saved.folder, self.base)
        earlier = self._linked()
        if (same_step := self._out / saved.folder.name) in earlier:
            _delete_checkpoint(same_step)
        names = itertools.chain([saved.folder.name], (f"{saved.folder.name}.{each}" for each in itertools.count(2)))
        folder = saved.folder.rename(self._out / next(each for each in names if not os.path.lexists(self._out / each)))
        for name in _LINKS:
            if saved.improved or name == "latest" or (self._out / name).resolve() == same_step.resolve():
                (link := self._out / _UNFINISHED / name).symlink_to(folder.name)
                link.replace(self._out / name)
        for each in earlier - self._linked():
            _delete_checkpoint(each)

    def _linked(self) -> set[Path]:
        """The checkpoints that this run or an earlier one wrote here."""
        targets = (str((self._out / name).readlink()) for name in _LINKS if (self._out / name).is_symlink())
        return {self._out / each for each in targets if re.fullmatch(r"step-\d+(\.\d+)?", each)}


def _delete_checkpoint(folder: Path) -> None:
    """What the user has put there stays, and the folder with it."""
    with suppress(CheckpointError):
        paths = [folder / name for name in (*read_manifest(folder, needed=()).files, MANIFEST)]
        for path in [*paths, *filter(Path.is_symlink, [folder / pretrained.LINK])]:
            path.unlink(missing_ok=True)
        for parent in sorted({path.parent for path in paths}, reverse=True):
            with suppress(OSError):
                parent.rmdir()


def train(
    spec: Mapping[str, Any] | str | os.PathLike[str], out: str | os.PathLike[str], *, resume: bool = False
) -> Path:
    """Train a spec, or its file, whose data and code are local paths. Returns the best checkpoint's folder.

    `out` gets the links `best` and `latest`, and `artifacts`, which is all that a survey alone makes and returns.
    With `resume`, training goes on from `latest` if it is there. `warm_start` names a checkpoint's folder.
    """
    local, out = LocalSpec(spec if isinstance(spec, Mapping) else Path(spec)), Path(out)
    job, latest = local.validated(), out / "latest"
    if own := [out / name for name in _LINKS if (out / name).exists() and not (out / name).is_symlink()]:
        raise ConflictError(f"{own[0]} is in the way of the link to a checkpoint; give another folder")
    if any((out / name).exists() for name in _LINKS) and not resume:
        raise ConflictError(f"{out} has checkpoints; pass resume=True to go on from them, or give another folder")
    cuda = job.resources.accelerator == "cuda" or (job.resources.accelerator == "auto" and torch.cuda.is_available())
    with tempfile.TemporaryDirectory() as cache:
        locations = {}
        for role, name in job.uploads().items():
            if role not in local.paths and name not in BUILTINS:
                raise NotFoundError(f"no file at {name}")
            locations[role] = Location(name, Path(cache, role), local_files(local.paths.get(role, [])))
        group = Group(torch.device("cuda" if cuda else "cpu"))
        console, start = _Console(out), latest if latest.exists() else None
        if job.data.stream == "auto" and not (job.data.dataset or job.why_not_streamed()):
            began = StoredModel(start, needed=()).data if start else None
            if began.streamed if began else _is_large(locations["train"], AUTO_STREAM_BYTES):
                job = job.replace(data=job.data.replace(stream=True))
        for role in job.data.datasets() if job.data.stream is True and not job.data.dataset else ():
            if role == "train" or _is_large(locations[role], SCORED_STREAM_BYTES):
                ranged = _IndexedFiles(locations[role].files, Path(cache, "blocks"), out / _INDEXES)
                locations[role] = replace(locations[role], files={}, ranged=ranged)
        warm = Path(job.warm_start.job) if job.warm_start else None
        if warm and not start and (earlier := WarmWeights(warm)).data.base:
            job = earlier.inherit(job)
        elif start and warm and (resumed := StoredModel(start, needed=())).data.base:
            job = job.replace(trainer=resumed.spec.trainer)
        if network := job.base_model():
            locations[BASE] = local_base(network, local.paths.get(BASE), start or warm, Path(cache, BASE))
            console.base = next(iter(locations[BASE].files.values())).parent if network.keeps_base else None
        shutil.rmtree(unfinished := out / _UNFINISHED, ignore_errors=True)
        try:
            train_job(job, locations, unfinished, resume=start, warm_start=warm, group=group, reporter=console)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
            console.write_artifacts()
    return next(path for path in (out / "best", latest, out / "artifacts") if path.exists())
