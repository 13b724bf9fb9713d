"""The files of code folders. Each user's are stored once, by their hashes, however many folders have them."""

import hashlib
import os
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import IO

from pydantic import BaseModel, Field
from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from paceline.errors import ConflictError, PacelineError
from paceline.formats.files.code_folder import MAX_FILES, CodeEntry, Sha256, check_size
from paceline.formats.files.streams import seekable
from paceline.spec import SpecError
from paceline_control.storage import Storage
from paceline_control.store.contents import garbage
from paceline_control.store.models import CodeFile

MAX_LISTING_BYTES = 12 << 20


class CodeUpload(BaseModel):
    files: list[CodeEntry] = Field(min_length=1, max_length=MAX_FILES)
    sent: list[Sha256] = Field(max_length=MAX_FILES, description="The files in `contents`, in their order there.")

    def sizes(self) -> dict[str, int]:
        return {entry.sha256: entry.size for entry in self.files}

    def slices(self, contents: IO[bytes]) -> dict[str, IO[bytes]]:
        """A stream for each file that was sent, once it has matched its hash."""
        names, sizes, found, offset = {entry.name: entry.size for entry in self.files}, self.sizes(), {}, 0
        try:
            check_size(names)
        except PacelineError as error:
            raise SpecError({"file": str(error)}) from None
        if len(names) < len(self.files) or any(sizes[entry.sha256] != entry.size for entry in self.files):
            raise SpecError({"file": "the listing has one name twice, or one hash with two sizes"})
        for sha256 in self.sent:
            found[sha256] = stream = _slice(contents.fileno(), offset, size := sizes.get(sha256, 0))
            digest = hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]
            if sha256 not in sizes or (digest, stream.tell()) != (sha256, size):
                raise SpecError({"file": "a file does not match the listing; did it change while it was sent?"})
            offset += size
        return found


def _slice(descriptor: int, offset: int, size: int) -> IO[bytes]:
    return seekable(lambda start, stop: os.pread(descriptor, stop - start, offset + start), size, buffer=1 << 10)


def prefix_of(upload_id: str) -> str:
    return f"code/{upload_id}"


def put(storage: Storage, upload_id: str, streams: Mapping[str, IO[bytes]]) -> None:
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda sha256: storage.put(_key(upload_id, sha256), streams[sha256]), streams))


def _key(upload_id: str, sha256: str) -> str:
    return garbage.lone_key(prefix_of(upload_id), sha256)


def stored(session: Session, owner: str, hashes: Collection[str]) -> dict[str, CodeFile]:
    query = select(CodeFile).where(CodeFile.owner == owner, CodeFile.sha256.in_(hashes))
    return {each.sha256: each for each in session.scalars(query)}


def use(session: Session, owner: str, upload_id: str, upload: CodeUpload) -> int:
    """Count one more use of each file, and return the bytes of those that are new. The caller has the user's lock."""
    sizes, sent = upload.sizes(), set(upload.sent)
    known = stored(session, owner, sizes)
    if any(sizes[sha256] != file.size for sha256, file in known.items()) or sizes.keys() - known.keys() - sent:
        raise ConflictError("the service lacks a file that was not sent; send the folder again")
    _count(session, owner, known, +1)
    for sha256 in sent & known.keys():  # another upload has brought it meanwhile
        garbage.discard(session, garbage.folder_of(_key(upload_id, sha256)))
    new = sent - known.keys()
    session.add_all(
        CodeFile(owner=owner, sha256=each, key=_key(upload_id, each), size=sizes[each], uses=1) for each in new
    )
    return sum(sizes[each] for each in new)


def release(session: Session, owner: str, hashes: Collection[str]) -> None:
    """Count one use fewer, and discard the files that no folder has any more. The caller has the user's lock."""
    _count(session, owner, hashes, -1)
    unused = delete(CodeFile).where(CodeFile.owner == owner, CodeFile.uses <= 0).returning(CodeFile.key)
    for key in session.scalars(unused).all():
        garbage.discard(session, garbage.folder_of(key))


def _count(session: Session, owner: str, hashes: Collection[str], change: int) -> None:
    theirs = update(CodeFile).where(CodeFile.owner == owner, CodeFile.sha256.in_(list(hashes)))
    session.execute(theirs.values(uses=CodeFile.uses + change))
