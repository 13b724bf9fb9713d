"""The one implementation of the control plane, which runs where the database and the object store can be reached."""

import re
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import IO, NamedTuple

from paceline.errors import ConflictError, MissingObjectError, NotFoundError
from paceline.formats.lineage import Lineage
from paceline.plane.interface import PREFETCH, Assignment, ControlPlane, Json, ListedInput, Order, Ticket, WorkerInfo
from paceline.plane.records import DecisionsReport, Record, SystemSample
from paceline.plane.visits import Visit
from paceline.spec import parse_job
from paceline.spec.image import IMAGE
from paceline.states import Outcome
from paceline_control import vetting
from paceline_control.services import Services
from paceline_control.storage import Storage
from paceline_control.store import system
from paceline_control.store.contents import garbage, indexes, inputs, outputs, pretrained, reading
from paceline_control.store.contents.datasets import is_versioned, listing_key
from paceline_control.store.database import DatabaseDownError
from paceline_control.store.models import Dataset
from paceline_control.store.queue import memory_fit
from paceline_control.store.queue.attempts import Claim
from paceline_control.store.queue.lifecycle import find_job
from paceline_control.store.queue.prefetches import claim_of
from paceline_control.store.registry import lineage
from paceline_control.visits import key_of

FENCE_SECONDS = 5.0
"""Objects are read and written in many calls. For so long, they share one check of the ticket."""
FORGET_SECONDS = 600.0


class _Readable(NamedTuple):
    """An input, with the keys of its objects. Those of a dataset that `is_versioned` are in its listing instead."""

    owner: str
    dataset: Dataset | None
    keys: set[str]


@dataclass
class _Reach:
    checked_at: float
    inputs: dict[str, _Readable] = field(default_factory=dict)
    """By their fields."""


