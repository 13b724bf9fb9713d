"""Decides which curve a scalar belongs to, where a script has several runs, ranks or attempts."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from paceline_worker.workloads.scripts.tensorboard.files import Scalar

_RANK = re.compile(r"[/_.-](?:(?:local|global)[_-]?)?rank[_=-]?\d+(?=/|$)", re.IGNORECASE)
_HELD_OUT = {"val": "val", "valid": "val", "validation": "val", "eval": "val", "test": "test"}


class EventWriter(NamedTuple):
    """Of two that write one curve at once, the lesser counts. A file's name has its time and its process's id."""

    folder: str
    name: str
    born: float


def run_of(folder: str) -> str:
    """The same for the folders of a run's ranks."""
    return _RANK.sub("", folder) or "/"


@dataclass
class _Curve:
    writer: EventWriter
    step: int
    time: float


class CurveNames:
    """The first run to log a tag has that name, and any other has its folder in front.

    A resumed script often logs to a new folder. That goes on with the curve, unless the tag has had several runs.
    """

    def __init__(self, earlier: dict[str, Any]) -> None:
        self._owners: dict[str, str] = dict(earlier.get("owners", {}))
        self._shared: set[str] = set(earlier.get("shared", []))
        """By tag, the run that has its name; and the tags that other runs have logged too."""
        self._claimed: set[str] = set()
        """The tags whose own runs have logged them in this attempt."""
        self.leader: str | None = earlier.get("leader")
        self._top: int = earlier.get("top", -1)
        """The curve that has come furthest, and its step. Another may count epochs."""
        self._curves: dict[str, _Curve] = {}

    @property
    def state(self) -> dict[str, Any]:
        """For later attempts."""
        return {"owners": dict(self._owners), "shared": sorted(self._shared), "leader": self.leader, "top": self._top}

    def name(self, writer: EventWriter, tag: str, runs: Collection[str]) -> str:
        folder = PurePosixPath(run_of(writer.folder))
        if part := _part_of(folder, tag, runs):
            tag, folder = f"{part[0]}/{tag}", part[1]
        is_free = tag not in self._shared and tag not in self._claimed
        if is_free or self._owners[tag] == str(folder):
            self._owners[tag] = str(folder)
            self._claimed.add(tag)
            return tag
        self._shared.add(tag)
        common = os.path.commonpath([folder, self._owners[tag]])
        return "/".join([*(folder.relative_to(common).parts or [folder.name]), tag])

    def accepts(self, name: str, writer: EventWriter, scalar: Scalar) -> bool:
        """Another rank only adds steps that the first has yet to reach. A later writer takes the curve over."""
        curve = self._curves.setdefault(name, _Curve(writer, scalar.step, scalar.time))
        if writer <= curve.writer or writer.born > curve.time:
            curve.writer = writer
        elif scalar.step <= curve.step:
            return False
        curve.step, curve.time = scalar.step, scalar.time
        if scalar.step > self._top:
            self.leader, self._top = name, scalar.step
        return True


def _part_of(folder: PurePosixPath, tag: str, runs: Collection[str]) -> tuple[str, PurePosixPath] | None:
    """For a folder that is one line of a run's chart, that line's name and the run's folder."""
    if folder.name in _HELD_OUT and str(folder.with_name("train")) in runs:  # as Keras has it
        return _HELD_OUT[folder.name], folder.with_name("train")
    # `add_scalars` makes RUN/TAG_LINE in torch, and RUN/TAG/LINE in tensorboardX.
    if folder.name.startswith(start := f"{tag.replace('/', '_')}_") and str(folder.parent) in runs:
        return folder.name.removeprefix(start), folder.parent
    if (run := str(folder.parent).removesuffix(f"/{tag}")) != str(folder.parent) and run in runs:
        return folder.name, PurePosixPath(run)
    return None
