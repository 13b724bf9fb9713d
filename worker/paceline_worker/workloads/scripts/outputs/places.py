"""The folders in which a script writes, and the names that their files have in a checkpoint."""

import os
from pathlib import Path

from paceline.spec import ScriptSpec
from paceline_worker.workload import Launch

WORKDIR = "workdir"
PARENT = "__parent__"
"""Stands for `..` in a name."""


def within(path: str, folder: str | Path) -> bool:
    return f"{path}/".startswith(f"{folder}/".replace("//", "/"))


class Places:
    """Files are known by their real paths, as text, since a folder may have too many for `Path` to be quick."""

    def __init__(self, spec: ScriptSpec, launch: Launch) -> None:
        self._unpacked = launch.scratch / "work"
        self.tree = launch.scratch / "tree"
        """The job's own, so that a script may write to `../models`, and up to two folders higher."""
        self.work = self.tree / "above" / "above" / "work"
        self.output = self.work / spec.output if spec.output else launch.scratch / "output"
        self.inputs = {
            str(self.work / at): launch.datasets[f"inputs.{name}"].folder for name, at in spec.places.items()
        }
        """The paths at which inputs appear, each with its folder. Nothing there is ever stored."""

    def arrange(self) -> None:
        """A link stays where the code was unpacked, for the paths that its packages or its checkpoint have kept."""
        self.work.parent.mkdir(parents=True)
        self._unpacked.rename(self.work)
        self._unpacked.symlink_to(self.work)

    def in_working(self, path: str) -> str | None:
        """The path as the script would write it, unless it lies in the output folder."""
        if within(path, self.output):
            return None
        return (
            path.removeprefix(f"{self.work}/") if path.startswith(f"{self.work}/") else os.path.relpath(path, self.work)
        )

    def shown(self, path: str) -> str:
        return self.in_working(path) or path.replace(str(self.output), "$PACELINE_OUTPUT", 1)

    def name(self, path: str, workdir: str = WORKDIR) -> str:
        if (relative := self.in_working(path)) is None:
            return path.removeprefix(str(self.output))[1:] or "."
        # The script may have a folder called as the stand-in is.
        steps = (
            PARENT if step == ".." else f"_{step}" if step.endswith(PARENT) else step for step in relative.split("/")
        )
        return "/".join([workdir, *(step for step in steps if step != ".")])

    def path(self, name: str, working: dict[str, str]) -> str:
        """`working` has what `in_working` gave for each name, at the time of the checkpoint."""
        return os.path.normpath(f"{self.work}/{working[name]}" if name in working else f"{self.output}/{name}")
