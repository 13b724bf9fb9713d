"""A home of its own, on the node's disk, for a worker that lives as long as one allocation."""

import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from paceline.locks import locked

IN_USE = "in-use"


@contextmanager
def temporary_home() -> Iterator[Path]:
    """A new folder in TMPDIR, which is removed afterwards. So are those that killed workers have left."""
    # With the host's name: if TMPDIR is shared, another host's locks may not be seen here.
    prefix = f"paceline-{os.getuid()}-{socket.gethostname()}."
    for lock in Path(tempfile.gettempdir()).glob(f"{prefix}{'?' * 8}/{IN_USE}"):
        with suppress(OSError):
            if lock.parent.lstat().st_uid == os.getuid():
                with locked(lock, wait=False):
                    shutil.rmtree(lock.parent)
    with (
        tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as folder,
        locked(draft := Path(folder, "new")),
    ):
        draft.rename(draft.with_name(IN_USE))  # so that nobody finds it unlocked
        yield draft.parent
