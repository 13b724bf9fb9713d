"""Objects in a folder or in S3, moved in bounded memory."""

import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import IO
from urllib.parse import unquote, urlsplit

import obstore
from obstore.exceptions import BaseError
from obstore.store import LocalStore, S3Store

from paceline.errors import NotFoundError, PacelineError
from paceline.formats.streams import BLOCK_BYTES, seekable

MAX_PARTS = 10_000  # S3's limit for one object
READ_BYTES = 1 << 22
"""The allocator keeps a block for each thread that has read one, so larger ones swell the API."""


class StorageError(PacelineError):
    """The object store did not answer, or refused. Trying again later may work."""


class MissingObjectError(NotFoundError):
    """The object store answered, and has no such object."""


@contextmanager
def _translated(key: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise MissingObjectError(f"the object store has no {key}") from None
    except (BaseError, OSError) as error:
        raise StorageError(f"the object store failed: {str(error).splitlines()[0]}") from error


class Storage:
    def __init__(self, url: str, *, create: bool = True) -> None:
        parts = urlsplit(url)
        self._folder: Path | None = None
        self._store: LocalStore | S3Store
        if parts.scheme == "file" and parts.netloc in ("", "localhost"):
            self._folder = Path(unquote(parts.path))
            if not (create or self._folder.is_dir()):
                raise MissingObjectError(f"there is no folder {self._folder}")
            self._store = LocalStore(self._folder, mkdir=True)
        elif parts.scheme == "s3":
            # Callers decide how long to go on trying, so obstore gives up early.
            self._store = S3Store.from_url(
                url,
                client_options={"allow_http": True, "connect_timeout": "3s", "timeout": "60s"},
                retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=5)},
            )
        else:
            raise PacelineError("PACELINE_STORAGE_URL must be file:///folder or s3://bucket/prefix")

    def put(self, key: str, file: IO[bytes]) -> None:
        """Store a file durably. The object appears whole or not at all."""
        part = max(BLOCK_BYTES, file.seek(0, os.SEEK_END) // MAX_PARTS + 1)
        file.seek(0)
        try:
            with _translated(key):
                obstore.put(self._store, key, file, chunk_size=part, max_concurrency=2)
                self._sync(key)
        except MissingObjectError:
            raise StorageError("the object store's bucket or folder does not exist") from None

    def _sync(self, key: str) -> None:
        # obstore renames a local file into place, but leaves it in the page cache.
        if self._folder:
            for name in (Path(key), *Path(key).parents):
                descriptor = os.open(self._folder / name, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def size(self, key: str) -> int:
        with _translated(key):
            return obstore.head(self._store, key)["size"]

    def read(self, key: str, start: int, stop: int) -> Iterator[bytes]:
        """Bytes `start` to `stop`. Each block is its own request, so a slow reader meets no timeout."""
        for offset in range(start, stop, READ_BYTES):
            with _translated(key):
                block = obstore.get_range(self._store, key, start=offset, end=min(stop, offset + READ_BYTES))
            yield bytes(block)

    def open(self, key: str) -> IO[bytes]:
        """An object as a file in which one can seek."""
        return seekable(lambda start, stop: next(self.read(key, start, stop)), self.size(key), buffer=1 << 20)

    def keys(self) -> Iterator[str]:
        with _translated(""):
            for batch in obstore.list(self._store):
                yield from (each["path"] for each in batch)

    def folders(self, prefix: str) -> list[str]:
        """The prefixes directly below `prefix`."""
        with _translated(prefix):
            return list(obstore.list_with_delimiter(self._store, prefix)["common_prefixes"])

    def delete(self, prefix: str) -> None:
        """Remove every object below `prefix`."""
        with suppress(MissingObjectError), _translated(prefix):
            if self._folder:  # this also takes half-written files, which obstore does not list
                shutil.rmtree(self._folder / prefix)
            else:
                for batch in obstore.list(self._store, prefix):
                    obstore.delete(self._store, [each["path"] for each in batch])

    def check(self) -> None:
        try:
            self.folders("ready")
        except StorageError:  # SeaweedFS makes a bucket at the first write to it
            self.put("ready", io.BytesIO())
