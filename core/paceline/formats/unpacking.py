"""Puts a dataset's files in a folder under their own names, for code of the user's to read."""

import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO

from paceline.formats.archives import members, open_zip, wrapper_of
from paceline.formats.limits import Limits
from paceline.formats.streams import naming


def unpack(
    files: Mapping[str, Path], folder: Path, limits: Limits, alive: Callable[[], None], unwrap: bool = False
) -> None:
    """A lone .zip is unpacked and, if `unwrap`, its wrapping folder is left out."""
    tree: dict[str, Callable[[], IO[bytes]]] = {name: partial(_open, path) for name, path in files.items()}
    wrapper = ""
    with ExitStack() as stack:
        if len(tree) == 1 and (only := next(iter(tree))).lower().endswith(".zip"):
            with naming(only):
                archive = stack.enter_context(open_zip(stack.enter_context(tree[only]()), limits))
                tree = {name: partial(archive.open, entry) for name, entry in members(archive, limits).items()}
            wrapper = wrapper_of(tree) if unwrap else ""
        for name, open_file in tree.items():
            with naming(name, FileExistsError, IsADirectoryError, NotADirectoryError):
                (path := folder / name.removeprefix(wrapper)).parent.mkdir(parents=True, exist_ok=True)
                with open_file() as source, path.open("wb") as target:
                    shutil.copyfileobj(source, target)
            alive()


def _open(path: Path) -> IO[bytes]:
    return path.open("rb")
