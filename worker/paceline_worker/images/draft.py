"""A folder in which skopeo and Apptainer work on a user's image, watched lest they hang or fill the disk."""

import errno
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryFile

from paceline.spec.resources import shown_bytes
from paceline.states import Outcome
from paceline_worker.attempt.scope import AttemptScope
from paceline_worker.disk import walk
from paceline_worker.images.toolbox import plain
from paceline_worker.runtime.runtime import Runtime
from paceline_worker.runtime.view import Exposure
from paceline_worker.status import EndedEarlyError
from paceline_worker.workloads.scripts import keeper

LOOK_SECONDS = 0.25
LEAST_PATIENCE_SECONDS = 120
"""Apptainer writes nothing while it checks the hash of a large layer."""
SPARE_BYTES = 64 << 20
"""What is left on the disk when a pull gives up."""
COPIES = 3
"""Of an image at one time: its layers, a program's own copy of them, and its files."""
MAX_ANSWER_BYTES = 16 << 20
_BLOCK = 4096
INSIDE = Path("/draft")
"""Where a sandbox has the draft. Apptainer builds in no folder whose mount has a space in its path."""


class ToolError(Exception):
    """What the program said."""


def refusal(message: str) -> EndedEarlyError:
    return EndedEarlyError(Outcome.FAILED, f"image: {message}", "environment")


def size_of(folder: Path) -> int:
    """Each entry takes a block at least, so that a million empty files count too."""
    return sum(max(_BLOCK, each.st_size) for each in walk([folder]))


class Draft:
    def __init__(self, scope: AttemptScope, folder: Path) -> None:
        self.folder, self.tools = folder, scope.context.tools
        self._context, self._enclosure, self._check = scope.context, scope.enclosure, scope.check
        (folder / "tmp").mkdir(parents=True)

    def check_size(self, size: int, copies: int = 1) -> None:
        if size > copies * (most := self._context.settings.cache_bytes):
            name = self._context.info.name
            raise refusal(
                f'it is larger than PACELINE_CACHE_BYTES, which is {shown_bytes(most)} on the worker "{name}"'
            )

    def run(
        self,
        runtime: Runtime,
        program: str,
        words: Sequence[object],
        variables: Mapping[str, str] = {},
        on_look: Callable[[], None] = lambda: None,
    ) -> str:
        """What it printed. It has the job's limits, and below a keeper it ends when the worker does."""
        path = self.tools.program(program)
        here = INSIDE if runtime.sandbox else self.folder
        runtime = runtime.model_copy(update={"view": Exposure(moved={here: self.folder})})
        runtime = self._enclosure.around(runtime, self._enclosure.scratch / "tmp")
        own = dict.fromkeys(("HOME", "TMPDIR", "XDG_RUNTIME_DIR", "APPTAINER_CONFIGDIR"), str(here / "tmp"))
        own["PATH"] = os.pathsep.join([str(path.parent), os.environ["PATH"]])
        command = [sys.executable, "-I", "-S", keeper.__file__, str(path), *map(str, words)]
        with TemporaryFile(dir=self.folder) as printed, TemporaryFile(dir=self.folder) as said:
            pipes = {"stdin": subprocess.PIPE, "stdout": printed, "stderr": said}
            with (
                runtime.spawn(command, own | dict(variables), here, **pipes) as process,
                self._enclosure.watching(lambda: {process.pid: 0}, []),
            ):
                self._watch(process, program, on_look)
            if process.returncode:
                said.seek(max(0, said.seek(0, os.SEEK_END) - 5000))
                complaint = plain(said.read().decode(errors="replace")) or f"{program} ended with {process.returncode}"
                if "no space left on device" in complaint.lower():
                    raise OSError(errno.ENOSPC, "no room for its image")
                raise ToolError(complaint)
            printed.seek(0)
            return printed.read(MAX_ANSWER_BYTES).decode(errors="replace")

    def _watch(self, process: "subprocess.Popen[bytes]", program: str, on_look: Callable[[], None]) -> None:
        patience, size = self._context.settings.stall_seconds, None
        changed_at, due_at = time.monotonic(), time.monotonic() + LOOK_SECONDS
        while process.poll() is None:
            self._check()
            if self._context.disk.make_room(SPARE_BYTES, ()) < SPARE_BYTES:
                raise OSError(errno.ENOSPC, "no room for its image")
            if (began := time.monotonic()) >= due_at:
                before, size = size, size_of(self.folder)
                self.check_size(size, COPIES)
                on_look()
                changed_at = began if size != before else changed_at
                if began > changed_at + max(patience, LEAST_PATIENCE_SECONDS):
                    raise EndedEarlyError(
                        Outcome.LOST, f"{program} made no progress with its image for {began - changed_at:.0f} s"
                    )
                due_at = time.monotonic() + max(LOOK_SECONDS, 10 * (time.monotonic() - began))
            time.sleep(0.01)
