"""Zips as people make them, and trees of files. No name in one ever leads outside its folder."""

import os
import shutil
import unicodedata
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from paceline.formats.limits import Limits
from paceline.formats.streams import BLOCK_BYTES, DataError, bounded

ZIP = b"PK\x03\x04"
"""How a zip begins."""

_JUNK = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini")
_UTF8_FLAG = 0x800
_INDEX_BYTES_AN_ENTRY = 300


def is_junk(name: str) -> bool:
    """What operating systems and notebooks leave in a folder."""
    return any(part.startswith(".") or part.lower() in _JUNK for part in name.split("/"))


def check_name(name: str) -> None:
    """Refuse a file whose name, as the file system gave it, is not UTF-8."""
    if (shown := os.fsencode(name).decode(errors="backslashreplace")) != name:
        raise DataError(f'the name of the file "{shown}" is not UTF-8; rename it')


def open_zip(stream: IO[bytes], limits: Limits) -> zipfile.ZipFile:
    return zipfile.ZipFile(bounded(stream, max(BLOCK_BYTES, limits.max_files * _INDEX_BYTES_AN_ENTRY)))


def members(archive: zipfile.ZipFile, limits: Limits) -> dict[str, zipfile.ZipInfo]:
    """The files that matter, by a clean relative name."""
    entries = archive.infolist()
    if len(entries) > limits.max_files:
        raise ValueError(f"it has {len(entries):,} entries, and PACELINE_MAX_FILES is {limits.max_files:,}")
    if (size := sum(entry.file_size for entry in entries)) > limits.max_expanded_bytes:
        raise ValueError(
            f"it expands to {size:,} bytes, and PACELINE_MAX_EXPANDED_BYTES is {limits.max_expanded_bytes:,}"
        )
    found = {}
    for entry in entries:
        name = entry.filename
        if not entry.flag_bits & _UTF8_FLAG:
            with suppress(UnicodeError):  # macOS and Info-ZIP write UTF-8 without saying so
                name = name.encode("cp437").decode()
        name = unicodedata.normalize("NFC", name).replace("\\", "/")
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if ".." in parts:
            raise ValueError(f'the name "{name}" leads outside it')
        if parts and not name.endswith("/") and not is_junk(clean := "/".join(parts)):
            found[clean] = entry
    return found


def wrapper_of(names: Iterable[str]) -> str:
    """The folders that all the names are in, with a closing slash; empty if there are none."""
    shared = os.path.commonprefix(list(names))  # noqa: RUF071 - it is cut back to a slash
    return shared[: shared.rfind("/") + 1]


def write_zip(files: Mapping[str, Path], file: IO[bytes]) -> None:
    """The same files always give the same bytes, so a server that has them is not sent them again."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, path in sorted(files.items()):
            check_name(name)
            entry = zipfile.ZipInfo(name)
            entry.file_size = path.stat().st_size
            with path.open("rb") as source, archive.open(entry, "w") as target:
                shutil.copyfileobj(source, target)
