"""The control plane for the workers of one token: it reaches no other worker, and moves objects in pieces."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from tempfile import TemporaryFile
from typing import IO

from paceline.errors import MissingObjectError, NotFoundError, PacelineError
from paceline.plane import pieces
from paceline.plane.interface import PREFETCH, ListedInput, SupersededError, Ticket, WorkerInfo
from paceline.plane.records import Record
from paceline.plane.wire import LINK_SECONDS, STAGED, Link, RemoteCalls
from paceline.settings import Settings
from paceline.spec import SpecError
from paceline_control import vetting
from paceline_control.plane import StorePlane
from paceline_control.services import Services
from paceline_control.storage import READ_BYTES
from paceline_control.store.contents import garbage

MAX_RANGE_BYTES = 1 << 26
_WITHOUT_A_CLAIM = ("claim", "abandon")
_FOR_A_PREFETCH = ("claim", "secrets", "input", "size", "read", "link", "pin_image", "report", "end")
_TIED_BELOW = ("register", "gone")
"""The calls that name no worker that is known, and see to the token themselves."""


def as_joined(worker: WorkerInfo, token: str, settings: Settings) -> WorkerInfo:
    """The lease is the service's to set, and a drain that is kept for an identity is kept for this token's alone."""
    return replace(worker, lease_seconds=settings.lease_seconds, identity=f"{token}/{worker.identity or worker.name}")


class TokenPlane(StorePlane, RemoteCalls):
    def __init__(self, services: Services, token: str) -> None:
        super().__init__(services)
        self._token = token
        self._check_own = lru_cache(maxsize=10_000)(self._look_up)  # a worker never changes its token

    def admit(self, call: str, subject: object) -> None:
        """Runs before every call, with its first argument, so that none can forget whose worker or attempt it names."""
        match subject:
            case Ticket() if subject.attempt == PREFETCH and call not in _FOR_A_PREFETCH:
                raise SupersededError
            case Ticket():
                try:
                    self._check_own(subject.worker_id)
                except NotFoundError:
                    raise SupersededError from None
                if call not in _WITHOUT_A_CLAIM:
                    self._reach(subject)
            case _ if call in _TIED_BELOW:
                pass
            case WorkerInfo(id=worker_id) | str(worker_id):
                self._check_own(worker_id)
            case _:
                raise TypeError(f"{call} names neither an attempt nor a worker")

    def _look_up(self, worker_id: str) -> None:
        self._services.workers.check_joined_with(self._token, worker_id)

    def register(self, worker: WorkerInfo) -> None:
        self._services.workers.register(as_joined(worker, self._token, self._services.settings), self._token)
        self._services.scheduler.wake()

    def gone(self, hashes: set[str]) -> set[str]:
        """Of data that the token's workers were never given, they learn nothing: it counts as gone."""
        known = self._services.worker_tokens.handed_out(self._token, hashes)
        self._services.worker_tokens.forget(deleted := super().gone(known))
        return (hashes - known) | deleted

    def input(self, ticket: Ticket, field: str) -> ListedInput | None:
        if (listed := super().input(ticket, field)) and listed.sha256:
            code = [file["sha256"] for file in listed.files.values()] if listed.is_code_folder else []
            self._services.worker_tokens.hand_out(self._token, {listed.sha256, *code})
        return listed

    def report(self, ticket: Ticket, batch: int, records: Sequence[Record]) -> bool:
        vetting.check_shapes(records)
        return super().report(ticket, batch, records)

    def abandon(self, ticket: Ticket) -> None:
        if not self._services.workers.was_placed(ticket):
            raise SupersededError
        super().abandon(ticket)

    def read(
        self, ticket: Ticket, field: str | None, key: str, start: int, stop: int, version: str | None = None
    ) -> bytes:
        if not 0 <= start <= stop <= min(start + MAX_RANGE_BYTES, 2**62):
            raise SpecError({"stop": f"a range may have up to {MAX_RANGE_BYTES:,} bytes"})
        return super().read(ticket, field, key, start, stop, version)

    def link(self, ticket: Ticket, field: str | None, key: str, version: str | None, stored: str) -> str | None:
        store = self._store_of(ticket, field, key, version)
        whole, _, place = stored.rpartition(".")
        if not (whole == key and place.isdecimal() if store is self._storage and pieces.is_cut(key) else stored == key):
            return None
        return store.link("GET", stored, LINK_SECONDS)

    def link_piece(self, ticket: Ticket, piece: pieces.Piece) -> Link:
        key, stored = self._keys(ticket, piece)
        return Link(key, self._storage.link("PUT", stored, LINK_SECONDS))

    def write_piece(self, ticket: Ticket, piece: pieces.Piece, file: IO[bytes]) -> str:
        key, stored = self._keys(ticket, piece)
        if file.seek(0, os.SEEK_END) != piece.length:
            raise SpecError({"piece": f"must have {piece.length:,} bytes"})
        self._storage.put(stored, file)
        return key

    def _keys(self, ticket: Ticket, piece: pieces.Piece) -> tuple[str, str]:
        if piece.length < bool(piece.place):
            raise SpecError({"piece": "lies past the object's end"})
        settings = self._services.settings
        if piece.size > (most := max(settings.max_output_bytes, settings.max_upload_bytes)):
            raise PacelineError(f"a file may have up to {most:,} bytes; raise PACELINE_MAX_OUTPUT_BYTES for the API")
        return piece.keys(self._key_for(ticket, piece.save, piece.number))

    def staged(self, ticket: Ticket, key: str, most: int) -> IO[bytes]:
        """A file that the worker has stored for one call, on this machine's disk. It is dropped from the store."""
        if not (self._is_staged(ticket, key) and garbage.is_of_job(key, ticket.job_id)):
            raise MissingObjectError(f"the object store has no {key}")
        if self._storage.size(key) > most:
            raise PacelineError(f"what this call brings may have up to {most:,} bytes")
        copy = TemporaryFile()  # noqa: SIM115
        with self._storage.open(key) as stored:
            shutil.copyfileobj(stored, copy, READ_BYTES)
        self._storage.delete(garbage.folder_of(garbage.folder_of(key)))
        copy.seek(0)
        return copy

    def _is_staged(self, ticket: Ticket, key: str) -> bool:
        below = f"{garbage.attempt_prefix(ticket.job_id, ticket.attempt)}/{STAGED}-"
        return key.startswith(below) and key.removeprefix(below).count("/") == 2
