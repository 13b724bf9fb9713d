"""Brings an attempt's datasets and its checkpoint to the local disk, and checks their hashes."""

import hashlib
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from paceline.formats.checkpoint import StoredFile
from paceline.states import Outcome
from paceline_control.retries import retry
from paceline_control.services import Services
from paceline_control.storage import MissingObjectError, Storage
from paceline_control.store.contents.datasets import file_key
from paceline_control.store.contents.garbage import job_prefix, key_of
from paceline_control.store.models import Checkpoint, Dataset, Json, WarmStart, new_id
from paceline_control.store.queue.records import AttemptWriter
from paceline_worker.attempt.outbox import Outbox
from paceline_worker.status import EndedEarlyError

_MOST_NAMED = 5
_SAME_STORAGE = "do all processes have the same PACELINE_STORAGE_URL?"


class Fetcher:
    def __init__(self, services: Services, outbox: Outbox, check: Callable[[], None]) -> None:
        """`check` is called often, and raises when the attempt is no longer wanted."""
        self._storage, self._datasets = services.storage, services.datasets
        self._outbox = outbox
        self._check = check

    def dataset(self, dataset: Dataset, folder: Path) -> tuple[list[Json], dict[str, Path]]:
        """Its listing, and its files in `folder` under their hashes."""
        try:
            listing = retry(partial(self._datasets.listing, dataset), self._check)
            paths = {file["name"]: folder / file["sha256"] for file in listing}
            wanted = [(index, file) for index, file in enumerate(listing) if not paths[file["name"]].exists()]
            storage = Storage(dataset.source, create=False) if dataset.source and wanted else self._storage
            hashes = {file["sha256"] for _, file in wanted if dataset.by_hash}
            shared = retry(partial(self._datasets.code_keys, dataset.owner, hashes), self._check) if hashes else {}
            for index, file in wanted:
                key = file["name"] if dataset.source else shared.get(file["sha256"], file_key(dataset.id, index))
                if not self._fetch(storage, key, StoredFile(**file), paths[file["name"]]):
                    fault = (
                        "has changed since it was registered" if dataset.source else "is damaged in the object store"
                    )
                    raise EndedEarlyError(Outcome.FAILED, f"{file['name']} {fault}", "data")
        except MissingObjectError as error:
            if dataset.source:
                message = f"a file registered from {dataset.source} is gone, or this worker cannot see it: {error}"
                raise EndedEarlyError(Outcome.FAILED, message, "data") from None
            raise EndedEarlyError(Outcome.LOST, f"{error}; {_SAME_STORAGE}") from None
        return listing, paths

    def newest_whole(self, checkpoints: Sequence[Checkpoint], folder: Path) -> Checkpoint | None:
        """Fetch the latest checkpoint that matches its hashes. The later ones are struck off."""
        found, faults = None, {}
        seen_any = False
        for checkpoint in reversed(checkpoints):
            states = self._checkpoint(checkpoint, folder)
            seen_any |= any(state != "is missing" for state in states.values())
            if not (wrong := _told(states)):
                found = checkpoint
                break
            faults[checkpoint.id] = wrong
        if checkpoints and not (seen_any or self._has_others(checkpoints[0].job_id)):
            # Likelier a worker that looks in the wrong place, so strike off nothing.
            raise EndedEarlyError(Outcome.LOST, f"its checkpoints are not in the object store; {_SAME_STORAGE}")
        for checkpoint_id, fault in faults.items():
            self._outbox.record(AttemptWriter.pass_over, checkpoint_id, fault)
        return found

    def _has_others(self, job_id: str) -> bool:
        """As after a restore, when the objects were copied later than the database that lists them."""
        return bool(retry(partial(self._storage.folders, job_prefix(job_id)), self._check))

    def exactly(self, checkpoint: Checkpoint, folder: Path) -> None:
        if any(self._checkpoint(checkpoint, folder).values()):
            message = f"a worker could not fetch the checkpoint at step {checkpoint.step}; {_SAME_STORAGE}"
            raise EndedEarlyError(Outcome.LOST, message)

    def warm_start(self, source: WarmStart, folder: Path) -> None:
        states = self._checkpoint(source, folder)
        if wrong := _told(states):
            if set(states.values()) == {"is missing"}:
                raise EndedEarlyError(Outcome.LOST, f"for its warm start, {wrong}; {_SAME_STORAGE}")
            raise EndedEarlyError(Outcome.FAILED, f"warm_start: {wrong}", "data")

    def _checkpoint(self, checkpoint: Checkpoint | WarmStart, folder: Path) -> dict[str, str]:
        """What is wrong with each file; an empty string if nothing is."""
        shutil.rmtree(folder, ignore_errors=True)  # a later, damaged checkpoint may have had other files
        objects: dict[str, Json] = {}
        for name, file in checkpoint.files.items():
            objects.setdefault(key_of(checkpoint.prefix, name, file), {})[name] = file
        for parent in {name.rpartition("/")[0] for name in checkpoint.files}:
            (folder / parent).mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(4) as pool:
            found = pool.map(partial(self._object, folder), objects, objects.values())
            return {name: state for states in found for name, state in states.items()}

    def _object(self, folder: Path, key: str, files: Json) -> dict[str, str]:
        """It is a pack of `files`, or else each of them has its bytes."""
        (first, file), *others = files.items()
        try:
            if "pack" in file:
                whole = retry(partial(self._unpack, folder, key, files), self._check, self._tell_of_outage)
            elif self._fetch(self._storage, key, StoredFile(**file), folder / first):
                whole = set(files)
                for name, _ in others:
                    shutil.copyfile(folder / first, folder / name)
            else:
                whole = set()
        except MissingObjectError:
            return dict.fromkeys(files, "is missing")
        return {name: "" if name in whole else "fails its SHA-256" for name in files}

    def _unpack(self, folder: Path, key: str, files: Json) -> set[str]:
        """Returns the names of the files that are whole."""
        self._check()
        pack, whole = memoryview(b"".join(self._storage.read(key, 0, self._storage.size(key)))), set()
        for name, file in files.items():
            if hashlib.sha256(data := pack[file["offset"] :][: file["size"]]).hexdigest() == file["sha256"]:
                (folder / name).write_bytes(data)
                whole.add(name)
        return whole

    def _fetch(self, storage: Storage, key: str, expected: StoredFile, path: Path) -> bool:
        # A draft of its own, as another attempt may be fetching the same file into the cache.
        draft = path.with_name(new_id("draft"))
        try:
            whole = retry(partial(self._download, storage, key, draft), self._check, self._tell_of_outage) == expected
            if whole:
                draft.replace(path)
            return whole
        finally:
            draft.unlink(missing_ok=True)

    def _download(self, storage: Storage, key: str, path: Path) -> StoredFile:
        digest, size = hashlib.sha256(), storage.size(key)
        with path.open("wb") as file:
            for block in storage.download(key, size):
                self._check()
                digest.update(block)
                file.write(block)
        return StoredFile(size=size, sha256=digest.hexdigest())

    def _tell_of_outage(self, error: Exception) -> None:
        self._outbox.record(AttemptWriter.event, "storage_outage", f"Waiting to start, because {error}")


def _told(states: dict[str, str]) -> str:
    wrong = [f"{name} {state}" for name, state in states.items() if state]
    more = [f"{len(wrong) - _MOST_NAMED:,} more are not whole"] if len(wrong) > _MOST_NAMED else []
    return ", and ".join(wrong[:_MOST_NAMED] + more)
