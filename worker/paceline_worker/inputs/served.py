"""A dataset as a rank has it. A streamed one comes from a folder that the rank sees, or else from its worker."""

import os
import socket
import time
from collections import defaultdict, deque
from contextlib import suppress
from functools import partial
from typing import IO

from paceline.formats.files.folders import read_version
from paceline.formats.files.ranged import FileListing, ListedFile, RangedFiles, as_listed
from paceline.formats.files.streams import DataError
from paceline.formats.files.zipped import ZipRanges
from paceline.plane.interface import MAX_INDEX_BYTES
from paceline_worker.attempt.ranges import in_ranges
from paceline_worker.inputs.serving import receive_words, send_frame, short_address
from paceline_worker.workload import StreamedInput

INDEXING_SECONDS = 0.2


class ServedFiles(RangedFiles):
    def __init__(self, streamed: StreamedInput) -> None:
        self.listing, self.is_local = FileListing(streamed.listing.read_bytes()), bool(streamed.folder)
        self.cache, self.cache_bytes = streamed.cache, streamed.cache_bytes
        self._streamed, self._told_at = streamed, 0.0
        self._read = ZipRanges(partial(self._range, streamed.zip)).read if streamed.zip else self._range
        self._idle: dict[int, deque[tuple[socket.socket, IO[bytes]]]] = defaultdict(deque)
        """Connections, by process, as a forked one must not use its parent's."""

    def read(self, file: ListedFile, start: int, stop: int) -> bytes:
        return self._read(file, start, stop) if start < (stop := min(stop, file.size)) else b""

    def _range(self, file: ListedFile, start: int, stop: int) -> bytes:
        if self._streamed.folder:
            with as_listed(path := f"{self._streamed.folder}/{file.name}"):
                return read_version(path, file.version, start, stop)
        return b"".join(
            in_ranges(lambda *span: self._ask("read", file.name, *(int(start + at) for at in span)), stop - start)
        )

    def stored_index(self, key: str) -> bytes | None:
        return self._ask("stored_index", key) or None

    def store_index(self, key: str, index: bytes) -> None:
        if 0 < len(index) <= MAX_INDEX_BYTES:
            self._ask("store_index", key, payload=index)

    def indexing(self, done: int, total: int) -> None:
        if (clock := time.monotonic()) > self._told_at + INDEXING_SECONDS or done >= total:
            self._told_at = clock
            self._ask("indexing", int(done), int(total))

    def _ask(self, *request: object, payload: bytes = b"") -> bytes:
        peer, stream = connection = self._connection()
        send_frame(peer, self._streamed.field, *request, payload=payload)
        kind, size = receive_words(stream)
        if len(answer := stream.read(size)) < size:
            raise ConnectionError("the worker broke off its answer")
        self._idle[os.getpid()].append(connection)
        if kind != "ok":
            raise (DataError if kind == "data" else OSError)(os.fsdecode(answer))
        return answer

    def _connection(self) -> tuple[socket.socket, IO[bytes]]:
        with suppress(IndexError):
            return self._idle[os.getpid()].pop()
        with short_address(self._streamed.socket) as address:
            (peer := socket.socket(socket.AF_UNIX)).connect(address)
        return peer, peer.makefile("rb")
