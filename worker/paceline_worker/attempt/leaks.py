"""Looks for a job's secrets in the files of its checkpoints."""

import gzip
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import IO
from urllib.parse import quote, quote_plus

BLOCK_BYTES = 1 << 22
MAX_EXPANDED_BYTES = 1 << 28
"""So much is read of what a compressed file holds."""
TELLING_CHARACTERS = 16
"""A line of a secret counts by itself from this length."""


class SecretFinder:
    def __init__(self, secrets: Mapping[str, str]) -> None:
        self._names = {form: name for name, value in secrets.items() for form in _forms(value)}
        self._overlap = max(map(len, self._names), default=1)
        self._has_secrets = bool(secrets)

    def __bool__(self) -> bool:
        return self._has_secrets

    def in_bytes(self, data: bytes) -> str | None:
        """The name of a secret that is there."""
        return next((name for form, name in self._names.items() if form in data), None)

    def in_file(self, file: IO[bytes]) -> str | None:
        if found := self._in_stream(file):
            return found
        left = MAX_EXPANDED_BYTES
        with suppress(OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):  # it is damaged
            for stream in _compressed(file):
                if (found := self._in_stream(stream, left)) or (left := left - stream.tell()) <= 0:
                    break
        return found

    def _in_stream(self, stream: IO[bytes], limit: float = float("inf")) -> str | None:
        tail = b""
        while stream.tell() < limit and (block := stream.read(BLOCK_BYTES)):
            if found := self.in_bytes(block := tail + block):
                return found
            tail = block[-self._overlap :]
        return None


def _forms(secret: str) -> set[bytes]:
    """As it is, and as Python, JSON, YAML and URLs write it."""
    secret = secret.strip()
    forms = {secret, repr(secret)[1:-1], secret.replace("'", "''"), quote(secret), quote_plus(secret)}
    forms |= {json.dumps(secret, ensure_ascii=escaped)[1:-1] for escaped in (True, False)}
    forms |= {line.strip() for line in secret.splitlines() if len(line.strip()) >= TELLING_CHARACTERS}
    return {form.encode() for form in forms if form}


def _compressed(file: IO[bytes]) -> Iterator[IO[bytes]]:
    file.seek(0)
    start = file.read(4)
    file.seek(0)
    if start.startswith(b"\x1f\x8b"):
        with gzip.open(file) as unzipped:
            yield unzipped  # type: ignore[misc]
    elif start == b"PK\x03\x04":
        with zipfile.ZipFile(file) as archive:
            for entry in (each for each in archive.infolist() if each.compress_type == zipfile.ZIP_DEFLATED):
                with archive.open(entry) as member:
                    yield member
