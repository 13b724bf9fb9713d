"""Brings an attempt's checkpoints to the local disk, and checks their hashes."""

import hashlib
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from paceline.errors import MissingObjectError
from paceline.formats.checkpoint import Sharding, StoredFile
from paceline.plane.interface import Assignment, ControlPlane, Json, ListedCheckpoint, ListedInput, Ticket
from paceline.plane.records import Damaged
from paceline.retries import retry
from paceline.states import Outcome
from paceline_worker.attempt.outbox import Outbox
from paceline_worker.attempt.ranges import in_ranges
from paceline_worker.status import EndedEarlyError

_MOST_NAMED = 5
SAME_STORAGE = "do all processes have the same PACELINE_STORAGE_URL?"


def needed_of(checkpoint: ListedCheckpoint, assignment: Assignment) -> ListedCheckpoint:
    """Without the shards that have no rows for this worker's ranks."""
    if not (assignment.nodes > 1 and assignment.spec.get("shard_weights") and "sharding" in checkpoint.details):
        return checkpoint
    sharding = Sharding.model_validate(checkpoint.details["sharding"])
    ranks = range(assignment.first_rank, assignment.first_rank + len(assignment.devices))
    others = sharding.files_beside(sharding.read_by(ranks, assignment.ranks))
    return replace(checkpoint, files={name: file for name, file in checkpoint.files.items() if name not in others})


class Fetcher:
    def __init__(self, plane: ControlPlane, ticket: Ticket, outbox: Outbox, check: Callable[[], None]) -> None:
        """`check` is called often, and raises when the attempt is no longer wanted."""
        self._plane, self._ticket, self._outbox, self._check = plane, ticket, outbox, check

    def listing(self, field: str) -> ListedInput | None:
        try:
            return retry(partial(self._plane.input, self._ticket, field), self._check)
        except MissingObjectError as error:
            raise EndedEarlyError(Outcome.LOST, f"{error}; {SAME_STORAGE}") from None

    def newest_whole(self, checkpoints: Sequence[ListedCheckpoint], folder: Path) -> ListedCheckpoint | None:
        """Fetch the latest checkpoint that matches its hashes. The later ones are struck off."""
        found, faults = None, {}
        seen_any = False
        for checkpoint in reversed(checkpoints):
            states = self._checkpoint(None, checkpoint.files, folder)
            seen_any |= any(state != "is missing" for state in states.values())
            if not (wrong := _told(states)):
                found = checkpoint
                break
            faults[checkpoint.id] = wrong
        # It has other objects after a restore, when those were copied later than the database that lists them.
        if checkpoints and not (seen_any or retry(partial(self._plane.has_objects, self._ticket), self._check)):
            # Likelier a worker that looks in the wrong place, so strike off nothing.
            raise EndedEarlyError(Outcome.LOST, f"its checkpoints are not in the object store; {SAME_STORAGE}")
        for checkpoint_id, fault in faults.items():
            self._outbox.record(Damaged(checkpoint=checkpoint_id, cause=fault))
        return found

    def exactly(self, checkpoint: ListedCheckpoint, folder: Path) -> None:
        states = self._checkpoint(None, checkpoint.files, folder)
        if wrong := _told(states):
            cause = SAME_STORAGE
            if "sharding" in checkpoint.details and not all(states.values()):  # no other worker checks its shards
                self._outbox.record(Damaged(checkpoint=checkpoint.id, cause=(cause := wrong)))
            message = f"a worker could not fetch the checkpoint at step {checkpoint.step}; {cause}"
            raise EndedEarlyError(Outcome.LOST, message)

    def warm_start(self, field: str, source: ListedInput, folder: Path) -> None:
        states = self._checkpoint(field, source.files, folder)
        if wrong := _told(states):
            if set(states.values()) == {"is missing"}:
                raise EndedEarlyError(Outcome.LOST, f"for its warm start, {wrong}; {SAME_STORAGE}")
            raise EndedEarlyError(Outcome.FAILED, f"warm_start: {wrong}", "data")

    def compiled_steps(self, files: Json, folder: Path) -> Path:
        """Those that are whole. The job compiles the others again."""
        self._checkpoint(None, files, folder)
        return folder

    def _checkpoint(self, field: str | None, files: Json, folder: Path) -> dict[str, str]:
        """What is wrong with each file; an empty string if nothing is."""
        shutil.rmtree(folder, ignore_errors=True)  # a later, damaged checkpoint may have had other files
        objects: dict[str, Json] = {}
        for name, file in files.items():
            objects.setdefault(file["key"], {})[name] = file
        for parent in {name.rpartition("/")[0] for name in files}:
            (folder / parent).mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(4) as pool:
            found = pool.map(partial(self._object, field, folder), objects.values())
            return {name: state for states in found for name, state in states.items()}

    def _object(self, field: str | None, folder: Path, files: Json) -> dict[str, str]:
        """It is a pack of `files`, or else each of them has its bytes."""
        (first, file), *others = files.items()
        try:
            if "pack" in file:
                whole = retry(
                    partial(self._unpack, field, folder, file["key"], files), self._check, self._tell_of_outage
                )
            elif self._fetch(field, file, folder / first):
                whole = set(files)
                for name, _ in others:
                    shutil.copyfile(folder / first, folder / name)
            else:
                whole = set()
        except MissingObjectError:
            return dict.fromkeys(files, "is missing")
        return {name: "" if name in whole else "fails its SHA-256" for name in files}

    def _unpack(self, field: str | None, folder: Path, key: str, files: Json) -> set[str]:
        """Returns the names of the files that are whole."""
        self._check()
        pack, whole = memoryview(b"".join(self._blocks(field, key))), set()
        for name, file in files.items():
            if hashlib.sha256(data := pack[file["offset"] :][: file["size"]]).hexdigest() == file["sha256"]:
                (folder / name).write_bytes(data)
                whole.add(name)
        return whole

    def _fetch(self, field: str | None, file: Json, path: Path) -> bool:
        draft = path.with_name(f"draft-{secrets.token_hex(6)}")
        try:
            found = retry(partial(self._download, field, file["key"], draft), self._check, self._tell_of_outage)
            if whole := found == StoredFile(**file):
                draft.replace(path)
            return whole
        finally:
            draft.unlink(missing_ok=True)

    def _download(self, field: str | None, key: str, path: Path) -> StoredFile:
        digest = hashlib.sha256()
        with path.open("wb") as file:
            for block in self._blocks(field, key):
                self._check()
                digest.update(block)
                file.write(block)
            return StoredFile(size=file.tell(), sha256=digest.hexdigest())

    def _blocks(self, field: str | None, key: str) -> Iterator[bytes]:
        address = (self._ticket, field, key)
        return in_ranges(partial(self._plane.read, *address), self._plane.size(*address))

    def _tell_of_outage(self, error: Exception) -> None:
        self._outbox.event("storage_outage", f"Waiting to start, because {error}")


def _told(states: dict[str, str]) -> str:
    wrong = [f"{name} {state}" for name, state in states.items() if state]
    more = [f"{len(wrong) - _MOST_NAMED:,} more are not whole"] if len(wrong) > _MOST_NAMED else []
    return ", and ".join(wrong[:_MOST_NAMED] + more)
