"""Brings an attempt's datasets and its checkpoint to the local disk, and checks their hashes."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from paceline.formats.checkpoint import StoredFile
from paceline.patience import patiently
from paceline.storage import MissingObjectError, Storage
from paceline.store.attempts import Ledger
from paceline.store.datasets import file_key
from paceline.store.models import Checkpoint, Dataset, new_id
from paceline.store.states import Outcome
from paceline_worker.outbox import Outbox
from paceline_worker.verdict import EndedEarlyError, Verdict

_SAME_STORAGE = "do all processes have the same PACELINE_STORAGE_URL?"


class Fetcher:
    def __init__(self, storage: Storage, outbox: Outbox, check: Callable[[], None]) -> None:
        """`check` is called often, and raises when the attempt is no longer wanted."""
        self._storage = storage
        self._outbox = outbox
        self._check = check

    def dataset(self, dataset: Dataset, folder: Path) -> dict[str, Path]:
        files = {}
        for index, file in enumerate(dataset.files):
            files[file["name"]] = path = folder / file["sha256"]
            try:
                whole = path.exists() or self._fetch(file_key(dataset.id, index), StoredFile(**file), path)
            except MissingObjectError:
                message = f"{file['name']} is not in the object store; {_SAME_STORAGE}"
                raise EndedEarlyError(Verdict(Outcome.LOST, message)) from None
            if not whole:
                message = f"{file['name']} is damaged in the object store; upload it again"
                raise EndedEarlyError(Verdict(Outcome.FAILED, message, "data"))
        return files

    def newest_whole(self, checkpoints: Sequence[Checkpoint], folder: Path) -> Checkpoint | None:
        """Fetch the latest checkpoint that matches its hashes. The later ones are struck off."""
        found, faults = None, {}
        seen_any = False
        for checkpoint in reversed(checkpoints):
            states = self._checkpoint(checkpoint, folder)
            seen_any |= any(state != "is missing" for state in states.values())
            if not (wrong := [f"{name} {state}" for name, state in states.items() if state]):
                found = checkpoint
                break
            faults[checkpoint.id] = ", and ".join(wrong)
        if checkpoints and not seen_any:  # likelier a worker that looks in the wrong place, so strike off nothing
            raise EndedEarlyError(
                Verdict(Outcome.LOST, f"its checkpoints are not in the object store; {_SAME_STORAGE}")
            )
        for checkpoint_id, fault in faults.items():
            self._outbox.record(Ledger.pass_over, checkpoint_id, fault)
        return found

    def exactly(self, checkpoint: Checkpoint, folder: Path) -> None:
        if any(self._checkpoint(checkpoint, folder).values()):
            message = f"a worker could not fetch the checkpoint at step {checkpoint.step}; {_SAME_STORAGE}"
            raise EndedEarlyError(Verdict(Outcome.LOST, message))

    def _checkpoint(self, checkpoint: Checkpoint, folder: Path) -> dict[str, str]:
        """What is wrong with each file; an empty string if nothing is."""
        folder.mkdir(exist_ok=True)
        states = {}
        for name, file in checkpoint.files.items():
            try:
                whole = self._fetch(f"{checkpoint.prefix}/{name}", StoredFile(**file), folder / name)
                states[name] = "" if whole else "fails its SHA-256"
            except MissingObjectError:
                states[name] = "is missing"
        return states

    def _fetch(self, key: str, expected: StoredFile, path: Path) -> bool:
        # A draft of its own, as another attempt may be fetching the same file into the cache.
        draft = path.with_name(new_id("draft"))
        try:
            whole = patiently(partial(self._download, key, draft), self._check, self._tell_of_outage) == expected
            if whole:
                draft.replace(path)
            return whole
        finally:
            draft.unlink(missing_ok=True)

    def _download(self, key: str, path: Path) -> StoredFile:
        digest, size = hashlib.sha256(), self._storage.size(key)
        with path.open("wb") as file:
            for block in self._storage.read(key, 0, size):
                self._check()
                digest.update(block)
                file.write(block)
        return StoredFile(size=size, sha256=digest.hexdigest())

    def _tell_of_outage(self, error: Exception) -> None:
        self._outbox.record(Ledger.event, "storage_outage", f"Waiting to start, because {error}")
