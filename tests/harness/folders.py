"""Folders of a running service, whose janitor and workers delete files at any moment."""

import glob
import os
from contextlib import suppress
from pathlib import Path


def files_now(folder, read=Path.read_bytes):
    """What `read` gives for each file below the folder that is still there when its turn comes."""
    found = {}
    for parent, _, names in os.walk(folder):
        for path in filter(Path.is_file, (Path(parent, name) for name in names)):
            with suppress(FileNotFoundError):
                found[path] = read(path)
    return found


def bytes_now(folder):
    return sum(files_now(folder, os.path.getsize).values())


def names_now(folder, pattern):
    """`Path.glob` raises if a folder is deleted under it."""
    return [Path(path).name for path in glob.glob(pattern, root_dir=folder)]  # noqa: PTH207
