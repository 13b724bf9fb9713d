"""What a runtime's layers work on: the process that is to start, and the files that it may use."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

TMPDIR = Path("/tmpdir")
"""A confined job's. A Unix socket's path has at most 107 bytes, and a DataLoader hangs if it cannot make one there.

It is not /tmp, where the job's own folders lie if the worker's home does: scripts empty their TMPDIR.
"""


class Exposure(BaseModel):
    """A job's own files and devices. Each has the same path inside a sandbox or an image as outside, unless `moved`."""

    readable: set[Path] = set()
    writable: set[Path] = set()
    hidden: set[Path] = set()
    """Within those, and to be covered."""
    moved: dict[Path, Path] = {}
    """Writable folders, by their paths inside."""
    shared_memory: int | None = None
    """The size of its /dev/shm."""
    gpus: list[str] = []
    """UUIDs."""


@dataclass(frozen=True)
class Invocation:
    words: Sequence[str]
    variables: Mapping[str, str]
    cwd: Path
    descriptors: Sequence[int] = ()
    """Opened by a layer for the process, and closed once that has started."""


def in_memory(content: bytes) -> int:
    """A descriptor to read it from. A command line would show it to every user of the machine."""
    with open(descriptor := os.memfd_create("arguments"), "wb", closefd=False) as file:
        file.write(content)
        file.seek(0)
    return descriptor