class StorePlane(ControlPlane):
    def __init__(self, services: Services) -> None:
        self._services, self._database, self._storage = services, services.database, services.storage
        self._reaches: dict[Ticket, _Reach] = {}
        self._forgot_until = time.monotonic() - FORGET_SECONDS
        self._lock = threading.Lock()

    def register(self, worker: WorkerInfo) -> None:
        self._services.workers.register(worker)
        self._services.scheduler.wake()

    def heartbeat(self, worker: WorkerInfo, draining: bool, sample: SystemSample | None = None) -> list[Order]:
        directives = self._services.workers.renew(worker, draining=draining)
        visits = self._services.workers.visits(worker.id) if directives else {}
        system.add_to_workers(self._database, {worker.id: sample} if sample else {})
        return [Order(*key, each, visits.get(key, 0)) for key, each in directives.items()]

    def set_faulty(self, worker_id: str, reasons: dict[int, str]) -> None:
        self._services.workers.set_faulty(worker_id, reasons)
        self._services.scheduler.wake()

    def set_room(self, worker_id: str, disk_bytes: int) -> None:
        self._services.workers.set_room(worker_id, disk_bytes)
        self._services.scheduler.wake()

    def retire(self, worker_id: str) -> None:
        self._services.workers.retire(worker_id)

    def leave_if_idle(self, worker_id: str) -> bool:
        return self._services.pools.let_go_if_idle(worker_id)

    def deletions(self) -> float:
        return self._services.datasets.deletions()

    def pace(self) -> float:
        return 0.0

    def gone(self, hashes: set[str]) -> set[str]:
        return self._services.datasets.gone(hashes)

    def claim(self, ticket: Ticket) -> Assignment:
        assignment = claim_of(self._database, ticket).take()
        self._remember(ticket, _Reach(time.monotonic()))
        return assignment

    def secrets(self, ticket: Ticket) -> dict[str, str]:
        job = (claim := claim_of(self._database, ticket)).job()
        return self._services.secrets.values(job.owner, parse_job(claim.spec_of(job)).needed_secrets())

    def input(self, ticket: Ticket, field: str) -> ListedInput | None:
        reach = self._reach(ticket)
        if ticket.attempt == PREFETCH and field != IMAGE:
            return None
        with self._database.read() as session:
            if not (found := inputs.find(session, ticket.job_id, field)):
                return None
            document = find_job(session, ticket.job_id).spec
        row, dataset = found
        read = dataset or outputs.as_dataset(row)
        listing = ListedInput(row.files, read.name, read.sha256, size=row.size)
        if dataset:
            key = listing_key(dataset.id) if is_versioned(dataset) else None
            files = {} if key else self._services.datasets.objects(dataset)
            listing = ListedInput(
                files, dataset.name, dataset.sha256, dataset.by_hash, dataset.source, key, dataset.version, dataset.size
            )
        spec = parse_job(document)
        for role in (each for each in spec.uploads() if spec.field_of(each) == field):
            listing = replace(
                listing,
                is_streamed=reading.is_streamed(spec, role, read),
                decoded_bytes=reading.decoded_bytes(spec, role, read),
            )
        reach.inputs[field] = _Readable(row.owner, dataset, {file["key"] for file in listing.files.values()})
        return listing

    def stored_models(self, ticket: Ticket, repository: str) -> list[str]:
        job = Claim(self._database, ticket).job()
        known = self._models(job.owner, f"{vetting.hub_model(parse_job(job.spec), repository).repository}@")
        return sorted(known, key=lambda name: known[name].number)

    def use_model(self, ticket: Ticket, name: str, files: Mapping[str, IO[bytes]]) -> None:
        job = (claim := Claim(self._database, ticket)).job()
        network = vetting.hub_model(spec := parse_job(job.spec), name.partition("@")[0])
        vetting.check_commit(network, name, files)
        if files:
            with suppress(ConflictError):  # another job was quicker
                self._services.datasets.add(job.owner, name, files, once=True)
        if not (dataset := self._models(job.owner, name).get(name)):
            raise NotFoundError(f"{name} has just been deleted")
        claim.use_base(dataset.id, network.keeps_base, memory_fit.estimates(spec, pretrained.architecture_of(dataset)))

    def _models(self, owner: str, prefix: str) -> dict[str, Dataset]:
        with self._database.read() as session:
            return pretrained.stored(session, owner, prefix)

    def pin_image(self, ticket: Ticket, digest: str) -> str:
        return claim_of(self._database, ticket).pin_image(digest)

    def lineage(self, ticket: Ticket) -> Lineage:
        job = Claim(self._database, ticket).job()
        with self._database.read() as session:
            return lineage.of_job(session, job)

    def rendezvous(self, ticket: Ticket) -> Json | None:
        self._reach(ticket)
        return Claim(self._database, ticket).rendezvous()

    def report(self, ticket: Ticket, batch: int, records: Sequence[Record]) -> bool:
        claim = claim_of(self._database, ticket)
        if any(isinstance(each, DecisionsReport) for each in records):
            records = vetting.with_decisions_checked(parse_job(claim.spec_of(claim.job())), records)
        return claim.write(batch, records)

    def size(self, ticket: Ticket, field: str | None, key: str) -> int:
        return self._store_of(ticket, field, key).size(key)

    def read(
        self, ticket: Ticket, field: str | None, key: str, start: int, stop: int, version: str | None = None
    ) -> bytes:
        return b"".join(self._store_of(ticket, field, key, version).read(key, start, stop, version))

    def read_index(self, ticket: Ticket, field: str, name: str, start: int) -> bytes:
        key = indexes.key_of(*self._indexed(ticket, field), name)
        return next(self._storage.read(key, start, self._storage.size(key)), b"")

    def write_index(self, ticket: Ticket, field: str, name: str, file: IO[bytes]) -> None:
        indexes.put(self._storage, *self._indexed(ticket, field), name, file)

    def _indexed(self, ticket: Ticket, field: str) -> tuple[str, str]:
        """The prefix of the input's indexes, and the job's owner."""
        if not (found := self._readable(ticket, field)):
            raise MissingObjectError(f"the job has no dataset as {field}")
        if found.dataset:
            return garbage.dataset_prefix(found.dataset.id), found.owner
        return f"{garbage.job_prefix(ticket.job_id)}/{field}", found.owner

    def has_objects(self, ticket: Ticket) -> bool:
        self._reach(ticket)
        return bool(self._storage.folders(garbage.job_prefix(ticket.job_id)))

    def write(self, ticket: Ticket, save: str, number: int, file: IO[bytes]) -> str:
        self._storage.put(key := self._key_for(ticket, save, number), file)
        return key

    def _key_for(self, ticket: Ticket, save: str, number: int) -> str:
        self._reach(ticket)
        if not re.fullmatch(r"[a-z0-9-]+", save):
            raise ValueError(f"{save!r} is no name for a save")
        return garbage.lone_key(f"{garbage.attempt_prefix(ticket.job_id, ticket.attempt)}/{save}", number)

    def make_room(self, ticket: Ticket) -> None:
        self._reach(ticket)
        garbage.collect(self._database, self._storage)

    def visit(self, ticket: Ticket, number: int) -> Visit:
        return self._services.visits.asked(self._visit_key(ticket, number))

    def tell(self, ticket: Ticket, number: int, message: bytes) -> bool:
        return self._services.visits.send(self._visit_key(ticket, number), "client", message)

    def listen(self, ticket: Ticket, number: int) -> bytes:
        return self._services.visits.receive(self._visit_key(ticket, number))

    def _visit_key(self, ticket: Ticket, number: int) -> str:
        self._reach(ticket)
        return key_of(ticket, number)

    def end(self, ticket: Ticket, outcome: Outcome | None, message: str | None, error_kind: str | None) -> None:
        with self._lock:
            self._reaches.pop(ticket, None)
        claim_of(self._database, ticket).end(outcome, message, error_kind)
        for work in (self._services.releaser, self._services.scheduler, self._services.sweeper, self._services.janitor):
            work.wake()

    def abandon(self, ticket: Ticket) -> None:
        Claim(self._database, ticket).abandon_objects()

    def _readable(self, ticket: Ticket, field: str | None) -> _Readable | None:
        reach = self._reach(ticket)
        if field and field not in reach.inputs:
            self.input(ticket, field)
        return reach.inputs.get(field or "")

    def _store_of(self, ticket: Ticket, field: str | None, key: str, version: str | None = None) -> Storage:
        """A listed file is reached only by its version, as its name may have come to be a link to anything."""
        _, dataset, keys = self._readable(ticket, field) or ("", None, set())
        if dataset and is_versioned(dataset):
            if not version and key == listing_key(dataset.id):
                return self._storage
            is_its = (file := self._services.datasets.versions(dataset.id).find(key)) and file.version == version
        else:
            is_saved = not field and ticket.attempt != PREFETCH and garbage.is_of_job(key, ticket.job_id)
            is_its = not version and (key in keys or is_saved)
        if not is_its:
            raise MissingObjectError(f"the object store has no {key}")
        return _registered(dataset.source) if dataset and dataset.source else self._storage

    def _reach(self, ticket: Ticket) -> _Reach:
        """While the database is down, an attempt keeps what it could reach."""
        known = self._reaches.get(ticket)
        if known and time.monotonic() < known.checked_at + FENCE_SECONDS:
            return known
        with suppress(*[DatabaseDownError] * bool(known)):
            claim_of(self._database, ticket).check()
        return self._remember(ticket, _Reach(time.monotonic(), known.inputs if known else {}))

    def _remember(self, ticket: Ticket, reach: _Reach) -> _Reach:
        with self._lock:
            if (oldest := reach.checked_at - FORGET_SECONDS) > self._forgot_until + FENCE_SECONDS:
                self._reaches = {key: each for key, each in self._reaches.items() if each.checked_at > oldest}
                self._forgot_until = oldest
            self._reaches[ticket] = reach
        return reach


@lru_cache(maxsize=16)
def _registered(url: str) -> Storage:
    return Storage(url, create=False)
