"""Objects in a folder or in S3, moved in bounded memory."""

import errno
import io
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import IO, Literal
from urllib.parse import unquote, urlsplit

import obstore
from obstore.exceptions import BaseError, InvalidPathError, PermissionDeniedError, PreconditionError
from obstore.store import S3Store

from paceline.errors import NO_ROOM, ChangedObjectError, MissingObjectError, OutageError, PacelineError
from paceline.formats.files.folders import read_version, walk
from paceline.formats.files.ranged import ListedFile
from paceline.formats.files.streams import BLOCK_BYTES, seekable
from paceline.machine import free_disk
from paceline.plane import pieces

MAX_PARTS = 10_000  # S3's limit for one object
READ_BYTES = 1 << 22
"""The allocator keeps a block for each thread that has read one, so larger ones swell the API."""


class StorageError(OutageError):
    """The object store did not answer, or refused."""


class StorageFullError(StorageError):
    """The file system is full, or allows no file of this size. `errno` says which."""

    def __init__(self, code: int) -> None:
        super().__init__(f"the object store cannot take this file: {os.strerror(code)}")
        self.errno = code


class UnreachableObjectError(StorageError):
    """The object store works, but a permission or an object's name keeps us from that object."""


@contextmanager
def _translated(key: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise MissingObjectError(f"the object store has no {key}") from None
    except (PermissionError, PermissionDeniedError) as error:
        name = getattr(error, "filename", None) or key or "its list of objects"
        raise UnreachableObjectError(f"permission is denied for {name}") from error
    except (InvalidPathError, ValueError) as error:
        name = found[0] if (found := re.search(r'(?s)(?<=Path )".*?"', str(error))) else f'"{key}"'
        fault = 'has "//", "." or ".." as a step, or a control character'
        raise UnreachableObjectError(f"the key {name} {fault}; rename or remove that object") from error
    except (BaseError, OSError) as error:
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            raise StorageFullError(error.errno) from error
        raise StorageError(f"the object store failed: {str(error).splitlines()[0]}") from error


class _Folder:
    """Plain file operations, as obstore hides their error numbers and cannot list every name."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def put(self, key: str, file: IO[bytes]) -> None:
        if key.startswith("/") or ".." in key.split("/"):
            raise ValueError(key)
        (path := self._path / key).parent.mkdir(parents=True, exist_ok=True)
        if file.seek(0, os.SEEK_END) > free_disk(self._path):
            raise OSError(errno.ENOSPC, "only the database may use the disk's reserve")
        file.seek(0)
        draft = path.with_name(f".draft-{secrets.token_hex(8)}")
        try:
            with draft.open("wb") as target:
                shutil.copyfileobj(file, target, 1 << 20)
                target.flush()
                os.fsync(target.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        for folder in Path(key).parents:
            descriptor = os.open(self._path / folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def is_full(self) -> bool:
        return self._path.exists() and free_disk(self._path) < 0

    def size(self, key: str) -> int:
        return (self._path / key).stat().st_size

    def sizes(self, prefix: str) -> dict[str, int]:
        return {f"{prefix}/{path.name}": path.stat().st_size for path in (self._path / prefix).glob("[!.]*")}

    def read(self, key: str, start: int, stop: int, version: str | None) -> bytes:
        if version:
            try:
                return read_version(str(self._path / key), version, start, stop)
            except (NotADirectoryError, PermissionError):  # no outage, which would be waited out
                raise FileNotFoundError from None
        with (self._path / key).open("rb") as file:
            return os.pread(file.fileno(), stop - start, start)

    def files(self, skip: Callable[[str], bool]) -> Iterator[ListedFile]:
        return map(ListedFile._make, walk(self._path, skip))

    def folders(self, prefix: str) -> list[str]:
        if not (self._path / prefix).is_dir():
            return []
        return [f"{prefix}/{path.name}" for path in (self._path / prefix).iterdir() if path.is_dir()]

    def delete(self, prefix: str) -> None:
        shutil.rmtree(self._path / prefix, ignore_errors=True)  # all that can go, before what cannot is reported
        shutil.rmtree(self._path / prefix)


def _tag(e_tag: str | None) -> str:
    """As `If-Match` takes it. Some stores list it without its quotes."""
    return '"{}"'.format((e_tag or "").strip('"'))


class _Bucket:
    def __init__(self, url: str) -> None:
        # Callers decide how long to go on trying, so obstore gives up early.
        self._store = S3Store.from_url(
            url,
            client_options={"allow_http": True, "connect_timeout": "3s", "timeout": "60s"},
            retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=5)},
        )

    def put(self, key: str, file: IO[bytes]) -> None:
        part = max(BLOCK_BYTES, file.seek(0, os.SEEK_END) // MAX_PARTS + 1)
        file.seek(0)
        obstore.put(self._store, key, file, chunk_size=part, max_concurrency=2)

    def size(self, key: str) -> int:
        return obstore.head(self._store, key)["size"]

    def sizes(self, prefix: str) -> dict[str, int]:
        return {each["path"]: each["size"] for batch in obstore.list(self._store, prefix) for each in batch}

    def link(self, method: Literal["GET", "PUT"], key: str, seconds: float) -> str:
        return obstore.sign(self._store, method, key, timedelta(seconds=seconds))

    def read(self, key: str, start: int, stop: int, version: str | None) -> bytes:
        if not version:
            return bytes(obstore.get_range(self._store, key, start=start, end=stop))
        with suppress(PreconditionError):
            answer = obstore.get(self._store, key, options={"range": (start, stop), "if_match": version})
            if _tag(answer.meta["e_tag"]) == version:  # a store may ignore the condition
                return bytes(answer.bytes())
        self.size(key)  # some stores fail the condition also for an object that is gone
        raise ChangedObjectError(f"{key} has changed")

    def files(self, skip: Callable[[str], bool]) -> Iterator[ListedFile]:
        for batch in obstore.list(self._store, chunk_size=1000):
            for each in batch:
                if each["path"] and not skip(each["path"]) and self._is_file(each["path"], each["size"]):
                    yield ListedFile(each["path"], each["size"], _tag(each["e_tag"]))

    def _is_file(self, key: str, size: int) -> bool:
        """A folder's marker is an empty object. It is listed without its closing slash, and no object has that key."""
        try:
            return bool(size) or self.size(key) == 0
        except FileNotFoundError:
            return False

    def folders(self, prefix: str) -> list[str]:
        return list(obstore.list_with_delimiter(self._store, prefix)["common_prefixes"])

    def delete(self, prefix: str) -> None:
        for batch in obstore.list(self._store, prefix):
            obstore.delete(self._store, [each["path"] for each in batch])


class Storage:
    def __init__(self, url: str, *, create: bool = True) -> None:
        """Without `create` it is a user's, where no key has a special meaning."""
        parts, self._is_ours = urlsplit(url), create
        self._backend: _Folder | _Bucket
        if parts.scheme == "file" and parts.netloc in ("", "localhost"):
            folder = Path(unquote(parts.path, errors="surrogateescape"))
            if create:
                folder.mkdir(parents=True, exist_ok=True)
            if not os.path.isdir(folder):  # noqa: PTH112 - Path's raises for a name that is too long
                raise MissingObjectError(f"there is no folder {folder}")
            self._backend = _Folder(folder)
        elif parts.scheme == "s3":
            self._backend = _Bucket(url)
        else:
            raise PacelineError("PACELINE_STORAGE_URL must be file:///folder or s3://bucket/prefix")

    def put(self, key: str, file: IO[bytes]) -> None:
        """Store a file durably. The object appears whole or not at all."""
        file.seek(0)
        try:
            with _translated(key):
                self._backend.put(key, file)
        except MissingObjectError:
            raise StorageError("the object store's bucket or folder does not exist") from None

    def size(self, key: str) -> int:
        with _translated(key):
            if not (self._is_ours and pieces.is_cut(key)):
                return self._backend.size(key)
            stored = self._backend.sizes(key.rpartition("/")[0])
            if not (sizes := [size for each, size in stored.items() if each.startswith(f"{key}.")]):
                raise FileNotFoundError
            return sum(sizes)

    def link(self, method: Literal["GET", "PUT"], key: str, seconds: float) -> str | None:
        """A presigned URL. A folder has none."""
        with _translated(key):
            return self._backend.link(method, key, seconds) if isinstance(self._backend, _Bucket) else None

    def read(self, key: str, start: int, stop: int, version: str | None = None) -> Iterator[bytes]:
        """Bytes `start` to `stop`. Each block is its own request, so a slow reader meets no timeout.

        Raises ChangedObjectError if the object no longer has the `version` that `files` gave.
        """
        for stored, first, last in pieces.spans(key, start, stop) if self._is_ours else [(key, start, stop)]:
            for offset in range(first, last, READ_BYTES):
                with _translated(stored):
                    block = self._backend.read(stored, offset, min(last, offset + READ_BYTES), version)
                yield block

    def open(self, key: str) -> IO[bytes]:
        """An object as a file in which one can seek."""
        return seekable(lambda start, stop: next(self.read(key, start, stop)), self.size(key), buffer=1 << 20)

    def files(self, skip: Callable[[str], bool] = lambda _: False) -> Iterator[ListedFile]:
        """Every object, in no order, but for the files and folders that `skip` picks."""
        with _translated(""):
            yield from self._backend.files(skip)

    def folders(self, prefix: str) -> list[str]:
        """The prefixes directly below `prefix`."""
        with _translated(prefix):
            return self._backend.folders(prefix)

    def delete(self, prefix: str) -> None:
        """Remove every object below `prefix`."""
        with suppress(MissingObjectError), _translated(prefix):
            self._backend.delete(prefix)

    def is_full(self) -> bool:
        return isinstance(self._backend, _Folder) and self._backend.is_full()

    def check(self) -> None:
        try:
            self.folders("ready")
        except StorageError:  # SeaweedFS makes a bucket at the first write to it
            self.put("ready", io.BytesIO())
