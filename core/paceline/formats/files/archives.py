"""Zips and tars as people make them, and trees of files. No name in one ever leads outside its folder."""

import os
import re
import shutil
import tarfile
import unicodedata
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Self, cast

from paceline.formats.files.streams import BLOCK_BYTES, DataError, bounded
from paceline.formats.limits import Limits

ZIP = b"PK\x03\x04"
"""How a zip begins."""

_JUNK = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini"}
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "validation")
_UTF8_FLAG = 0x800
_INDEX_BYTES_AN_ENTRY = 300
_PLAIN_HEADER = re.compile(rb"(.{100}).{24}([0-7]{11})[\0 ].{12}([0-7]{6})\0 0.{188}\0.{166}", re.DOTALL)
"""The name, size and checksum in the header of a regular file whose name has no prefix."""


def is_junk(name: str) -> bool:
    """What operating systems and notebooks leave in a folder."""
    return name.startswith(".") or "/." in name or not _JUNK.isdisjoint(name.lower().split("/"))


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
        if clean := _clean(name):
            found[clean] = entry
    return found


def _clean(name: str) -> str | None:
    """An entry's relative name, or None for a folder and for junk."""
    name = unicodedata.normalize("NFC", name).replace("\\", "/")
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise ValueError(f'the name "{name}" leads outside it')
    return clean if parts and not name.endswith("/") and not is_junk(clean := "/".join(parts)) else None


def is_tar(stream: IO[bytes]) -> bool:
    """`stream` is not compressed."""
    stream.seek(0)
    start = stream.read(265)
    stream.seek(0)
    return start[257:] in (b"ustar\x0000", b"ustar  \0")


class _Header(tarfile.TarInfo):
    """Of a plain file it reads only the name and the size. All the fields take a third as long as a small JPEG."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        plain = _PLAIN_HEADER.fullmatch(buf)
        if not plain or int(plain[3], 8) != sum(buf[:148] + b" " * 8 + buf[156:].replace(b"\0", b"")):
            return super().frombuf(buf, encoding, errors)
        header = cls(plain[1].partition(b"\0")[0].decode(encoding, errors))
        header.size = int(plain[2], 8)
        return header


def tar_entries(stream: IO[bytes], limits: Limits) -> Iterator[tuple[str, tarfile.TarInfo, tarfile.TarFile]]:
    """The files that matter, in the tar's own order."""
    size = 0
    with tarfile.open(fileobj=bounded(stream), mode="r:", tarinfo=_Header, errors="backslashreplace") as archive:
        for count, entry in enumerate(iter(archive.next, None), start=1):
            archive.members.clear()  # type: ignore[attr-defined]  # or it would keep every header
            if count > limits.max_files:
                raise ValueError(f"it has more entries than PACELINE_MAX_FILES, which is {limits.max_files:,}")
            if (size := size + entry.size) > limits.max_expanded_bytes:
                raise ValueError(f"it expands past PACELINE_MAX_EXPANDED_BYTES, which is {limits.max_expanded_bytes:,}")
            if not entry.isdir() and (name := _clean(entry.name)):
                if not entry.isfile():
                    raise ValueError(f'"{name}" is a link or a device; pack it with tar -h --hard-dereference')
                yield name, entry, archive
        stream.seek(archive.offset)
        if stream.read(tarfile.BLOCKSIZE).strip(b"\0"):  # tarfile takes a damaged header for the end
            raise ValueError(f"it is damaged or cut short after {archive.offset:,} bytes; copy it again")


def tar_members(stream: IO[bytes], limits: Limits) -> Iterator[tuple[str, IO[bytes]]]:
    """Each can be read until the next is asked for."""
    return ((name, cast(IO[bytes], tar.extractfile(entry))) for name, entry, tar in tar_entries(stream, limits))


def tar_to_zip(stream: IO[bytes], target: Path, limits: Limits, alive: Callable[[], None]) -> None:
    """Unlike a compressed tar, a zip can be read in any order."""
    with zipfile.ZipFile(target, "w") as archive, warnings.catch_warnings(action="ignore"):  # of two, the later counts
        for name, source in tar_members(stream, limits):
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as copy:
                shutil.copyfileobj(source, copy)
            alive()


def split_named(name: str) -> str | None:
    """Which split a file or a folder is named after, as `seg_train` and `testSet.csv` are."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return next((_SPLITS[bare] for word in words if (bare := word.removesuffix("set")) in _SPLITS), None)


def in_order(names: Iterable[str]) -> list[str]:
    """With part-2 before part-10."""
    return sorted(names, key=lambda name: [it.zfill(20) if it.isdigit() else it for it in re.split(r"(\d+)", name)])


def refuse_several_splits(files: Collection[str], whole: str) -> None:
    wrapper = wrapper_of(files)
    if len(splits := {split_named(name.removeprefix(wrapper)): name for name in files}) > 1:
        raise DataError(
            f"{' and '.join(splits.values())} are not parts of one {whole}; make each a dataset, "
            "for data.train and data.validation or data.test"
        )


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
