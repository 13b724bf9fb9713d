"""Lays a checkpoint's files out as objects. Many small files share one, as each object costs a request or an fsync."""

from collections import Counter
from collections.abc import Iterator, Mapping

from paceline.plane.interface import Json
from paceline_worker.attempt.ranges import RANGE_BYTES

SMALL_BYTES = 1 << 18
FEW_FILES = 32
"""Up to so many small files get an object each."""


def still_useful(stored: Mapping[str, Json], sizes: Mapping[str, int]) -> dict[str, Json]:
    """Of the places of stored files, by hash, those that a checkpoint of these files should refer to.

    A pack stays while any file of it does. So its files are stored anew once they fill less than half of it.
    """
    wanted, used = {sha256: place for sha256, place in stored.items() if sha256 in sizes}, Counter[str]()
    for sha256, place in wanted.items():
        used[place["key"]] += sizes[sha256]
    return {sha256: place for sha256, place in wanted.items() if 2 * used[place["key"]] >= place.get("pack", 0)}


def objects(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    """The hashes of the files of each object, in their order there. A pack can be read in one request."""
    small = [sha256 for sha256, size in sizes.items() if size <= SMALL_BYTES]
    packed = small if len(small) > FEW_FILES else []
    yield from ([sha256] for sha256, size in sizes.items() if not packed or size > SMALL_BYTES)
    pack: list[str] = []
    room = RANGE_BYTES
    for sha256 in packed:
        if sizes[sha256] > room:
            yield pack
            pack, room = [], RANGE_BYTES
        pack.append(sha256)
        room -= sizes[sha256]
    yield from [pack] if pack else []
