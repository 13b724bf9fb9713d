"""The folder of blocks that a worker's ranks share. It never grows past its limit, and changes no result."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from paceline.formats.files.ranged import ListedFile, RangedFiles
from paceline.locks import locked

HEADROOM = 0.05
"""A full cache frees this share of itself at once, so that it is seldom listed."""


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class BlockCache:
    """The entries that were used longest ago go first."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._entries, self._locks, self.limit = folder / "blocks", folder / "locks", limit
        for each in (self._entries, self._locks):
            each.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def making(self, key: str) -> Iterator[None]:
        """Held while an entry is looked for and made, so that the other ranks wait for it. Do not nest it."""
        with locked(self._locks / key[:3]):
            yield

    def get(self, key: str, mapped_up_to: int = 0) -> Any:
        """An Arrow buffer, or None. A larger entry is copied, as a mapped one keeps its room when it is dropped."""
        try:
            os.utime(path := self._entries / key)
            with (pa.memory_map if path.stat().st_size <= mapped_up_to else pa.OSFile)(str(path)) as file:
                return file.read_buffer()
        except FileNotFoundError:
            return None

    def put(self, key: str, data: Any) -> None:
        """It stores nothing if there is no room."""
        if len(data) > self.limit:
            return
        draft, ledger = self._locks / "draft", self._locks / "bytes"
        with locked(self._locks / "room"), suppress(OSError):
            try:
                # The ledger is raised before the entry is written, so a rank that is killed leaves it too high.
                ledger.touch()
                with ledger.open("r+") as file:  # written over, as ext4 flushes a file that was truncated
                    if (used := int(file.read() or self.limit)) + len(data) > self.limit:
                        used = self._shrink(min(self.limit - len(data), int(self.limit * (1 - HEADROOM))))
                    file.seek(0)
                    file.write(f"{used + len(data):20}")
                draft.write_bytes(data)
                draft.rename(self._entries / key)
            finally:
                draft.unlink(missing_ok=True)

    def drop(self, key: str) -> None:
        with locked(self._locks / "room"):
            (self._entries / key).unlink(missing_ok=True)

    def _shrink(self, most: int) -> int:
        found = sorted((each.stat().st_mtime_ns, each.stat().st_size, each.path) for each in os.scandir(self._entries))
        used = sum(size for _, size, _ in found)
        for _, size, path in found:
            if used <= most:
                break
            Path(path).unlink()
            used -= size
        return used


class HandedOn(RangedFiles):
    """Reads each range once for two uses: with `keeps` it leaves the bytes in the cache, and without it takes them."""

    def __init__(self, files: RangedFiles, keeps: bool) -> None:
        self.files, self._keeps = files, keeps
        self.listing, self.is_local = files.listing, files.is_local
        self.cache, self.cache_bytes = files.cache, files.cache_bytes
        self.blocks = BlockCache(files.cache, files.cache_bytes)

    def read(self, file: ListedFile, start: int, stop: int) -> bytes:
        key = key_of(self.listing.sha256, file.name, start, stop)
        if (kept := self.blocks.get(key)) is not None:
            if not self._keeps:
                self.blocks.drop(key)
            return bytes(kept)
        data = self.files.read(file, start, stop)
        if self._keeps:
            self.blocks.put(key, data)
        return data
