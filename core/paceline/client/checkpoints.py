"""Unpacks a checkpoint's archive as it arrives. No file reaches the folder until all have matched their hashes."""

import hashlib
import io
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paceline.client.transport import Json
from paceline.formats.checkpoint import MANIFEST, CheckpointError
from paceline.formats.replacing import check_replaceable, put

BLOCK_BYTES = 1 << 16


def receive(checkpoint: Json, archive: Iterator[bytes], folder: Path, force: bool = False) -> None:
    # The manifest goes last, as it vouches for the others.
    targets = {name: _target(folder, name) for name in sorted(checkpoint["files"], key=lambda name: name == MANIFEST)}
    coming = {targets[name]: file["sha256"] for name, file in checkpoint["files"].items()}
    if not force:
        check_replaceable(coming)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".download-") as scratch:
        drafts = {name: Path(scratch, str(number)) for number, name in enumerate(targets)}
        try:
            hashes = dict(_unpack(archive, drafts))
        except tarfile.TarError as error:
            raise CheckpointError(f"{checkpoint['id']} arrived damaged: {error}") from None
        for name, file in checkpoint["files"].items():
            if hashes.get(name) != file["sha256"]:
                raise CheckpointError(f"{name} of {checkpoint['id']} arrived damaged: its SHA-256 does not match")
        put({target: drafts[name] for name, target in targets.items()}, coming)


def _target(folder: Path, name: str) -> Path:
    target = folder / name
    if not target.parent.resolve().is_relative_to(folder.resolve()):
        raise CheckpointError(f'the checkpoint\'s file "{name}" would be written outside {folder}')
    if target.is_dir() or any(parent.is_file() for parent in target.parents):
        raise CheckpointError(f"a folder or a file is in the way of {target}; download to another folder")
    return target


def _unpack(archive: Iterator[bytes], drafts: dict[str, Path]) -> Iterator[tuple[str, str]]:
    """The name and the SHA-256 of each file that has been written."""
    with tarfile.open(fileobj=io.BufferedReader(_BlockReader(archive)), mode="r|", bufsize=BLOCK_BYTES) as tar:
        for member in tar:
            if member.name in drafts and member.isfile() and (source := tar.extractfile(member)):
                digest = hashlib.sha256()
                with drafts[member.name].open("wb") as file:
                    while block := source.read(BLOCK_BYTES):
                        digest.update(block)
                        file.write(block)
                yield member.name, digest.hexdigest()


class _BlockReader(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = filter(None, blocks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
