"""Removes deleted datasets from a worker's cache, by comparing what it holds with what the service still has."""

import re

from paceline.plane.interface import ControlPlane
from paceline_worker.disk import Disk

ASKED_AT_ONCE = 900
"""So many hashes make a request that any proxy lets through."""
_SHA256 = re.compile(r"[0-9a-f]{64}")


def purge(disk: Disk, plane: ControlPlane) -> None:
    """A dataset's folders begin with its hash. Files of code lie in a folder for each user, under their own hashes."""
    keys = disk.keys()
    folders = {key: found[0] for key in keys if (found := _SHA256.match(key))}
    code = [path for key in keys if key.startswith("code-") for path in disk.files(key) if _SHA256.fullmatch(path.name)]
    held = list({*folders.values(), *(path.name for path in code)})
    gone = {
        each for at in range(0, len(held), ASKED_AT_ONCE) for each in plane.gone(set(held[at : at + ASKED_AT_ONCE]))
    }
    in_use = [key for key, sha256 in folders.items() if sha256 in gone and not disk.evict(key)]
    # A user's folder of code is in use whenever any of their jobs runs, so its lock does not say which files are.
    if not any(key.startswith(f"{folders[key]}-code") for key in in_use):
        for path in (each for each in code if each.name in gone):
            path.unlink(missing_ok=True)
