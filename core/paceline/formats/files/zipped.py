"""Reads the files in a zip by range, with no unpacking. A folder is uploaded as a zip, and can so be streamed."""

import struct
import zipfile
import zlib
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import IO

from paceline.formats.files.archives import members, open_zip
from paceline.formats.files.ranged import FileListing, ListedFile
from paceline.formats.files.streams import DataError, naming
from paceline.formats.limits import Limits

MAX_COMPRESSED_BYTES = 64 << 20
"""Of a file that the zip has compressed, since any range of it takes all of it."""
_SMALL_BYTES = 1 << 20
_HEADER = struct.Struct("<26xHH")
"""Ends with the lengths of the name and of the extra field, which the file's bytes follow."""


def is_lone_zip(names: Collection[str]) -> bool:
    return len(names) == 1 and next(iter(names)).lower().endswith(".zip")


def has_ranges(entry: zipfile.ZipInfo) -> bool:
    is_small = entry.compress_type == zipfile.ZIP_DEFLATED and entry.file_size <= MAX_COMPRESSED_BYTES
    is_encrypted = entry.flag_bits & 1
    return (is_small or entry.compress_type == zipfile.ZIP_STORED) and not is_encrypted


def list_members(name: str, stream: IO[bytes], limits: Limits) -> FileListing:
    """Each file's version says where it lies in the zip."""
    with naming(name):
        entries = members(archive := open_zip(stream, limits), limits)
    starts = sorted(entry.header_offset for entry in archive.infolist())
    ends = dict(zip(starts, [*starts[1:], archive.start_dir], strict=True))
    for file, entry in entries.items():
        if not has_ranges(entry):
            raise DataError(f"{file} cannot be streamed as {name} has packed it; upload the folder, and not a zip")
    return FileListing.of(
        ListedFile(file, e.file_size, f"{e.header_offset} {ends[e.header_offset]} {e.compress_type} {e.CRC}")
        for file, e in entries.items()
    )


class ZipRanges:
    def __init__(self, read: Callable[[int, int], bytes]) -> None:
        """`read` gives a range of the zip."""
        self._read = read
        self._header = lru_cache(4096)(lambda offset: read(offset, offset + _HEADER.size))

    def read(self, file: ListedFile, start: int, stop: int) -> bytes:
        offset, end, method, crc = map(int, file.version.split())
        with naming(file.name):
            if method == zipfile.ZIP_STORED and file.size > _SMALL_BYTES:
                first = offset + _header_bytes(self._header(offset))
                return self._read(first + start, first + stop)
            entry = self._read(offset, min(end, offset + 2 * file.size + _SMALL_BYTES))
            data = entry[_header_bytes(entry) :]
            if method == zipfile.ZIP_DEFLATED:
                data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, file.size + 1)
            if zlib.crc32(data := data[: file.size]) != crc:
                raise ValueError("it fails its CRC")
            return data[start:stop]


def _header_bytes(entry: bytes) -> int:
    return _HEADER.size + int(sum(_HEADER.unpack_from(entry)))
