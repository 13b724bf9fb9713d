"""What every reader of users' files needs: errors that name the file, and streams with bounds."""

import bz2
import csv
import gzip
import io
import lzma
import os
import re
import struct
import tarfile
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

from paceline.errors import PacelineError

BLOCK_BYTES = 1 << 23
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]

Opener = Callable[[str], IO[bytes]]
"""Opens one of a dataset's files by its name."""

_DAMAGE = (
    ValueError,
    EOFError,
    SyntaxError,
    RuntimeError,
    csv.Error,
    tokenize.TokenError,
    struct.error,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    tarfile.TarError,
    gzip.BadGzipFile,
)


class DataError(PacelineError):
    """A file cannot be decoded, or its data cannot be used."""


class ExpansionError(DataError):
    """A file would grow out of all proportion if it were read."""


class TooLongError(ValueError):
    """A read was refused for its length."""


@contextmanager
def naming(file: str, *more: type[Exception], remedy: str = "") -> Iterator[None]:
    """Turn the errors of a damaged file into one that names it."""
    damage: tuple[type[Exception], ...] = (*_DAMAGE, *more)
    try:
        yield
    except damage as error:
        raise DataError(f"{file} cannot be read: {error}" + f". {remedy}" * bool(remedy)) from None
    except OSError as error:
        if error.args != ("Invalid data stream",):  # bz2 has no error of its own
            raise
        raise DataError(f"{file} cannot be read: its bzip2 data is damaged") from None


def peek(stream: IO[bytes]) -> bytes:
    stream.seek(0)
    start = stream.read(8)
    stream.seek(0)
    return start


def gunzipped(stream: IO[bytes]) -> IO[bytes]:
    """The stream's contents, if it is compressed with gzip, bzip2 or xz; else the stream itself."""
    if (start := peek(stream)).startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.GzipFile(fileobj=stream, mode="rb"))
    if re.match(rb"BZh[1-9]1AY&", start):
        return cast(IO[bytes], bz2.BZ2File(stream))
    return cast(IO[bytes], lzma.LZMAFile(stream)) if start.startswith(b"\xfd7zXZ\0") else stream


class _Bounded:
    def __init__(self, stream: IO[bytes], limit: int) -> None:
        self._stream = stream
        self._limit = limit
        self.seek, self.tell = stream.seek, stream.tell  # which a tar calls for each file

    def read(self, size: int = -1) -> bytes:
        if size > self._limit:
            raise TooLongError(f"its header, index or single value of {size:,} bytes is over {self._limit:,}")
        return self._stream.read(size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def bounded(stream: IO[bytes], limit: int = BLOCK_BYTES) -> IO[bytes]:
    """A stream that refuses one huge read, as a header that lies about its length or a zip's index would ask for."""
    return cast(IO[bytes], _Bounded(stream, limit))


class _Ranges(io.RawIOBase):
    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read = read
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._size, self._position + len(buffer))
        block = self._read(self._position, stop) if self._position < stop else b""
        buffer[: len(block)] = block
        self._position += len(block)
        return len(block)


def seekable(read: Callable[[int, int], bytes], size: int, buffer: int = 1 << 16) -> IO[bytes]:
    """A stream over `read(start, stop)`, which may give fewer bytes than it is asked for."""
    return io.BufferedReader(_Ranges(read, size), buffer)


def own_position(file: IO[bytes]) -> IO[bytes]:
    """An open file as a stream whose position is shared with no other, not even in a forked process."""
    descriptor = file.fileno()
    return seekable(lambda start, stop: os.pread(descriptor, stop - start, start), os.fstat(descriptor).st_size)
