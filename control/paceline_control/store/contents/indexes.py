"""The indexes of streamed datasets. They lie among the dataset's objects, and so are deleted with it.

Those of another job's output lie among the objects of the job that reads it.

A job makes its index, perhaps with its own code or on a worker that not everyone trusts. So each user has their own.
"""

import hashlib
import os
from typing import IO

from paceline.errors import LimitError
from paceline.plane.interface import MAX_INDEX_BYTES
from paceline_control.storage import Storage

MAX_INDEXES = 8
"""Of one user and one dataset. Any index can be made again, so one more replaces them all."""


def key_of(home: str, owner: str, name: str) -> str:
    return f"{_prefix(home, owner)}/{_short(name)}/index"


def put(storage: Storage, home: str, owner: str, name: str, file: IO[bytes]) -> None:
    if file.seek(0, os.SEEK_END) > MAX_INDEX_BYTES:
        raise LimitError(f"an index may be up to {MAX_INDEX_BYTES >> 20:,} MiB")
    if len(storage.folders(prefix := _prefix(home, owner))) >= MAX_INDEXES:
        storage.delete(prefix)
    storage.put(key_of(home, owner, name), file)


def _prefix(home: str, owner: str) -> str:
    return f"{home}/indexes/{_short(owner)}"


def _short(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]
