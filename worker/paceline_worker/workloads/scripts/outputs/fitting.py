"""Chooses what a checkpoint keeps of folders that are past its limits."""

from collections import Counter, defaultdict
from functools import cache
from typing import NamedTuple

from pydantic import ByteSize

from paceline.errors import printable
from paceline.formats.checkpoint import MAX_FILES
from paceline.formats.files.code_folder import largest
from paceline_worker.workloads.scripts.outputs.places import Places, within
from paceline_worker.workloads.scripts.outputs.scanning import Scan

MAX_NAMES_BYTES = 16 << 20
"""Of all names together, as one message lists them."""


class Excess(NamedTuple):
    message: str
    is_fatal: bool
    """A file of the output folder could not be stored whatever else gave way."""


def fit(scan: Scan, places: Places, max_bytes: int) -> Excess | None:
    """Take out of `scan` what does not fit. The output folder goes first, then the least crowded, then the newest."""
    sizes = {path: stamp.size for path, stamp in scan.files.items()}
    sizes |= dict.fromkeys([*scan.links, *empty_folders(scan)], 0)
    if len(sizes) <= MAX_FILES and sum(sizes.values()) <= max_bytes and _names_fit(sizes, places):
        return None
    crowding = _crowding(list(sizes))
    times = {path: stamp.changed for path, stamp in scan.files.items()}
    files, room, letters, left = MAX_FILES, max_bytes, MAX_NAMES_BYTES, {}
    for path in sorted(sizes, key=lambda each: (not within(each, places.output), crowding[each], -times.get(each, 0))):
        if files and sizes[path] <= room and (length := len(places.name(path).encode())) <= letters:
            files, room, letters = files - 1, room - sizes[path], letters - length
        else:
            left[path] = sizes[path]
            for kept in (scan.files, scan.links, scan.folders):
                kept.pop(path, None)
    parents = {path.rpartition("/")[0] for path in sizes.keys() - left.keys()}
    scan.folders = {path: at for path, at in scan.folders.items() if path in sizes or path in parents}
    if sum(sizes.values()) > max_bytes:
        limit = f"{ByteSize(max_bytes).human_readable(separator=' ')} (PACELINE_MAX_OUTPUT_BYTES)"
        which = f"the largest are {largest({places.shown(path): left[path] for path in left})}"
    else:
        limit = f"{MAX_FILES:,} files" if not files else f"names of {MAX_NAMES_BYTES >> 20} MiB in all"
        which = f"most are in {printable(places.shown(_most_crowded(list(left))))}"
    message = f"A checkpoint may hold {limit}, so {len(left):,} of the script's files are not stored; {which}."
    is_fatal = any(size > max_bytes and within(path, places.output) for path, size in left.items())
    return Excess(f"{message} Pack them, write fewer, or list them in .pacelineignore.", is_fatal)


def empty_folders(scan: Scan) -> set[str]:
    parents = {path.rpartition("/")[0] for kept in (scan.files, scan.links, scan.folders) for path in kept}
    return scan.folders.keys() - parents


def _names_fit(paths: dict[str, int], places: Places) -> bool:
    # A path is about as long as its name or longer, and far quicker to measure.
    quick = sum(len(path.encode()) for path in paths) <= MAX_NAMES_BYTES * 0.9
    return quick or sum(len(places.name(path).encode()) for path in paths) <= MAX_NAMES_BYTES


def _crowding(paths: list[str]) -> dict[str, int]:
    """One over each file's share, if every folder shared equally among its folders and its kinds of files."""
    groups = {path: _folder_and_kind(path) for path in paths}
    members, branches = Counter(groups.values()), defaultdict[str, set[str]](set)
    for folder, kind in members:
        branches[folder].add(f"/{kind}")
        while folder:
            folder, _, name = folder.rpartition("/")
            branches[folder].add(name)

    @cache
    def of_folder(folder: str) -> int:
        return len(branches[folder]) * (of_folder(folder.rpartition("/")[0]) if folder else 1)

    return {path: of_folder(group[0]) * members[group] for path, group in groups.items()}


def _folder_and_kind(path: str) -> tuple[str, str]:
    """`17.png` and `18.png` are of one kind, and `model.png` is of another, as it has no digit."""
    folder, _, name = path.rpartition("/")
    return folder, f"{name.rpartition('.')[2] if '.' in name else ''} {any(map(str.isdigit, name))}"


def _most_crowded(paths: list[str]) -> str:
    """The deepest folder that has over half of them."""
    counts = Counter[str]()
    for folder, count in Counter(path.rpartition("/")[0] for path in paths).items():
        while folder:
            counts[folder] += count
            folder = folder.rpartition("/")[0]
    return max((folder for folder, count in counts.items() if 2 * count > len(paths)), key=len)
