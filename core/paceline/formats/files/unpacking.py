"""Puts a dataset's or a checkpoint's files in a folder, under their own names."""

import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any

from paceline.formats.checkpoint import MANIFEST, CheckpointError
from paceline.formats.files.archives import is_tar, members, open_zip, tar_members, wrapper_of
from paceline.formats.files.streams import gunzipped, naming
from paceline.formats.limits import Limits

_IN_THE_WAY = (FileExistsError, IsADirectoryError, NotADirectoryError)


def unpack(
    files: Mapping[str, Path], folder: Path, limits: Limits, alive: Callable[[], None], unwrap: bool = False
) -> None:
    """A lone .zip is unpacked and, if `unwrap`, its wrapping folder is left out."""
    tree: dict[str, Callable[[], IO[Any]]] = {name: partial(path.open, "rb") for name, path in files.items()}
    wrapper = ""
    with ExitStack() as stack:
        if len(tree) == 1 and (only := next(iter(tree))).lower().endswith(".zip"):
            with naming(only):
                archive = stack.enter_context(open_zip(stack.enter_context(tree[only]()), limits))
                tree = {name: partial(archive.open, entry) for name, entry in members(archive, limits).items()}
            wrapper = wrapper_of(tree) if unwrap else ""
        for name, open_file in tree.items():
            with naming(name, *_IN_THE_WAY), open_file() as source:
                _write(source, folder / name.removeprefix(wrapper))
            alive()


def unpack_checkpoint(tar: Path, folder: Path, only: str | None = None) -> Path:
    """Unpack a checkpoint's tar, or `only` one file of it, and return the folder that has its manifest."""
    with naming(str(tar), *_IN_THE_WAY), tar.open("rb") as file:
        if not is_tar(stream := gunzipped(file)):
            raise CheckpointError(f"{tar} is neither a checkpoint's folder nor its tar")
        for name, source in tar_members(stream, Limits()):
            if only in (None, name.rpartition("/")[2]):
                _write(source, folder / name)
    return min(folder.rglob(MANIFEST), key=lambda path: len(path.parts), default=folder / MANIFEST).parent


def _write(source: IO[bytes], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as target:
        shutil.copyfileobj(source, target)
