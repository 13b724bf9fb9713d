"""Opens visits to running attempts, and passes their messages on while their users may still make them.

An allocation counts its visits, and the heartbeat's reply has that count. So a worker learns of the next one however it
has joined, and a visit's key is made of what its ticket holds.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

from pydantic import BaseModel, ValidationError
from sqlalchemy import select

from paceline.errors import ConflictError, ForbiddenError, LimitError, NotFoundError, unknown
from paceline.plane.interface import Ticket
from paceline.plane.visits import MAX_MESSAGE_BYTES, ExecVisit, ForwardVisit, StacksVisit, Visit, WorkerStacks
from paceline.settings import Settings
from paceline_control.relay import Reader, Relay
from paceline_control.store.accounts.users import Users
from paceline_control.store.database import Database
from paceline_control.store.models import Allocation, Worker
from paceline_control.store.queue import lifecycle

MAX_VISITS = 16
"""Of `exec` and `forward`, that one user has open."""
STACKS_SECONDS = 30.0
MAX_STACKS_BYTES = 16 * MAX_MESSAGE_BYTES
"""From one worker."""


class Visitor(NamedTuple):
    name: str
    token_sha256: str | None


class _VisitRecord(BaseModel):
    visitor: Visitor
    visit: Visit


class Opened(NamedTuple):
    id: str
    """Among the job's visits."""
    worker: str


def key_of(ticket: Ticket, number: int) -> str:
    return f"{ticket.job_id}.{_id(ticket.attempt, ticket.worker_id, number)}"


def _id(attempt: int, worker_id: str, number: int) -> str:
    return f"{attempt}.{worker_id}.{number}"


class Visits:
    def __init__(self, database: Database, users: Users, relay: Relay, settings: Settings) -> None:
        self._database, self._users, self._relay, self._settings = database, users, relay, settings

    def open(self, job_id: str, visitor: Visitor, visit: ExecVisit | ForwardVisit) -> Opened:
        if not self._settings.allow_user_code:
            raise ForbiddenError(f"{visit.kind} needs a service with PACELINE_ALLOW_USER_CODE=true or sandboxed")
        (opened,) = self._open(job_id, visitor, visit)
        return opened

    def _open(self, job_id: str, visitor: Visitor, visit: Visit) -> list[Opened]:
        """The relay has each before the count is committed, so a worker never asks too early."""
        record, opened = _VisitRecord(visitor=visitor, visit=visit).model_dump_json().encode(), []
        self._relay.record(job_id)  # if the relay is down, that shows before the job is locked
        with self._database.write() as session, ExitStack() as undo:
            job = lifecycle.find_job(session, job_id, lock=True)
            query = select(Worker.name, Allocation).join(Allocation).where(Allocation.job_id == job_id)
            if not (held := dict(session.execute(query.order_by(Allocation.first_rank)).all())):
                raise ConflictError(f"{job_id} is {job.state}, and so has no processes")
            names, group = list(held), ""
            if not isinstance(visit, StacksVisit):
                names, group = [visit.worker or names[0]], visitor.name
                if names[0] not in held:
                    raise ConflictError(f"{job_id} has {unknown('worker', names[0], list(held))}")
                message = f'{visitor.name} {_deed(visit)} on the worker "{names[0]}".'
                lifecycle.add_event(session, job, visit.kind, message)
            for name in names:
                (allocation := held[name]).visits += 1
                opened.append(Opened(_id(allocation.attempt, allocation.worker_id, allocation.visits), name))
                count = self._relay.open(key := f"{job_id}.{opened[-1].id}", record, group)
                undo.callback(self._relay.close, key)
                if group and count > MAX_VISITS:
                    raise LimitError(f"a user may have {MAX_VISITS} of `exec` and `forward` open; close one")
            undo.pop_all()
        return opened

    def stacks(self, job_id: str, visitor: Visitor) -> list[WorkerStacks]:
        keys = {each.worker: f"{job_id}.{each.id}" for each in self._open(job_id, visitor, StacksVisit())}
        deadline = time.monotonic() + STACKS_SECONDS
        try:
            found = {name: self._stacks_of(key, deadline) for name, key in keys.items()}
        finally:
            for key in keys.values():
                self._relay.close(key)
        return [each.model_copy(update={"worker": name}) for name, each in found.items()]

    def _stacks_of(self, key: str, deadline: float) -> WorkerStacks:
        """A worker answers with one line of JSON."""
        answer = bytearray()
        for message in self._messages(key, deadline):
            answer += message
            if answer.endswith(b"\n") or len(answer) > MAX_STACKS_BYTES:
                try:
                    return WorkerStacks.model_validate_json(answer)
                except ValidationError:
                    return WorkerStacks(error="its answer cannot be read, or is too long")
        return WorkerStacks(error="it did not answer" if self._lasts(key) else "its part of the attempt has ended")

    def _messages(self, key: str, deadline: float) -> Iterator[bytes]:
        while (message := self._relay.take(key, "client")) or (time.monotonic() < deadline and self._lasts(key)):
            self._relay.renew(key)
            yield message

    def asked(self, key: str) -> Visit:
        """What a visit is for. Raises ConflictError if it has ended."""
        return self._in_force(key).visit

    def send(self, key: str, reader: Reader, message: bytes, visitor: Visitor | None = None) -> bool:
        """A client names its `visitor`."""
        self._in_force(key, visitor)
        return self._relay.put(key, reader, message)

    def receive(self, key: str, visitor: Visitor | None = None) -> bytes:
        """For the worker or, with a `visitor`, for the client. Nothing that comes after a revocation gets through."""
        self._record(key, visitor)
        if visitor:
            self._relay.renew(key)
        message = self._relay.take(key, "client" if visitor else "worker")
        self._in_force(key)
        if visitor and not (message or self._lasts(key)):
            self._relay.close(key)
            raise ConflictError("the job's attempt has ended")
        return message

    def close(self, key: str, visitor: Visitor) -> None:
        self._record(key, visitor)
        self._relay.close(key)

    def _record(self, key: str, visitor: Visitor | None) -> _VisitRecord:
        if not (found := self._relay.record(key)):
            raise ConflictError("the connection has ended")
        record = _VisitRecord.model_validate_json(found)
        if visitor and visitor != record.visitor:
            raise NotFoundError("this token has no such connection")
        return record

    def _in_force(self, key: str, visitor: Visitor | None = None) -> _VisitRecord:
        record = self._record(key, visitor)
        if (token := record.visitor.token_sha256) and not self._users.holders([token]):
            self._relay.close(key)
            raise ConflictError("the connection has ended, as its token is no longer valid")
        return record

    def _lasts(self, key: str) -> bool:
        job_id, attempt, worker_id, _ = key.split(".")
        with self._database.read() as session:
            allocation = session.get(Allocation, {"job_id": job_id, "worker_id": worker_id})
            return bool(allocation and allocation.attempt == int(attempt))


def _deed(visit: ExecVisit | ForwardVisit) -> str:
    """Members read events, and any word of a command may be a secret."""
    if isinstance(visit, ForwardVisit):
        return f"forwarded port {visit.port}"
    return "opened a terminal" if visit.terminal else "ran a command"
