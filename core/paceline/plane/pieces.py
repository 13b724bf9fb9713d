"""A large object that came over HTTP is stored in pieces, and its key says how it was cut.

So any replica can take any piece, no request outgrows a proxy's limit, and nothing has to join them afterwards.
"""

import re
from collections.abc import Iterator
from typing import Annotated, NamedTuple

from pydantic import Field

MIN_PIECE_BYTES, MAX_PIECE_BYTES = 1 << 16, 1 << 24
_CUT = re.compile(r"jobs/.*/data-(\d{1,15})-by-([1-9]\d{4,7})")


class Piece(NamedTuple):
    """Of the object that `ControlPlane.write` calls by `save` and `number`."""

    save: Annotated[str, Field(pattern=r"^[a-z0-9-]{1,100}$")]
    number: Annotated[int, Field(ge=0, lt=2**62)]
    size: Annotated[int, Field(ge=0, lt=10**15)]
    """The whole object's."""
    step: Annotated[int, Field(ge=MIN_PIECE_BYTES, le=MAX_PIECE_BYTES)]
    """The size of each piece but the last."""
    place: Annotated[int, Field(ge=0, lt=2**62)]

    @property
    def start(self) -> int:
        return self.place * self.step

    @property
    def length(self) -> int:
        return min(self.step, self.size - self.start)

    def keys(self, lone_key: str) -> tuple[str, str]:
        """The object's, and this piece's."""
        if self.size <= self.step:
            return lone_key, lone_key
        return (key := f"{lone_key}-{self.size}-by-{self.step}"), f"{key}.{self.place}"


def is_cut(key: str) -> bool:
    return bool(_CUT.fullmatch(key))


def spans(key: str, start: int, stop: int) -> Iterator[tuple[str, int, int]]:
    """A range of an object, as ranges of what is stored."""
    if not (cut := _CUT.fullmatch(key)):
        yield key, start, stop
        return
    stop, step = min(stop, int(cut[1])), int(cut[2])
    for offset in range(start - start % step, stop, step):
        yield f"{key}.{offset // step}", max(start - offset, 0), min(stop - offset, step)
