"""Streams stored objects, alone or as a tar, with support for `Range`."""

import itertools
import re
import tarfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

from fastapi import HTTPException, Request, Response
from fastapi.responses import StreamingResponse

from paceline_control.storage import READ_BYTES, Storage

TAR = "application/x-tar"
_RANGE = re.compile(r"bytes=(?=.*[0-9])([0-9]{0,18})-([0-9]{0,18})", re.IGNORECASE)


class Stored(NamedTuple):
    key: str
    size: int
    offset: int = 0
    """Where it begins in its object, which may be a pack of small files."""
    version: str | None = None
    """That which a registered dataset's file must still have."""


Piece = bytes | Stored


def responses_of(media_type: str) -> dict[int | str, dict[str, Any]]:
    """What `download` answers, for the OpenAPI document."""
    content: dict[str, Any] = {"content": {media_type: {}}}
    return {200: content, 206: content | {"description": "The `Range`."}, 304: {"description": "The `ETag` matches."}}


def tar_of(
    files: Mapping[str, Piece], time: float, links: Mapping[str, str] | None = None, executable: Collection[str] = ()
) -> list[Piece]:
    """A tar's layout is known from its files' sizes, so any range of it can be served without making it."""
    pieces: list[Piece] = []
    for name, stored in files.items():
        member = tarfile.TarInfo(name)
        member.size, member.mtime, member.mode = _size(stored), int(time), 0o755 if name in executable else 0o644
        pieces += [member.tobuf(encoding="utf-8"), stored, bytes(-member.size % tarfile.BLOCKSIZE)]
    for name, target in (links or {}).items():
        member = tarfile.TarInfo(name)
        member.type, member.linkname, member.mtime = tarfile.SYMTYPE, target, int(time)
        pieces.append(member.tobuf(encoding="utf-8"))
    return [*pieces, bytes(2 * tarfile.BLOCKSIZE)]


def download(
    request: Request, storage: Storage, pieces: Sequence[Piece], name: str, tag: str, media_type: str
) -> Response:
    size, etag = sum(map(_size, pieces)), f'"{tag}"'
    headers = {"ETag": etag, "Accept-Ranges": "bytes", "Content-Disposition": _attachment(name)}
    if etag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    wanted = (
        _RANGE.fullmatch(request.headers.get("range", "")) if request.headers.get("if-range", etag) == etag else None
    )
    start, stop = _span(wanted[1], wanted[2], size) if wanted else (0, size)
    headers["Content-Length"] = str(stop - start)
    if wanted:
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
    blocks = _read(storage, pieces, start, stop)
    # Read up to the first stored block now, while a failure can still be answered with a status.
    first = list(itertools.islice(blocks, 2))
    return StreamingResponse(_gathered(itertools.chain(first, blocks)), 206 if wanted else 200, headers, media_type)


def _attachment(path: str) -> str:
    """As RFC 6266 has it: a plain name for any client, and the true one for those that read UTF-8."""
    name = path.rpartition("/")[2]
    plain = re.sub(r"[^\w .+-]", "_", name, flags=re.ASCII)
    return f'attachment; filename="{plain}"' + ("" if plain == name else f"; filename*=UTF-8''{quote(name, safe='')}")


def _size(piece: Piece) -> int:
    return piece.size if isinstance(piece, Stored) else len(piece)


def _span(first: str, last: str, size: int) -> tuple[int, int]:
    if first:
        start, stop = int(first), min(size, int(last) + 1) if last else size
    else:
        start, stop = max(0, size - int(last)), size
    if start >= stop:
        raise HTTPException(416, f"the file has {size} bytes", {"Content-Range": f"bytes */{size}"})
    return start, stop


def _read(storage: Storage, pieces: Sequence[Piece], start: int, stop: int) -> Iterator[bytes]:
    """Small files that follow each other in one object are read in one request."""
    ends: dict[str, int] = {}
    for each in (piece for piece in pieces if isinstance(piece, Stored)):
        ends[each.key] = max(ends.get(each.key, 0), each.offset + each.size)
    key, first, held = "", 0, b""
    for piece in pieces:
        low, high = max(start, 0), min(stop, _size(piece))
        start, stop = start - _size(piece), stop - _size(piece)
        if low >= high:
            continue
        if not isinstance(piece, Stored):
            yield piece[low:high]
        elif ends[piece.key] > READ_BYTES:
            yield from storage.read(piece.key, piece.offset + low, piece.offset + high, piece.version)
        else:
            if piece.key != key or piece.offset + low < first:
                key, first = piece.key, piece.offset + low
                held = b"".join(storage.read(key, first, ends[key], piece.version))
            yield held[piece.offset + low - first : piece.offset + high - first]


def _gathered(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Each block costs the response a turn in a thread, which takes longer than a small file does."""
    waiting = b""
    for block in blocks:
        if len(waiting := waiting + block) >= 1 << 16:
            yield waiting
            waiting = b""
    yield waiting
