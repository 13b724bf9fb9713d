"""Unpacks a checkpoint or a dataset as it arrives. No file reaches the folder until all have matched their hashes."""

import hashlib
import io
import posixpath
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from paceline.client.transport import Json
from paceline.errors import printable
from paceline.formats.checkpoint import MANIFEST, CheckpointError
from paceline.formats.files.replacing import check_replaceable, put

BLOCK_BYTES = 1 << 16


def receive(
    checkpoint: Json,
    archive: Iterator[bytes],
    folder: Path,
    force: bool = False,
    *,
    added: Mapping[str, bytes] | None = None,
    is_result: bool = True,
) -> None:
    """`added` are written beside its own files. A result that lands in a code folder is not sent with that code."""
    added = {name: data for name, data in (added or {}).items() if name not in checkpoint["files"]}
    # The manifest goes last, as it vouches for the others.
    links = checkpoint.get("links", {})
    targets = _targets(folder, [*links, *added, *sorted(checkpoint["files"], key=lambda name: name == MANIFEST)], links)
    coming = {targets[name]: file["sha256"] for name, file in checkpoint["files"].items()}
    coming |= {targets[name]: f"link to {printable(to)}" for name, to in links.items()}
    coming |= {targets[name]: hashlib.sha256(data).hexdigest() for name, data in added.items()}
    if not force:
        check_replaceable(coming)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".download-") as scratch:
        drafts = {name: Path(scratch, str(number)) for number, name in enumerate(targets)}
        try:
            hashes = dict(_unpack(archive, {name: drafts[name] for name in checkpoint["files"]}))
        except tarfile.TarError as error:
            raise CheckpointError(f"{checkpoint['id']} arrived damaged: {error}") from None
        for name, file in checkpoint["files"].items():
            if name not in hashes or file["sha256"] not in (None, hashes[name]):  # a registered file has no hash
                raise CheckpointError(f"{name} of {checkpoint['id']} arrived damaged: its SHA-256 does not match")
            if file.get("executable"):
                mode = drafts[name].stat().st_mode
                drafts[name].chmod(mode | (mode & 0o444) >> 2)
        for name, data in added.items():
            drafts[name].write_bytes(data)
        for name, to in links.items():
            drafts[name].symlink_to(to)
        put({target: drafts[name] for name, target in targets.items()}, coming, is_download=is_result)


def _targets(folder: Path, names: list[str], links: dict[str, str]) -> dict[str, Path]:
    targets, root = {name: folder / name for name in names}, folder.resolve()
    made = {targets[name] for name in links}
    for parent, name in {target.parent: name for name, target in targets.items()}.items():
        if not parent.resolve().is_relative_to(root) or not made.isdisjoint([parent, *parent.parents]):
            raise CheckpointError(f'the checkpoint\'s file "{name}" would be written outside {folder}')
        if any(each.is_file() for each in (parent, *parent.parents)):
            raise CheckpointError(f"a file is in the way of {targets[name]}; download to another folder")
    for name, target in targets.items():
        if target.is_dir() and not (name in links and target.is_symlink()):
            raise CheckpointError(f"a folder is in the way of {target}; download to another folder")
    for name, to in links.items():
        if to != posixpath.normpath(to) or not (targets[name].parent / to).resolve().is_relative_to(root):
            raise CheckpointError(f'the checkpoint\'s link "{name}" would lead outside {folder}')
    return targets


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
