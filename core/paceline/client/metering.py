"""Tells the client's user how far a long transfer has come."""

import io
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

OnProgress = Callable[[str, int, int], None]
"""Gets what is being done, the bytes that are done, and their total. The last call has both alike."""


class ByteCount:
    def __init__(self, tell: OnProgress | None, what: str, total: int) -> None:
        self._tell, self._what, self._done, self._total = tell, what, 0, total

    def add(self, count: int) -> None:
        """A zip's or a tar's headers would take the count past the size of its files."""
        before, self._done = self._done, min(self._done + count, self._total)
        if self._tell and self._done > before:
            self._tell(self._what, self._done, self._total)

    def blocks(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            self.add(len(block))
            yield block


class CountedFile(io.FileIO):
    def __init__(self, path: Path, mode: str, count: ByteCount) -> None:
        super().__init__(path, mode)
        self._count = count

    def read(self, size: int | None = -1) -> bytes:
        self._count.add(len(data := super().read(size)))
        return data

    def readinto(self, buffer: Any) -> int:
        self._count.add(size := super().readinto(buffer))
        return size

    def write(self, data: Any) -> int:
        self._count.add(size := super().write(data))
        return size
